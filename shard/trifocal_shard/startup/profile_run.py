"""The profile run: made-up requests that compile and time the model before any user's. See also `peak_memory.py`."""

import time
from typing import NamedTuple

import numpy as np

from trifocal_models.model import Model
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.core import EngineCore
from trifocal_shard.execution.model_runner import ModelRunner

_BATCH_ID = 1
_TIMED_DECODE_STEPS = 3
_UNLIMITED_FLOPS = 1e18


class StepTimes(NamedTuple):
    decode_step_seconds: float
    prompt_flops_per_second: float


def time_steps(model: Model, runner: ModelRunner, pages: int, max_request_tokens: int) -> StepTimes:
    """Time a short prompt and a few decode steps, for the router to size its first calls by."""
    on_gpu = runner.device.type == "cuda"
    usual_tokens = 512 if on_gpu else 64
    prompt_tokens = max(1, min(usual_tokens, max_request_tokens - 1 - _TIMED_DECODE_STEPS))
    encoder = DataParallelEncoder(model.tower, model.decoder.ranks)
    core = EngineCore(runner, encoder, pages, scratch_config(prompt_tokens))
    # The first request compiles what is left to compile. A CPU's kernels are the same for any number of tokens.
    _time_request(core, prompt_tokens if on_gpu else 1)
    if model.decoder.adapters:
        _time_request(core, prompt_tokens, adapter=min(model.decoder.adapters))
    return _time_request(core, prompt_tokens)


def scratch_config(prompt_tokens: int) -> pb.WarmupCall:
    """Return settings with no caches, so that nothing of the made-up work is left for a user's request to find."""
    return pb.WarmupCall(max_batch_prefill_tokens=prompt_tokens, overlap_scheduling=False)


def made_up_request(
    request_id: int, prompt_tokens: int, sampling: pb.Sampling, new_tokens: int, adapter: int | None = None
) -> pb.NewRequest:
    return pb.NewRequest(
        id=request_id,
        prompt=np.zeros(prompt_tokens, np.int32).tobytes(),
        position_ids=np.zeros((3, prompt_tokens), np.int32).tobytes(),
        sampling=sampling,
        max_new_tokens=new_tokens,
        choices=[pb.Choice()],
        adapter=adapter,
    )


def prefill_call(requests: list[pb.NewRequest], new_batch_id: int, batch_id: int = 0) -> pb.PrefillCall:
    """Return a call whose slice is limited only by the tokens in a step."""
    return pb.PrefillCall(
        batch_id=batch_id,
        new_batch_id=new_batch_id,
        requests=requests,
        flops=_UNLIMITED_FLOPS,
        idle_flops=_UNLIMITED_FLOPS,
    )


def _time_request(core: EngineCore, prompt_tokens: int, adapter: int | None = None) -> StepTimes:
    sampling = pb.Sampling(temperature=0.5, top_p=0.5, typical_p=0.5, processed_logprobs=True)
    request = made_up_request(0, prompt_tokens, sampling, new_tokens=1 + _TIMED_DECODE_STEPS, adapter=adapter)
    started = time.perf_counter()
    (reply,) = core.prefill(prefill_call([request], _BATCH_ID))
    prefilled = time.perf_counter()
    decoded = list(core.decode(pb.DecodeCall(batch_id=_BATCH_ID, steps=_TIMED_DECODE_STEPS)))
    return StepTimes(
        decode_step_seconds=(time.perf_counter() - prefilled) / len(decoded),
        prompt_flops_per_second=reply.prompt_flops / (prefilled - started),
    )
