"""Qwen3-VL, dense: its tower feeds the decoder's first layers too (DeepStack), and video time is written as text."""
