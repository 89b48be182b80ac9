"""Drives a full-size shard's core with the traffic that takes most memory, and finds the peak of its live bytes."""

import math
import random
from itertools import count

import numpy as np

from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.hybrid_cache import row_states
from trifocal_shard.cache.page_pool import PAGE_SIZE
from trifocal_shard.execution.model_runner import ModelRunner
from trifocal_shard.startup import cache_size
from trifocal_shard.startup.warmup import new_core

_RUNNING, _NEW = 0, 1  # batch ids
_PAGES = 20_000  # so many that nothing is preempted. The KV cache is not part of the peak.
_STATES = 2000  # likewise
_SHORT_SLICE, _LONG_SLICE = 2e12, 1e18  # floating-point operations


class Traffic:
    """Plays the router: submits requests with their pixels, and brings those again that the shard asks for."""

    def __init__(self, core):
        self.core = core
        self._ids = count()
        self._arrivals = []
        self._shapes = {}  # by digest
        self._wanted = []

    def submit(self, images=(), text_tokens=1, sampling=None, **fields):
        """`images` are pairs of a shape and a number of tokens. Each request has a caller of its own."""
        request_id = next(self._ids)
        length = sum(tokens for _, tokens in images) + text_tokens
        request = pb.NewRequest(
            id=request_id,
            order_key=request_id,
            caller=request_id,
            prompt=np.arange(length, dtype=np.int32).tobytes(),
            position_ids=np.zeros((3, length), np.int32).tobytes(),
            sampling=sampling,
            choices=[pb.Choice()],
            **{"max_new_tokens": 1} | fields,
        )
        start = 0
        for shape, tokens in images:
            digest = str(len(self._shapes)).encode()
            self._shapes[digest] = shape
            self._wanted.append(digest)
            indexes = np.arange(start, start + tokens, dtype=np.int32)
            request.images.add(digest=digest, shape=shape, token_indexes=indexes.tobytes())
            start += tokens
        self._arrivals.append(request)
        return request_id

    def cancel(self, request_id):
        list(self.core.filter(pb.FilterCall(rows=[pb.FilterCall.Rows(request_id=request_id)])))

    def slices(self, number, flops):
        for _ in range(number):
            pixels = [pb.Pixels(digest=each, data=bytes(math.prod(self._shapes[each]))) for each in self._wanted]
            call = pb.PrefillCall(batch_id=_RUNNING, new_batch_id=_NEW, requests=self._arrivals, pixels=pixels)
            call.flops = call.idle_flops = flops
            (reply,) = self.core.prefill(call)
            assert not reply.failures and not reply.preempted
            list(self.core.concatenate(pb.ConcatenateCall(batch_ids=[_RUNNING, _NEW])))
            self._arrivals = []
            self._wanted = [image.digest for image in reply.wanted_images]

    def finish_prompts(self, flops):
        self.slices(1, flops)
        while self.core.running.prefilling:
            self.slices(1, flops)


def profiled_peak(shard, card_bytes, call):
    """Return the sizes that the profile run gives the caches on a card, and the peak that it found."""
    peaks = {}  # by the most tokens in a request

    def measure_peak(model, load, usual=cache_size.measure_peak):
        peaks[load.max_request_tokens] = usual(model, load)
        return peaks[load.max_request_tokens]

    with shard.monkeypatch.context() as patch:
        patch.setattr(cache_size, "measure_peak", measure_peak)
        sizes = shard.size_caches(card_bytes, call)
    # On a small card it tries several loads. The one that counts is the least that covers all that the cache admits.
    admitted = min(sizes.pages * PAGE_SIZE, max(peaks))
    return sizes, peaks[min(tokens for tokens in peaks if tokens >= admitted)]


def live_peak(shard, call, sizes):
    """Return the most bytes that were live beside the weights and the KV cache."""
    runner = ModelRunner(shard.model.decoder, _PAGES, sizes.logits_rows, _STATES)
    traffic = Traffic(new_core(shard.model, runner, call, sizes._replace(pages=_PAGES)))
    shard.live.reset_peak()
    start = shard.live.now
    _send_worst(traffic, shard, call, sizes)
    return shard.live.peak - start


def drafting_peak(shard, call, sizes):
    """Return the same for a full batch that only decodes."""
    runner = ModelRunner(shard.model.decoder, _PAGES, sizes.logits_rows, _STATES)
    traffic = Traffic(new_core(shard.model, runner, call, sizes._replace(pages=_PAGES)))
    shard.live.reset_peak()
    start = shard.live.now
    rng = random.Random(0)
    for _ in range(call.max_batch_rows):
        traffic.submit(sampling=_costly_sampling(rng), max_new_tokens=1000)
    traffic.finish_prompts(_LONG_SLICE)
    list(traffic.core.decode(pb.DecodeCall(batch_id=_RUNNING, steps=40)))
    return shard.live.peak - start


def _send_worst(traffic, shard, call, sizes):
    """No request is larger than the cache of `sizes` admits, and each row needs one of its pages."""
    request_tokens = sizes.pages * PAGE_SIZE
    tower = shard.model.tower
    side = shard.processor.token_side

    def frames(number, rows, columns, channels=3):
        return (number, rows * side, columns * side, channels), number * rows * columns

    def admitted(shape):
        number, height, width, channels = shape
        rows = height // side
        return frames(number, rows, min(width // side, request_tokens // (number * rows)), channels)

    largest = admitted(call.largest_image_shape)
    video = admitted(call.largest_video_shape)
    filling = frames(1, 64, sizes.image_room_tokens // 64)
    block_flops = tower.flops(largest[0]) / len(tower.blocks)

    # A full batch, whose rows run through all that follows.
    rng = random.Random(0)
    rows = min(call.max_batch_rows, sizes.pages)
    if sizes.states:
        rows = min(rows, row_states(sizes.states))
    for _ in range(rows - 1):
        traffic.submit(sampling=_costly_sampling(rng), max_new_tokens=1000)
    traffic.finish_prompts(_LONG_SLICE)

    # The largest image is paused, beside one that fills the room. More come, and a long prompt that is scored.
    cancelled = traffic.submit([largest])
    traffic.slices(3, block_flops)
    for image in filling, largest, video:
        traffic.submit([image])
        traffic.slices(3, _SHORT_SLICE)
    for _ in range(3):
        traffic.submit([frames(1, 34, 60)])
    traffic.submit(text_tokens=2 * call.max_batch_prefill_tokens, prompt_logprobs=20)
    traffic.slices(3, _SHORT_SLICE)
    traffic.slices(2, 1.1 * call.max_batch_prefill_tokens * shard.model.decoder.flops_per_token)

    # One leaves while its last step is still on the device, and the next takes its place at once.
    traffic.cancel(cancelled)
    traffic.finish_prompts(_LONG_SLICE)

    # Many images in one request, and a video of many small frames.
    traffic.submit([frames(1, 4, min(36, request_tokens // 800))] * 200)
    traffic.submit([frames(min(256, request_tokens // 64), 8, 8, channels=6)])
    traffic.finish_prompts(_LONG_SLICE)


def _costly_sampling(rng):
    """Nearly every row has every setting."""
    token_ids = np.arange(2000, dtype=np.int32)
    settings = {
        "temperature": 0.7,
        "top_k": 1000,
        "top_p": 0.9,
        "min_p": 0.05,
        "typical_p": 0.9,
        "repetition_penalty": 1.05,
        "frequency_penalty": 0.1,
        "top_logprobs": 20,
        "processed_logprobs": True,
        "logit_bias": pb.LogitBias(token_ids=token_ids.tobytes(), biases=np.ones(2000, np.float32).tobytes()),
        "bans": pb.TokenBans(allowed_token_ids=token_ids.tobytes()),
    }
    return pb.Sampling(**{name: value for name, value in settings.items() if rng.random() < 0.98})
