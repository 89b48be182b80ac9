"""The headers that TGI sends in both dialects."""

import os

from trifocal_router.engine import Engine
from trifocal_router.generation import Generation


def compute_headers(engine: Engine, characters: int) -> dict[str, str]:
    kind = os.environ.get("COMPUTE_TYPE") or f"{engine.info.ranks}-{engine.info.device}"
    return {"x-compute-type": kind, "x-compute-characters": str(characters)}


def cost_headers(generations: list[Generation]) -> dict[str, str]:
    """Of several, the times are those of the one that ended last."""
    timeline = max((generation.timeline for generation in generations), key=lambda each: each.stages[-1].end)
    total, inference = timeline.stages[-1].end, timeline.seconds_in("prefill", "decode")
    generated = sum(len(generation.ranked()[0].tokens) for generation in generations)
    seconds = {
        "x-total-time": total,
        "x-validation-time": timeline.seconds_in("validation"),
        "x-queue-time": timeline.seconds_in("queue"),
        "x-inference-time": inference,
        "x-time-per-token": inference / generated,
    }
    counts = {"x-prompt-tokens": sum(len(each.prompt) for each in generations), "x-generated-tokens": generated}
    counts |= {name: int(1000 * value) for name, value in seconds.items()}
    return {name: str(value) for name, value in counts.items()} | {"x-compute-time": f"{total:.6f}"}
