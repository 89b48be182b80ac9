"""Trifocal: an inference server for vision-language models."""

from trifocal.offline.llm import LLM
from trifocal.offline.params import BeamSearchParams, SamplingParams, StructuredOutputsParams

__all__ = ["LLM", "BeamSearchParams", "SamplingParams", "StructuredOutputsParams"]
