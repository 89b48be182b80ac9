"""Made-up work, to compile and time the model and to measure its memory before any user's request."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from trifocal_models.model import Model
from trifocal_models.vision.budget import Budget
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.page_pool import PagePool, pages_for
from trifocal_shard.core import EngineCore
from trifocal_shard.execution.encoder import MAX_PAUSED, ImageStore
from trifocal_shard.execution.model_runner import LOGITS_ROWS, Runner


def time_steps(model: Model, runner: Runner, info: pb.ShardInfo) -> None:
    """Fill in the times in `info`, from the second of two runs."""
    steps = 3
    prompt_tokens = max(1, min(512 if runner.device.type == "cuda" else 64, info.max_total_tokens - 1 - steps))
    engine = _engine(model, runner, info.pages, prompt_tokens)
    for _ in range(2):
        started = time.perf_counter()
        (reply,) = engine.prefill(_prefill(prompt_tokens, choices=1, new_tokens=1 + steps))
        prefilled = time.perf_counter()
        decoded = list(engine.decode(pb.DecodeCall(batch_id=1, steps=steps)))
        info.decode_step_seconds = (time.perf_counter() - prefilled) / len(decoded)
        info.prompt_flops_per_second = reply.prompt_flops / (prefilled - started)


def run_largest_step(model: Model, prompt_tokens: int, image_shape: Sequence[int]) -> None:
    """A full chunk, and sampling for as many rows as go at once, beside the largest images paused in the tower."""
    tower, budget = model.tower, Budget()
    paused = [tower.encode([torch.zeros(*image_shape, dtype=torch.uint8)], budget) for _ in range(MAX_PAUSED)]
    patches = tower.config.patch_config.patch_count(*image_shape[1:3])
    frames = max(1, min(image_shape[0], tower.kernels.best_rows // patches))  # that go through the tower together
    for progress in paused:
        budget.left = tower.flops([frames, *image_shape[1:]]) * 1.9 / len(tower.blocks)  # later blocks need no more
        budget.left += frames * patches * tower.patch_embedding.flops_per_row
        while budget.left > 0 and next(progress, False) is None:
            pass
    pages = pages_for(prompt_tokens)
    engine = _engine(model, Runner(model.decoder, pages), pages, prompt_tokens)
    (reply,) = engine.prefill(_prefill(prompt_tokens, choices=LOGITS_ROWS, new_tokens=1))
    assert len(reply.tokens) + len(reply.failures) == LOGITS_ROWS


def _engine(model: Model, runner: Runner, pages: int, prompt_tokens: int) -> EngineCore:
    images = ImageStore(DataParallelEncoder(model.tower, model.decoder.ranks), 0)
    return EngineCore(runner, PagePool(pages, prefix_caching=False), images, prompt_tokens)


def _prefill(prompt_tokens: int, choices: int, new_tokens: int) -> pb.PrefillCall:
    request = pb.NewRequest(
        prompt=np.zeros(prompt_tokens, np.int32).tobytes(),
        position_ids=np.zeros((3, prompt_tokens), np.int32).tobytes(),
        sampling=pb.Sampling(temperature=0.5, top_p=0.5, typical_p=0.5, processed_logprobs=True),
        max_new_tokens=new_tokens,
        choices=[pb.Choice(index=index) for index in range(choices)],
    )
    return pb.PrefillCall(new_batch_id=1, requests=[request], flops=1e18, idle_flops=1e18)
