"""Qwen2-VL: an image of any shape is one sequence of patches, with positions in three axes."""
