"""Trifocal: an inference server for vision-language models."""

from trifocal.llm import LLM
from trifocal.params import BeamSearchParams, SamplingParams

__all__ = ["LLM", "BeamSearchParams", "SamplingParams"]
