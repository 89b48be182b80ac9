"""From a checkpoint to an engine that has already run."""

import ctypes
import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch
from torch import distributed

from trifocal_kernels.reference import Kernels
from trifocal_kernels.select import select_kernels
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import Model, ModelConfig
from trifocal_models.ranks import ONE_RANK, Ranks
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.page_pool import PAGE_SIZE, PagePool, pages_for
from trifocal_shard.core import EngineCore
from trifocal_shard.execution.encoder import ImageStore
from trifocal_shard.execution.model_runner import Runner
from trifocal_shard.sampling.grammars import Grammars
from trifocal_shard.startup.profile_run import run_largest_step, time_steps

logger = logging.getLogger(__name__)

_CPU_CACHE_BYTES = 1 << 30
_GRAPH_BYTES = 512 << 20  # left for CUDA graphs, which are captured once the cache exists
_RANK_PATIENCE = timedelta(hours=2)  # one host may load a large model much more slowly than another


class StartError(Exception):
    """The settings cannot work here. The message is one line, fit to show to the user."""


@dataclass(frozen=True)
class ShardConfig:
    """What a shard is told on its command line. The rest comes from the router."""

    checkpoint: Checkpoint
    device: str
    dtype: str
    ranks: Ranks = ONE_RANK
    local_ranks: Ranks = ONE_RANK  # those on this host
    rendezvous: str = "env://"

    def info(self) -> pb.ShardInfo:
        info = pb.ShardInfo(device=self.device, dtype=self.dtype, rank=self.ranks.index, ranks=self.ranks.count)
        info.adapter = self.checkpoint.adapter_digest
        info.fingerprint = self.checkpoint.fingerprint
        return info


def start_engine(placement: ShardConfig, call: pb.WarmupCall) -> tuple[EngineCore, pb.ShardInfo]:
    ranks = placement.ranks
    model_config = ModelConfig(placement.checkpoint, ranks, call.int8)
    context = model_config.decoder.context_length
    if call.max_total_tokens > context:
        raise StartError(f"--max-total-tokens {call.max_total_tokens} exceeds the model's context of {context} tokens")
    device = _take_device(placement, call.meeting)
    dtype = model_config.stored_dtype if placement.dtype == "auto" else getattr(torch, placement.dtype)

    logger.info("Checking the kernels; the first start also compiles them")
    kernels = select_kernels(device, dtype, model_config.attention_shapes(PAGE_SIZE), call.int8)
    is_tuned = ranks.all_reduce_min(
        kernels.name != Kernels.name, device
    )  # backends differ in the dtype that ranks exchange
    logger.info("Loading the weights")
    model = model_config.load(kernels if is_tuned else Kernels(device, dtype))
    pages = ranks.all_reduce_min(_count_pages(model, call, call.max_total_tokens or context, placement), device)

    info = placement.info()
    info.dtype, info.kernels = str(dtype).removeprefix("torch."), model.decoder.kernels.describe()
    info.vocab_size, info.decoder_bytes = model_config.decoder.vocab_size, model.decoder.weight_bytes
    info.max_total_tokens = min(call.max_total_tokens or context, pages * PAGE_SIZE)
    info.page_size, info.pages = PAGE_SIZE, pages
    runner = Runner(model.decoder, pages)
    if call.decode_graphs and is_tuned:  # the reference reads lengths back, which a graph cannot
        runner.use_graphs(pages_for(info.max_total_tokens))
    time_steps(model, runner, info)
    images = ImageStore(DataParallelEncoder(model.tower, ranks), call.embedding_cache_bytes)
    pool = PagePool(pages, call.prefix_caching)
    engine = EngineCore(runner, pool, images, call.max_batch_prefill_tokens, call.overlap_scheduling)
    if call.HasField("vocabulary"):
        try:
            engine.grammars = Grammars(call.vocabulary, info.vocab_size)
        except ValueError as error:
            raise StartError(f"grammars cannot use this tokenizer ({error}); try --disable-grammar-support") from error
    with suppress(AttributeError):  # glibc keeps what loading has freed
        ctypes.CDLL(None).malloc_trim(0)
    return engine, info


def _take_device(placement: ShardConfig, meeting: str) -> torch.device:
    """And meet the other ranks."""
    device, ranks, local = torch.device("cpu"), placement.ranks, placement.local_ranks
    if placement.device == "cuda":
        if torch.cuda.device_count() < local.count:
            raise StartError(
                f"{local.count} shards on this host need as many GPUs, but torch finds {torch.cuda.device_count()}"
            )
        torch.cuda.set_device(device := torch.device("cuda", local.index))
    if ranks.count > 1:
        backend = "nccl" if device.type == "cuda" else "gloo"
        store, *_ = next(distributed.rendezvous(placement.rendezvous, ranks.index, ranks.count, timeout=_RANK_PATIENCE))
        # torchrun's store outlives the ranks, and still has the addresses of those before a restart.
        store = distributed.PrefixStore(meeting, store)
        distributed.init_process_group(backend, None, _RANK_PATIENCE, ranks.count, ranks.index, store)
    return device


def _count_pages(model: Model, call: pb.WarmupCall, request_tokens: int, placement: ShardConfig) -> int:
    decoder = model.decoder
    page_bytes = decoder.cache_bytes_per_token * PAGE_SIZE
    if placement.device == "cuda":
        # An admitted token may also hold an image embedding while it waits.
        page_bytes += math.prod(model.tower.embedding_shape) * decoder.kernels.activation_dtype.itemsize * PAGE_SIZE
        most = usual = max(0, _spare_gpu_bytes(model, call)) // page_bytes
    else:  # the prefix cache fills whatever it is given, so a CPU's memory is not all taken
        most = psutil.virtual_memory().available // placement.local_ranks.count // page_bytes
        usual = min(most // 2, max(_CPU_CACHE_BYTES // placement.ranks.count // page_bytes, pages_for(request_tokens)))
    pages = max(pages_for(call.max_batch_total_tokens) or usual, pages_for(call.max_total_tokens), 1)
    if pages > most:
        raise StartError(
            f"a cache of {pages * PAGE_SIZE} tokens does not fit in memory, which has room for {most * PAGE_SIZE}; "
            "lower --max-batch-total-tokens, --max-total-tokens or --max-pixels"
        )
    return pages


def _spare_gpu_bytes(model: Model, call: pb.WarmupCall) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    run_largest_step(model, call.max_batch_prefill_tokens, call.largest_image_shape)
    torch.cuda.empty_cache()
    step_bytes = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    free, total = torch.cuda.mem_get_info()
    withheld = int(total * (1 - call.cuda_memory_fraction))
    return free - withheld - step_bytes - call.embedding_cache_bytes - _GRAPH_BYTES
