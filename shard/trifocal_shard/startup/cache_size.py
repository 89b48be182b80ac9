"""Shares a device's memory out between the KV cache, recurrent states, the encoder cache and the images in flight."""

import logging
from typing import NamedTuple

import psutil

from trifocal_models.model import Model
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.hybrid_cache import row_states
from trifocal_shard.cache.page_pool import PAGE_SIZE, pages_for
from trifocal_shard.execution.model_runner import LOGITS_ROWS
from trifocal_shard.scheduling.image_room import LEAST_ROOM_TOKENS
from trifocal_shard.startup.config import StartError
from trifocal_shard.startup.fit import SMALLER_STEPS, Fit, GpuMemory, gib
from trifocal_shard.startup.peak_memory import Load, measure_peak
from trifocal_shard.startup.state_count import count_states, state_cache_bytes

logger = logging.getLogger(__name__)

_CPU_CACHE_BYTES = 1 << 30
_LEAST_GPU_CACHE_TOKENS = 2048  # by default. With fewer, a server would start and refuse most photos.
_LEAST_ENCODER_CACHE_BYTES = 128 << 20  # by default
_ENCODER_CACHE_SHARE = 1 / 16  # by default, of the memory that a GPU has for both caches
_GRAPH_BYTES = 512 << 20  # left for CUDA graphs, which are captured once the cache exists
_FRAGMENTATION = 1 / 10  # of the peak: for the gaps between the allocator's blocks
_LARGE_GPU_BYTES = 36 << 30
_GPU_BYTES_PER_LEAST_ROOM = 20 << 30
_BISECTIONS = 5  # at most. Each is a profile run, which takes seconds.
_CLOSE_ENOUGH = 0.97


class CacheSizes(NamedTuple):
    pages: int
    encoder_cache_bytes: int
    image_room_tokens: int
    logits_rows: int  # that are sampled at once
    states: int  # of recurrent layers


class _Profile(NamedTuple):
    """What a profile run found on a GPU."""

    memory: GpuMemory  # afterwards
    working_bytes: int  # to keep for steps, images and CUDA graphs
    states: int
    cache_bytes: int  # which those leave for the KV cache and the encoder cache; it may be negative


def size_caches(model: Model, fit: Fit, max_request_tokens: int) -> CacheSizes:
    """Return the sizes for which every rank has memory. All must call this, and get the same."""
    if fit.config.device == "cuda":
        own = _sizes_on_gpu(model, fit, max_request_tokens)
    else:
        own = _sizes_on_cpu(model, fit, max_request_tokens)
    return CacheSizes(*(fit.config.ranks.all_reduce_min(size, model.decoder.kernels.device) for size in own))


def image_room_tokens(gpu_bytes: int) -> int:
    """Return the size of the `ImageRoom`: two 1080p photos' tokens on a 24 GB card, and four times that on 80 GB."""
    return LEAST_ROOM_TOKENS * max(1, round(gpu_bytes / _GPU_BYTES_PER_LEAST_ROOM))


def logits_rows(gpu_bytes: int) -> int:
    """Return how many rows are sampled at once. Twice as many halve the launches, but may take most of a gigabyte."""
    return 2 * LOGITS_ROWS if gpu_bytes > _LARGE_GPU_BYTES else LOGITS_ROWS


def _sizes_on_cpu(model: Model, fit: Fit, max_request_tokens: int) -> CacheSizes:
    """The prefix cache fills whatever it is given, so a CPU's memory is not all taken."""
    config = fit.config
    page_bytes = model.decoder.cache_bytes_per_token * PAGE_SIZE
    available = psutil.virtual_memory().available // config.local_ranks.count
    states = count_states(model.decoder, fit.call, min(_CPU_CACHE_BYTES // config.ranks.count, available // 4))
    state_bytes = state_cache_bytes(model.decoder, states)
    if state_bytes > available:
        raise StartError(
            f"{states} recurrent states do not fit in memory: they need {gib(state_bytes)}, and {gib(available)} is "
            "free; lower --state-cache-mb"
        )
    available -= state_bytes
    most = available // page_bytes
    beside_a_full_request = pages_for(max_request_tokens + max_request_tokens // 8)  # so that others still run
    enough = max(_CPU_CACHE_BYTES // config.ranks.count // page_bytes, beside_a_full_request)
    default = 0 if fit.call.max_batch_total_tokens else min(most // 2, enough)
    pages = max(default, _least_pages(fit.call, default=1))
    if pages > most:
        raise StartError(
            f"a cache of {pages * PAGE_SIZE} tokens does not fit in memory: it needs {gib(pages * page_bytes)}, and "
            f"{gib(available)} is free, for {most * PAGE_SIZE}; lower --max-batch-total-tokens or --max-total-tokens"
        )
    return CacheSizes(pages, _least_encoder_cache_bytes(fit.call), LEAST_ROOM_TOKENS, LOGITS_ROWS, states)


def _sizes_on_gpu(model: Model, fit: Fit, max_request_tokens: int) -> CacheSizes:
    """The caches get what the profile run's peak and the other reserves leave."""
    call = fit.call
    page_bytes = model.decoder.cache_bytes_per_token * PAGE_SIZE
    least_pages = _least_pages(call, default=min(max_request_tokens, _LEAST_GPU_CACHE_TOKENS))
    encoder_cache_bytes = _least_encoder_cache_bytes(call)

    def of_all_ranks(value: int) -> int:  # which must run the same profile, or their collectives would differ
        return fit.config.ranks.all_reduce_min(value, model.decoder.kernels.device)

    def states_within(byte_count: int) -> int:
        """By default they get half of what the least KV cache leaves, or all of it if that cache is to grow no more."""
        spare = byte_count - least_pages * page_bytes - encoder_cache_bytes - state_cache_bytes(model.decoder, 0)
        return of_all_ranks(count_states(model.decoder, call, spare if call.max_batch_total_tokens else spare // 2))

    graph_bytes = _GRAPH_BYTES if call.decode_graphs else 0
    if model.decoder.adapters:  # each size has a second graph
        graph_bytes *= 2
    before = GpuMemory.now()
    most_states = states_within(fit.left(before))

    def profile(load: Load) -> _Profile:
        peak = measure_peak(model, load)
        working_bytes = int(peak * (1 + _FRAGMENTATION)) + graph_bytes
        memory = GpuMemory.now()
        left = fit.left(memory) - working_bytes - page_bytes  # less the spare page
        states = min(states_within(left), most_states)
        return _Profile(memory, working_bytes, states, left - state_cache_bytes(model.decoder, states))

    def pages_left_by(found: _Profile) -> int:
        return of_all_ranks((found.cache_bytes - encoder_cache_bytes) // page_bytes)

    rows = max(1, call.max_batch_rows)
    load = Load(
        rows=min(rows, row_states(most_states)) if most_states else rows,
        prompt_tokens=call.max_batch_prefill_tokens,
        media_shapes=[tuple(shape) for shape in (call.largest_image_shape, call.largest_video_shape) if shape],
        max_request_tokens=max_request_tokens,
        image_room_tokens=of_all_ranks(image_room_tokens(before.total)),
        logits_rows=of_all_ranks(logits_rows(before.total)),
        draft_tokens=call.max_draft_tokens,
    )
    most_pages = least_pages
    if not call.max_batch_total_tokens:
        most_pages = max(least_pages, of_all_ranks(fit.left(before) // page_bytes))
    load = load.within(most_pages)
    found = profile(load)

    # A small cache never admits the load that memory was just kept for. Bisect for the one that admits its own load.
    fitting = pages_left_by(found)
    too_many = load.pages_needed(model.tower)
    for _ in range(_BISECTIONS):
        middle = max(least_pages, (fitting + too_many) // 2)
        if middle >= too_many or fitting >= too_many * _CLOSE_ENOUGH:
            break
        tried = profile(load.within(middle))
        left = pages_left_by(tried)
        if left < middle:
            too_many = middle
        if left > fitting:
            fitting = min(left, middle)
            found = tried
            most_pages = middle

    spare_bytes = found.cache_bytes - least_pages * page_bytes
    state_bytes = state_cache_bytes(model.decoder, found.states)
    if spare_bytes < encoder_cache_bytes:
        raise _refusal(fit, found, least_pages, least_pages * page_bytes + state_bytes + encoder_cache_bytes)
    if not call.HasField("encoder_cache_bytes"):
        share = min(int(found.cache_bytes * _ENCODER_CACHE_SHARE), spare_bytes)
        encoder_cache_bytes = max(encoder_cache_bytes, share)
    pages = min(most_pages, (found.cache_bytes - encoder_cache_bytes) // page_bytes)
    logger.info(
        "Of the GPU's %s, the weights take %s, steps and images %s, the KV cache %s, and the encoder cache %s",
        *map(gib, [found.memory.total, found.memory.own, found.working_bytes, pages * page_bytes, encoder_cache_bytes]),
    )
    return CacheSizes(pages, encoder_cache_bytes, load.image_room_tokens, load.logits_rows, found.states)


def _refusal(fit: Fit, found: _Profile, pages: int, cache_bytes: int) -> StartError:
    weights = found.memory.own
    need = (
        f"{gib(weights + found.working_bytes + cache_bytes)} ({gib(weights)} for weights, {gib(found.working_bytes)} "
        f"for the largest step and images, and {gib(cache_bytes)} for caches with {pages * PAGE_SIZE} tokens)"
    )
    given = {
        "--max-batch-total-tokens": fit.call.max_batch_total_tokens,
        "--max-total-tokens": fit.call.max_total_tokens,
        "--state-cache-mb": fit.call.state_cache_bytes,
        "--image-cache-mb": fit.call.encoder_cache_bytes,
    }
    smaller_caches = [f"lower {flag}" for flag, value in given.items() if value]
    return fit.refusal(need, found.memory, [*smaller_caches, SMALLER_STEPS])


def _least_pages(call: pb.WarmupCall, default: int) -> int:
    """Return the pages that the flags ask for, or if they ask for none, those of `default` tokens."""
    return pages_for(max(call.max_batch_total_tokens, call.max_total_tokens) or default)


def _least_encoder_cache_bytes(call: pb.WarmupCall) -> int:
    return call.encoder_cache_bytes if call.HasField("encoder_cache_bytes") else _LEAST_ENCODER_CACHE_BYTES
