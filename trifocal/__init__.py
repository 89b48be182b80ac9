"""Trifocal: an inference server for vision-language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import trifocal_telemetry  # noqa: F401 (before any library that imports OpenTelemetry)

if TYPE_CHECKING:
    from trifocal.inputs import TextPrompt, TokensPrompt
    from trifocal.offline.llm import LLM
    from trifocal.offline.lora import LoRARequest
    from trifocal.offline.outputs import CompletionOutput, RequestOutput
    from trifocal.offline.params import BeamSearchParams, SamplingParams, StructuredOutputsParams
    from trifocal_router.text.repetition import RepetitionDetectionParams

__all__ = [
    "LLM",
    "BeamSearchParams",
    "CompletionOutput",
    "LoRARequest",
    "RepetitionDetectionParams",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

# Each is imported at its first use, so that `trifocal serve` can start its shard before any slow import.
_MODULES = {
    "LLM": "trifocal.offline.llm",
    "BeamSearchParams": "trifocal.offline.params",
    "CompletionOutput": "trifocal.offline.outputs",
    "LoRARequest": "trifocal.offline.lora",
    "RepetitionDetectionParams": "trifocal_router.text.repetition",
    "RequestOutput": "trifocal.offline.outputs",
    "SamplingParams": "trifocal.offline.params",
    "StructuredOutputsParams": "trifocal.offline.params",
    "TextPrompt": "trifocal.inputs",
    "TokensPrompt": "trifocal.inputs",
}
_SUBMODULES = {"inputs", "outputs", "sampling_params"}  # which are there after a bare `import trifocal`


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return import_module(f"trifocal.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'trifocal' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)
