"""The part of a GPU's profile run that finds the most memory that serving can take, beside weights and caches.

At any moment the shard holds its rows' sampling state and the images that the `ImageRoom` allows, and works on one
thing: a step of the decoder, or a range of patches. Each of these parts is run and measured, and the worst is added up.
They run with an adapter if there is any. One stands for all, since a layer takes the same steps for each.
"""

import copy
import math
from collections.abc import Generator, Sequence
from dataclasses import is_dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.operands import NO_ADAPTER
from trifocal_models.layers.decoder_layer import DecoderLayer
from trifocal_models.layers.projection import Projection
from trifocal_models.model import Model
from trifocal_models.vision.budget import FlopsBudget
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_models.vision.tower import VisionTower
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.page_pool import PAGE_SIZE, pages_for
from trifocal_shard.core import EngineCore
from trifocal_shard.execution.model_runner import ModelRunner
from trifocal_shard.scheduling.encoder_planner import MAX_PAUSED_JOBS
from trifocal_shard.speculation.cost import MAX_DRAFTING_ROWS, MAX_STEP_DRAFTS
from trifocal_shard.startup.profile_run import made_up_request, prefill_call, scratch_config

Shape = tuple[int, ...]  # of pixels: frames, height, width, channels

_RUNNING_BATCH = 1
_NEW_BATCH = 2
_BIASES = 4096  # so many that the sampler keeps a request's as one vector on the device
_TOP_LOGPROBS = 20
_MOST_JOBS_BESIDE_ONE = MAX_PAUSED_JOBS + 2  # a small one may pause too, and so may a suspect's
_INDEX_BYTES = 16 << 20  # for what grows with no size that is tried here: page tables, and the indexes of ranges


class Load(NamedTuple):
    """The most that the settings let a shard be given."""

    rows: int
    prompt_tokens: int  # in one step
    media_shapes: list[Shape]  # of the largest image, and of the largest video if there can be any
    max_request_tokens: int
    image_room_tokens: int
    logits_rows: int  # that are sampled at once
    draft_tokens: int = 0  # of one row

    @property
    def samples(self) -> int:
        """The most in a step. A drafted token takes no more memory than a row, and is measured as one."""
        drafting_rows = min(self.rows, MAX_DRAFTING_ROWS)
        return max(self.rows, drafting_rows + min(drafting_rows * self.draft_tokens, MAX_STEP_DRAFTS))

    def within(self, pages: int) -> "Load":
        """Return as much of the load as a KV cache of so many pages admits. Each row needs a page of its own."""
        return self._replace(
            rows=min(self.rows, pages),
            prompt_tokens=min(self.prompt_tokens, pages * PAGE_SIZE),
            max_request_tokens=min(self.max_request_tokens, pages * PAGE_SIZE),
        )

    def pages_needed(self, tower: VisionTower) -> int:
        """Return the fewest pages that admit each part of the load."""
        media_tokens = min(self.max_request_tokens, max(map(tower.tokens, self.media_shapes)))
        return max(self.rows, pages_for(self.prompt_tokens), pages_for(media_tokens))


class _Use(NamedTuple):
    """The bytes that some work takes."""

    held: int  # at most, while other work runs
    peak: int

    @property
    def passing(self) -> int:
        return self.peak - self.held


def measure_peak(model: Model, load: Load) -> int:
    """Return the peak in bytes. This also compiles the kernels of the tower and of every kind of sampling."""
    model = _with_few_layers(model)
    load = load._replace(rows=load.samples)
    pages = load.rows + pages_for(load.prompt_tokens + 1)
    runner = ModelRunner(model.decoder, pages, load.logits_rows, states=load.rows)
    core = _scratch_core(model, runner, pages, load)
    step = _run_largest_step(core, load, model.decoder.config.vocab_size, min(model.decoder.adapters, default=None))
    images = _encode_largest_images(model, load)
    _run_usual_sampling(_scratch_core(model, runner, pages, load), load)
    return step.held + images.held + max(step.passing, images.passing) + _INDEX_BYTES


def _with_few_layers(model: Model) -> Model:
    """Return the model without the layers that only repeat others. It has the same peak, in a fraction of the time."""
    tower = copy.copy(model.tower)
    with_deepstack = [block for block in tower.blocks if block.deepstack_merger]
    of_each_kind = {(block.is_windowed, _adapted(block)): block for block in tower.blocks if not block.deepstack_merger}
    tower.blocks = [*with_deepstack, *of_each_kind.values()]
    decoder = copy.copy(model.decoder)
    first_layers = decoder.layers[: len(with_deepstack) + 2]
    other_kinds = {_kind(layer): layer for layer in decoder.layers}
    for layer in first_layers:
        other_kinds.pop(_kind(layer), None)
    decoder.layers = [*first_layers, *other_kinds.values()]
    return Model(decoder, tower)


def _kind(layer: DecoderLayer) -> tuple[object, ...]:
    return type(layer.mixer), type(layer.mlp), _adapted(layer)


def _adapted(module: object) -> tuple[bool, ...]:
    """Return, for each projection inside a layer, whether any adapter changes it."""
    if isinstance(module, Projection):
        return (module.lora is not None,)
    if is_dataclass(module):
        module = tuple(vars(module).values())
    parts = module if isinstance(module, tuple) else ()
    return tuple(is_adapted for part in parts for is_adapted in _adapted(part))


# The decoder and the sampler.


class _BlankEncoder(DataParallelEncoder):
    """Gives an image as many embeddings as it has frames, at no cost, so that a step is measured without the tower."""

    def joint_flops(self, shapes: Sequence[Sequence[int]]) -> int:
        return 0

    def encode(
        self, images: list[Tensor], budget: FlopsBudget, adapter: int = NO_ADAPTER
    ) -> Generator[None, None, list[Tensor]]:
        yield
        blank = torch.zeros(self.tower.embedding_shape, dtype=self.tower.kernels.activation_dtype, device=self.device)
        return [blank.expand(len(image), -1, -1) for image in images]


def _scratch_core(model: Model, runner: ModelRunner, pages: int, load: Load) -> EngineCore:
    config = scratch_config(max(load.prompt_tokens, load.rows))
    return EngineCore(runner, _BlankEncoder(model.tower, model.decoder.ranks), pages, config)


def _run_largest_step(core: EngineCore, load: Load, vocab_size: int, adapter: int | None) -> _Use:
    """Run a full chunk of image tokens, which are scored, beside a full batch. The rows are left running."""
    start = _start_measuring()
    samplings = [_costliest_sampling(index % load.logits_rows, vocab_size) for index in range(load.rows)]
    running = [made_up_request(index, 1, samplings[index], new_tokens=3) for index in range(load.rows - 1)]
    list(core.prefill(prefill_call(running, new_batch_id=_RUNNING_BATCH)))

    tokens = load.prompt_tokens
    prompt = made_up_request(load.rows - 1, tokens, samplings[-1], new_tokens=3, adapter=adapter)
    prompt.prompt_logprobs = _TOP_LOGPROBS
    token_indexes = np.arange(tokens, dtype=np.int32).tobytes()
    prompt.images.add(digest=b"blank", shape=[tokens, 1, 1, 1], token_indexes=token_indexes)
    call = prefill_call([prompt], new_batch_id=_NEW_BATCH, batch_id=_RUNNING_BATCH)
    call.pixels.add(digest=b"blank", data=bytes(tokens))
    list(core.prefill(call))
    return _Use(held=torch.cuda.memory_allocated() - start, peak=torch.cuda.max_memory_allocated() - start)


def _costliest_sampling(place: int, vocab_size: int) -> pb.Sampling:
    """Turn everything on, except in two of the rows that are sampled at once: to leave those out takes copies."""
    biased = np.arange(min(_BIASES, vocab_size), dtype=np.int32)
    sampling = pb.Sampling(
        repetition_penalty=1.1,
        top_logprobs=_TOP_LOGPROBS,
        logit_bias=pb.LogitBias(token_ids=biased.tobytes(), biases=np.ones(len(biased), np.float32).tobytes()),
        bans=pb.TokenBans(bad_words=[biased[:1].tobytes()]),
    )
    if place != 1:
        sampling.MergeFrom(pb.Sampling(temperature=0.5, processed_logprobs=True))
    if place not in (1, 2):
        sampling.MergeFrom(pb.Sampling(top_k=vocab_size - 1, top_p=0.5, min_p=0.01, typical_p=0.5))
    return sampling


def _run_usual_sampling(core: EngineCore, load: Load) -> None:
    """Sample with a small top-k. That takes less memory, but has kernels of its own to load."""
    sampling = pb.Sampling(temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.05)
    requests = [made_up_request(index, 1, sampling, new_tokens=2) for index in range(load.rows)]
    list(core.prefill(prefill_call(requests, new_batch_id=_RUNNING_BATCH)))
    list(core.decode(pb.DecodeCall(batch_id=_RUNNING_BATCH, steps=1)))


# The vision tower.


def _encode_largest_images(model: Model, load: Load) -> _Use:
    """Return what a full `ImageRoom` takes: the largest image or video, and others that fill its tokens."""
    tower = model.tower
    room = load.image_room_tokens
    largest = [_cut_to(load.max_request_tokens, shape, tower) for shape in load.media_shapes]
    frame = _cut_to(room, (1, *largest[0][1:]), tower)
    # Several images may share a job, which is then no larger than the room.
    jobs = [*((shape,) for shape in largest), (frame,), (frame,) * math.ceil(room / tower.tokens(frame) - 0.5)]
    adapter = min(tower.adapters, default=NO_ADAPTER)
    by_job = {job: _encode(tower, job, adapter) for job in dict.fromkeys(jobs)}
    uses = list(by_job.values())
    if model.decoder.ranks.count > 1:  # a rank may get any job's frames, and then also gathers the others'
        uses += [_encode(DataParallelEncoder(tower, model.decoder.ranks), job, adapter) for job in by_job]

    held_by_one = max(use.held for use in uses)
    # A token takes most while its frame is in the tower, but only a few jobs can be paused there.
    all_paused = room * by_job[frame,].held // tower.tokens(frame)
    embedding_bytes = room * math.prod(tower.embedding_shape) * tower.kernels.activation_dtype.itemsize
    held = held_by_one + min(all_paused, _MOST_JOBS_BESIDE_ONE * held_by_one + embedding_bytes)
    return _Use(held, peak=held + max(use.passing for use in uses))


def _encode(encoder: VisionTower | DataParallelEncoder, shapes: Sequence[Shape], adapter: int) -> _Use:
    start = _start_measuring()
    held = 0
    for _ in encoder.encode(
        [torch.zeros(shape, dtype=torch.uint8) for shape in shapes], FlopsBudget(math.inf), adapter
    ):
        held = max(held, torch.cuda.memory_allocated() - start)
    return _Use(held, peak=torch.cuda.max_memory_allocated() - start)


def _cut_to(tokens: int, shape: Shape, tower: VisionTower) -> Shape:
    """Drop frames, and then columns, as far as leaves a shape with at least so many tokens."""
    frames, height, width, channels = shape
    frame_tokens = tower.tokens((1, height, width))
    if frame_tokens <= tokens:
        return min(frames, math.ceil(tokens / frame_tokens)), height, width, channels
    side = tower.config.patch_config.patch_size * tower.config.patch_config.merge_size
    return 1, height, math.ceil(tokens / (height // side)) * side, channels


def _start_measuring() -> int:
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()
