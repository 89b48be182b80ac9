"""Chooses a rank's device, and a dtype that suits it."""

import logging

import torch

from trifocal_shard.startup.config import ShardConfig, StartError
from trifocal_shard.startup.gpus import find_gpus

logger = logging.getLogger(__name__)

_FIRST_WITH_BFLOAT16 = 80  # sm_80: Ampere


def select_device(config: ShardConfig) -> torch.device:
    if config.device != "cuda":
        return torch.device("cpu")
    shards = config.local_ranks.count
    gpus = find_gpus()
    if gpus.usable == 0:
        raise StartError(f"--device cuda needs a GPU, but {gpus.problem}")
    if gpus.usable < shards:
        raise StartError(f"{shards} shards on this host need as many GPUs, but torch finds {gpus.usable}")
    device = torch.device("cuda", config.local_ranks.index)
    torch.cuda.set_device(device)
    return device


def select_dtype(config: ShardConfig, stored: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the dtype for `--dtype`. Every rank must call this, and gets what suits the oldest GPU of them all."""
    dtype = stored if config.dtype == "auto" else getattr(torch, config.dtype)
    if device.type != "cuda" or dtype != torch.bfloat16:
        return dtype
    major, minor = torch.cuda.get_device_capability(device)
    own = 10 * major + minor
    oldest = config.ranks.all_reduce_min(own, device)
    if oldest >= _FIRST_WITH_BFLOAT16:
        return dtype
    gpu = f"The {torch.cuda.get_device_name(device)}" if own == oldest else "Another rank's GPU"
    lack = f"{gpu} (sm_{oldest}) has no bfloat16 arithmetic"
    if config.dtype == "auto":
        logger.warning("%s, so the model runs in float16; if that overflows, use --dtype float32", lack)
        return torch.float16
    logger.warning("%s, so --dtype bfloat16 is emulated: it is slow, and may fail. Use --dtype float16", lack)
    return dtype
