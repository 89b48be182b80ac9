"""Qwen3.5 takes images and videos as Qwen3-VL does."""

from trifocal_models.families.qwen3_vl import processor as qwen3_vl


class Processor(qwen3_vl.Processor):
    tokenizer_class = "Qwen3_5Tokenizer"
