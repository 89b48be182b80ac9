"""Trifocal: an inference server for vision-language models."""

from trifocal.offline.llm import LLM
from trifocal.offline.lora import LoRARequest
from trifocal.offline.params import BeamSearchParams, SamplingParams, StructuredOutputsParams
from trifocal_router.text.repetition import RepetitionDetectionParams

__all__ = [
    "LLM",
    "BeamSearchParams",
    "LoRARequest",
    "RepetitionDetectionParams",
    "SamplingParams",
    "StructuredOutputsParams",
]
