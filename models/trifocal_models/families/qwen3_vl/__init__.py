"""Qwen3-VL, dense or with experts: its tower feeds the first layers too (DeepStack), and video time is text."""
