"""Qwen2.5-VL: Qwen2-VL with windows and a gated MLP in its tower, and with seconds for video time."""
