"""Qwen2-VL: an image of any shape is one sequence of patches, whose tokens have M-RoPE positions."""
