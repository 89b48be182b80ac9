"""Qwen3.5, dense or with experts: Qwen3-VL's tower, and a decoder most of whose layers are recurrent."""
