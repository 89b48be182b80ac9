"""The profile run: made-up work that compiles and times the model, and finds its peak memory, before any request."""

import time
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from trifocal_models.model import Model
from trifocal_models.vision.budget import Budget
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_models.vision.tower import VisionTower
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.page_pool import pages_for
from trifocal_shard.core import EngineCore
from trifocal_shard.execution.model_runner import LOGITS_ROWS, ModelRunner
from trifocal_shard.scheduling.encoder_planner import MAX_PAUSED_JOBS

_BATCH_ID = 1
_TIMED_DECODE_STEPS = 3
_UNLIMITED_FLOPS = 1e18


class StepTimes(NamedTuple):
    decode_step_seconds: float
    prompt_flops_per_second: float


def time_steps(model: Model, runner: ModelRunner, pages: int, max_request_tokens: int) -> StepTimes:
    """Time a short prompt and a few decode steps, for the router to size its first calls by."""
    usual_tokens = 512 if runner.device.type == "cuda" else 64
    prompt_tokens = max(1, min(usual_tokens, max_request_tokens - 1 - _TIMED_DECODE_STEPS))
    core = _scratch_core(model, runner, pages, prompt_tokens)
    _time_request(core, prompt_tokens)  # which compiles what is left to compile
    return _time_request(core, prompt_tokens)


def run_largest_step(model: Model, prompt_tokens: int, image_shape: Sequence[int]) -> None:
    """Run a full chunk, and sample as many rows as go at once, while the largest images are paused in the tower."""
    paused_jobs = [_pause_at_peak(model.tower, image_shape) for _ in range(MAX_PAUSED_JOBS)]
    pages = pages_for(prompt_tokens)
    core = _scratch_core(model, ModelRunner(model.decoder, pages), pages, prompt_tokens)
    (reply,) = core.prefill(_prefill_call(prompt_tokens, choices=LOGITS_ROWS, new_tokens=1))
    assert len(reply.tokens) + len(reply.failures) == LOGITS_ROWS
    for job in paused_jobs:
        job.close()


def _time_request(core: EngineCore, prompt_tokens: int) -> StepTimes:
    started = time.perf_counter()
    (reply,) = core.prefill(_prefill_call(prompt_tokens, choices=1, new_tokens=1 + _TIMED_DECODE_STEPS))
    prefilled = time.perf_counter()
    decoded = list(core.decode(pb.DecodeCall(batch_id=_BATCH_ID, steps=_TIMED_DECODE_STEPS)))
    return StepTimes(
        decode_step_seconds=(time.perf_counter() - prefilled) / len(decoded),
        prompt_flops_per_second=reply.prompt_flops / (prefilled - started),
    )


def _pause_at_peak(tower: VisionTower, image_shape: Sequence[int]) -> Generator[None, None, list[torch.Tensor]]:
    """Encode a blank image up to the pause at which it holds most memory."""
    budget = Budget(tower.flops_until_peak(image_shape))
    job = tower.encode([torch.zeros(*image_shape, dtype=torch.uint8)], budget)
    for _ in job:
        if budget.left <= 0:
            break
    return job


def _scratch_core(model: Model, runner: ModelRunner, pages: int, prompt_tokens: int) -> EngineCore:
    """Return a core with no caches, so that nothing of the made-up work is left for a user's request to find."""
    encoder = DataParallelEncoder(model.tower, model.decoder.ranks)
    return EngineCore(runner, encoder, pages, pb.WarmupCall(max_batch_prefill_tokens=prompt_tokens))


def _prefill_call(prompt_tokens: int, choices: int, new_tokens: int) -> pb.PrefillCall:
    request = pb.NewRequest(
        prompt=np.zeros(prompt_tokens, np.int32).tobytes(),
        position_ids=np.zeros((3, prompt_tokens), np.int32).tobytes(),
        sampling=pb.Sampling(temperature=0.5, top_p=0.5, typical_p=0.5, processed_logprobs=True),
        max_new_tokens=new_tokens,
        choices=[pb.Choice(index=index) for index in range(choices)],
    )
    return pb.PrefillCall(
        new_batch_id=_BATCH_ID, requests=[request], flops=_UNLIMITED_FLOPS, idle_flops=_UNLIMITED_FLOPS
    )
