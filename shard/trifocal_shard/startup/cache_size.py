"""Decides how many pages the KV cache gets."""

import math
from typing import NamedTuple

import psutil
import torch

from trifocal_models.model import Model
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.page_pool import PAGE_SIZE, pages_for
from trifocal_shard.startup.config import ShardConfig, StartError
from trifocal_shard.startup.profile_run import run_largest_step

_CPU_CACHE_BYTES = 1 << 30
_GRAPH_BYTES = 512 << 20  # left for CUDA graphs, which are captured once the cache exists


class GpuMemory(NamedTuple):
    """A GPU's memory at one moment, in bytes."""

    total: int
    free: int
    own: int  # what this process's allocator holds

    def left_within(self, fraction: float, is_per_instance: bool) -> int:
        """Return how much more this process may take, if its own use, or everybody's, is to stay within a share."""
        used = self.own if is_per_instance else self.total - self.free
        withheld = int(self.total * (1 - fraction))
        return min(self.total - withheld - used, self.free)


def count_pages(model: Model, call: pb.WarmupCall, max_request_tokens: int, config: ShardConfig) -> int:
    page_bytes = model.decoder.cache_bytes_per_token * PAGE_SIZE
    if config.device == "cuda":
        # An admitted token may also hold an image embedding while it waits.
        embedding_bytes = math.prod(model.tower.embedding_shape) * model.decoder.kernels.activation_dtype.itemsize
        page_bytes += embedding_bytes * PAGE_SIZE
        most = max(0, _spare_gpu_bytes(model, call)) // page_bytes
        default = most
    else:
        # The prefix cache fills whatever it is given, so a CPU's memory is not all taken.
        most = psutil.virtual_memory().available // config.local_ranks.count // page_bytes
        beside_a_full_request = pages_for(max_request_tokens + max_request_tokens // 8)  # so that others still run
        enough = max(_CPU_CACHE_BYTES // config.ranks.count // page_bytes, beside_a_full_request)
        default = min(most // 2, enough)

    wanted = pages_for(call.max_batch_total_tokens) or default
    pages = max(wanted, pages_for(call.max_total_tokens), 1)
    if pages > most:
        raise StartError(
            f"a cache of {pages * PAGE_SIZE} tokens does not fit in memory, which has room for {most * PAGE_SIZE}; "
            "lower --max-batch-total-tokens, --max-total-tokens or --max-pixels"
        )
    return pages


def _spare_gpu_bytes(model: Model, call: pb.WarmupCall) -> int:
    """Measure the peak of the profile run, and return what it and the other reserves leave of the GPU's memory."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    run_largest_step(model, call.max_batch_prefill_tokens, call.largest_image_shape)
    torch.cuda.empty_cache()
    step_bytes = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    free, total = torch.cuda.mem_get_info()
    memory = GpuMemory(total, free, own=torch.cuda.memory_reserved())
    allowed = memory.left_within(call.cuda_memory_fraction, call.fraction_is_per_instance)
    return allowed - step_bytes - call.encoder_cache_bytes - _GRAPH_BYTES
