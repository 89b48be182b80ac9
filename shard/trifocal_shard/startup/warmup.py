"""The `Warmup` call: from a checkpoint to an engine core that has already run."""

import logging
from datetime import timedelta

import torch
from llguidance import LLTokenizer
from torch import distributed

from trifocal_kernels.reference import Kernels
from trifocal_kernels.select import select_kernels
from trifocal_models.model import Model, ModelConfig
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.hybrid_cache import row_states
from trifocal_shard.cache.page_pool import PAGE_SIZE, pages_for
from trifocal_shard.core import EngineCore
from trifocal_shard.execution.model_runner import ModelRunner
from trifocal_shard.sampling.grammars import CompiledGrammars
from trifocal_shard.speculation.cost import StepCost
from trifocal_shard.speculation.drafter import Drafter
from trifocal_shard.startup.cache_size import CacheSizes, size_caches
from trifocal_shard.startup.config import ShardConfig, StartError
from trifocal_shard.startup.device import select_device, select_dtype
from trifocal_shard.startup.fit import SMALLER_STEPS, Fit
from trifocal_shard.startup.profile_run import time_steps
from trifocal_telemetry.heap import trim_heap

logger = logging.getLogger(__name__)

_RANK_TIMEOUT = timedelta(hours=2)  # one host may load a large model much more slowly than another


def warm_up(config: ShardConfig, call: pb.WarmupCall) -> tuple[EngineCore, pb.ShardInfo]:
    ranks = config.ranks
    model_config = ModelConfig(config.checkpoint, ranks, call.quantize or None)
    context = model_config.decoder.context_length
    if call.max_total_tokens > context:
        raise StartError(f"--max-total-tokens {call.max_total_tokens} exceeds the model's context of {context} tokens")
    max_request_tokens = call.max_total_tokens or context
    device = select_device(config)
    if ranks.count > 1:
        _init_process_group(config, call.rendezvous_id)
    dtype = select_dtype(config, model_config.stored_dtype, device)
    fit = Fit(config, call, dtype, model_config.weight_bytes(dtype) + model_config.adapter_bytes(dtype))

    with fit.explaining_shortage("loading the weights"):
        fit.check_weights()
        kernels = _select_kernels(model_config, device, dtype)
        logger.info("Loading the weights")
        model = model_config.load(kernels)

    tokenizer = _index_vocabulary(call, model_config.decoder.vocab_size)
    with fit.explaining_shortage("trying the largest step and images", SMALLER_STEPS):
        sizes = size_caches(model, fit, max_request_tokens)
    pages = sizes.pages
    max_request_tokens = min(max_request_tokens, pages * PAGE_SIZE)
    smaller_cache = f"set --max-batch-total-tokens below {pages * PAGE_SIZE}"
    with fit.explaining_shortage("making the KV cache", smaller_cache):
        runner = ModelRunner(model.decoder, pages, sizes.logits_rows, sizes.states)
    if call.decode_graphs and kernels.name != Kernels.name:  # the reference reads lengths back, which a graph cannot
        with fit.explaining_shortage("capturing CUDA graphs", smaller_cache, "use --enforce-eager"):
            runner.capture_graphs(pages_for(max_request_tokens))
    with fit.explaining_shortage("timing its first steps", smaller_cache):
        times = time_steps(model, runner, pages, max_request_tokens)
    core = new_core(model, runner, call, sizes, tokenizer)
    trim_heap()  # of what loading has freed

    info = config.info()
    info.dtype = str(dtype).removeprefix("torch.")
    info.kernels = kernels.describe()
    info.quantization = model_config.quantization.name
    info.vocab_size = model_config.decoder.vocab_size
    info.decoder_bytes = model.decoder.weight_bytes
    info.tower_adapters.extend(sorted(model.tower.adapters))
    info.max_total_tokens = max_request_tokens
    info.page_size = PAGE_SIZE
    info.pages = pages
    if sizes.states:
        info.states = sizes.states
        info.row_states = row_states(sizes.states)
        logger.info(
            "Keeping %d recurrent states of %.1f MiB, for at most %d running sequences and for the prefix cache",
            info.states,
            model.decoder.cache_bytes_per_state / 2**20,
            min(info.row_states, call.max_batch_rows),
        )
    info.decode_step_seconds = times.decode_step_seconds
    info.prompt_flops_per_second = times.prompt_flops_per_second
    info.overlap_scheduling = call.overlap_scheduling
    return core, info


def new_core(
    model: Model, runner: ModelRunner, call: pb.WarmupCall, sizes: CacheSizes, tokenizer: LLTokenizer | None = None
) -> EngineCore:
    """Return the core that serves, with the sizes that the device has memory for."""
    settings = pb.WarmupCall()
    settings.CopyFrom(call)
    settings.encoder_cache_bytes = sizes.encoder_cache_bytes
    encoder = DataParallelEncoder(model.tower, model.decoder.ranks)
    grammars = CompiledGrammars(tokenizer) if tokenizer and call.grammars else None
    drafter = Drafter(call.max_draft_tokens, StepCost.of(model.decoder), tokenizer) if call.max_draft_tokens else None
    return EngineCore(runner, encoder, sizes.pages, settings, grammars, drafter, sizes.image_room_tokens)


def _select_kernels(model_config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Kernels:
    logger.info("Checking the kernels; the first start also compiles them")
    kernels = select_kernels(device, dtype, model_config.layer_shapes(PAGE_SIZE))
    # If one rank falls back to the reference, all do: backends differ in the dtype that ranks exchange.
    is_tuned = model_config.ranks.all_reduce_min(kernels.name != Kernels.name, device)
    return kernels if is_tuned else Kernels(device, dtype)


def _init_process_group(config: ShardConfig, rendezvous_id: str) -> None:
    """Wait for the other ranks of the tensor-parallel group."""
    ranks = config.ranks
    store, *_ = next(distributed.rendezvous(config.rendezvous, ranks.index, ranks.count, timeout=_RANK_TIMEOUT))
    # torchrun's store outlives the ranks, and still has the addresses of those before a restart.
    store = distributed.PrefixStore(rendezvous_id, store)
    backend = "nccl" if config.device == "cuda" else "gloo"
    distributed.init_process_group(
        backend, timeout=_RANK_TIMEOUT, world_size=ranks.count, rank=ranks.index, store=store
    )


def _index_vocabulary(call: pb.WarmupCall, vocab_size: int) -> LLTokenizer | None:
    """Return the tokenizer for grammars and drafts. Making it holds the GIL for up to seconds, so it is made now."""
    if not call.HasField("vocabulary"):
        return None
    vocabulary = call.vocabulary
    slices: list[str] | None = None if call.grammars else []  # which only speed masks up
    try:
        return LLTokenizer(vocabulary.tokenizer_json, vocab_size, list(vocabulary.eos_token_ids), slices)
    except ValueError as error:
        if call.grammars:
            raise StartError(f"grammars cannot use this tokenizer ({error}); try --disable-grammar-support") from error
        logger.warning("Predictions and text layers will give no drafts with this tokenizer: %s", error)
        return None
