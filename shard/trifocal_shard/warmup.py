"""From a checkpoint to an engine that has already run."""

import logging
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from trifocal_kernels.select import select_kernels
from trifocal_models.checkpoint import Checkpoint
from trifocal_models.decoder import Decoder
from trifocal_models.model import Blueprint, Model
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.engine import Engine
from trifocal_shard.images import ImageStore
from trifocal_shard.pages import PAGE_SIZE, PagePool, pages_for
from trifocal_shard.runner import Runner

logger = logging.getLogger(__name__)

_CPU_CACHE_BYTES = 1 << 30
_GPU_MEMORY_SHARE = 0.85  # of what is free after loading; the rest is for a step's activations


class StartError(Exception):
    """The settings cannot work here. The message is one line, fit to show to the user."""


def start_engine(folder: Path, device_name: str, dtype_name: str, call: pb.WarmupCall) -> tuple[Engine, pb.ShardInfo]:
    blueprint = Blueprint(Checkpoint(folder))
    context = blueprint.decoder.context_length
    if call.max_total_tokens > context:
        raise StartError(f"--max-total-tokens {call.max_total_tokens} exceeds the model's context of {context} tokens")
    device = torch.device(device_name)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise StartError("--device cuda was asked for, but torch finds no GPU")
    dtype = blueprint.stored_dtype if dtype_name == "auto" else getattr(torch, dtype_name)

    logger.info("Checking the kernels; the first start also compiles them")
    kernels = select_kernels(device, dtype, blueprint.attention_shapes(PAGE_SIZE))
    logger.info("Loading the weights")
    model = blueprint.load(kernels)
    pages = _count_pages(model.decoder, call, call.max_total_tokens or context)
    info = pb.ShardInfo(
        device=device.type,
        dtype=str(dtype).removeprefix("torch."),
        kernels=kernels.describe(),
        vocab_size=blueprint.decoder.vocab_size,
        max_total_tokens=min(call.max_total_tokens or context, pages * PAGE_SIZE),
        page_size=PAGE_SIZE,
        pages=pages,
    )
    runner = Runner(model.decoder, pages)
    _rehearse(model, runner, info)
    images = ImageStore(model.tower, call.embedding_cache_bytes)
    return Engine(runner, PagePool(pages, call.prefix_caching), images, call.max_batch_prefill_tokens), info


def _count_pages(decoder: Decoder, call: pb.WarmupCall, request_tokens: int) -> int:
    device, page_bytes = decoder.kernels.device, decoder.cache_bytes_per_token * PAGE_SIZE
    if device.type == "cuda":
        torch.cuda.empty_cache()
        most = usual = int(torch.cuda.mem_get_info(device)[0] * _GPU_MEMORY_SHARE) // page_bytes
    else:  # the prefix cache fills whatever it is given, so a CPU's memory is not all taken
        most = psutil.virtual_memory().available // page_bytes
        usual = min(most // 2, max(_CPU_CACHE_BYTES // page_bytes, pages_for(request_tokens)))
    pages = pages_for(call.max_batch_total_tokens) or usual
    needed = max(pages, pages_for(call.max_total_tokens), 1)
    if needed > most:
        raise StartError(
            f"a cache of {needed * PAGE_SIZE} tokens does not fit in memory, where there is room for "
            f"{most * PAGE_SIZE}; lower --max-batch-total-tokens or --max-total-tokens"
        )
    return needed


def _rehearse(model: Model, runner: Runner, info: pb.ShardInfo) -> None:
    """Serve a made-up request twice, so that no user's request is the first, and time the second run."""
    length, steps = min(64, info.max_total_tokens - 4), 3
    request = pb.Request(
        prompt=np.zeros(max(1, length), np.int32).tobytes(),
        position_ids=np.zeros((3, max(1, length)), np.int32).tobytes(),
        sampling=pb.Sampling(temperature=0.5, top_p=0.5),
        max_new_tokens=1 + steps,
        choices=[pb.Choice()],
    )
    engine = Engine(runner, PagePool(info.pages, prefix_caching=False), ImageStore(model.tower, 0), 64)
    for _ in range(2):
        started = time.perf_counter()
        (reply,) = engine.prefill(pb.PrefillCall(new_batch_id=1, requests=[request], flops=1e18, idle_flops=1e18))
        prefilled = time.perf_counter()
        decoded = list(engine.decode(pb.DecodeCall(batch_id=1, steps=steps)))
        info.decode_step_seconds = (time.perf_counter() - prefilled) / len(decoded)
        info.prompt_flops_per_second = reply.prompt_flops / (prefilled - started)
