"""Qwen3-VL, dense: some of its tower's blocks feed the decoder's first layers, and video time is written as text."""
