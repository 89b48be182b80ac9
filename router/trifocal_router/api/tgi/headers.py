"""The headers that TGI sends in both dialects."""

import os

from trifocal_router.engine import Engine
from trifocal_router.generation import Generation


def compute_headers(engine: Engine, characters: int) -> dict[str, str]:
    """Return the headers that are known before generation starts, and so are on streams too."""
    compute_type = os.environ.get("COMPUTE_TYPE") or f"{engine.info.ranks}-{engine.info.device}"
    return {"x-compute-type": compute_type, "x-compute-characters": str(characters)}


def cost_headers(generations: list[Generation]) -> dict[str, str]:
    """Return the token counts and times of generations that have ended. The times are those of the last to end."""
    timelines = [generation.timeline for generation in generations]
    timeline = max(timelines, key=lambda timeline: timeline.stages[-1].end)
    total_seconds = timeline.stages[-1].end
    inference_seconds = timeline.seconds_in("prefill", "decode")
    prompt_tokens = sum(len(generation.prompt) for generation in generations)
    generated_tokens = sum(len(generation.ranked()[0].tokens) for generation in generations)
    return {
        "x-prompt-tokens": str(prompt_tokens),
        "x-generated-tokens": str(generated_tokens),
        "x-total-time": _milliseconds(total_seconds),
        "x-validation-time": _milliseconds(timeline.seconds_in("validation")),
        "x-queue-time": _milliseconds(timeline.seconds_in("queue")),
        "x-inference-time": _milliseconds(inference_seconds),
        "x-time-per-token": _milliseconds(inference_seconds / generated_tokens),
        "x-compute-time": f"{total_seconds:.6f}",
    }


def _milliseconds(seconds: float) -> str:
    return str(int(1000 * seconds))
