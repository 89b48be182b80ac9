"""The data-parallel encoder, which shares frames out over ranks. Each has the whole tower, whatever its head count."""

import math
from collections.abc import Generator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trifocal_kernels.operands import NO_ADAPTER
from trifocal_models.ranks import Ranks
from trifocal_models.vision.budget import FlopsBudget
from trifocal_models.vision.tower import VisionTower


class _Assignment(NamedTuple):
    own_frames: list[int]  # the indexes of those that this rank encodes
    busiest_flops: int  # the work of the rank that has most


class DataParallelEncoder:
    """Encodes images with all ranks, each of which ends up with all the embeddings.

    Every rank is charged for the busiest rank's work, so that all pause and finish in the same steps.
    """

    def __init__(self, tower: VisionTower, ranks: Ranks) -> None:
        self.tower = tower
        self.ranks = ranks
        self.device = tower.kernels.device

    def joint_flops(self, shapes: Sequence[Sequence[int]]) -> int:
        """Return exactly what `encode` charges for images with pixels of these shapes: the busiest rank's work."""
        if self.ranks.count == 1:
            return self.tower.joint_flops(shapes)
        return self._assign(shapes).busiest_flops

    def encode(
        self, images: list[Tensor], budget: FlopsBudget, adapter: int = NO_ADAPTER
    ) -> Generator[None, None, list[Tensor]]:
        """Do what `VisionTower.encode` does. Every rank must call it with the same images and the same budget."""
        if self.ranks.count == 1:
            return (yield from self.tower.encode(images, budget, adapter))
        frames = [frame for image in images for frame in image.split(1)]
        assignment = self._assign([image.shape for image in images])
        own_frames = [frames[index] for index in assignment.own_frames]
        own_embeddings = yield from self._encode_in_lockstep(own_frames, assignment.busiest_flops, budget, adapter)

        # Each rank fills in its own frames and leaves zeros for the others, so the sum has them all.
        counts = [self.tower.tokens(frame.shape) for frame in frames]
        dtype = self.tower.kernels.activation_dtype
        embeddings = torch.zeros(sum(counts), *self.tower.embedding_shape, dtype=dtype, device=self.device)
        by_frame = embeddings.split(counts)
        for index in reversed(assignment.own_frames):
            by_frame[index].copy_(own_embeddings.pop())
        embeddings = self.ranks.all_reduce(embeddings)
        if len(images) == 1:
            return [embeddings]
        by_image = embeddings.split([self.tower.tokens(image.shape) for image in images])
        return [part.clone() for part in by_image]  # each is cached and freed on its own

    def _assign(self, shapes: Sequence[Sequence[int]]) -> _Assignment:
        """Give each frame of these images, the largest first, to the rank with the least work so far."""
        frame_flops = []
        for frame_count, *frame_shape in shapes:
            frame_flops += [self.tower.flops([1, *frame_shape])] * frame_count
        loads = [0] * self.ranks.count
        own_frames = []
        for index in sorted(range(len(frame_flops)), key=lambda index: -frame_flops[index]):
            idlest = loads.index(min(loads))
            loads[idlest] += frame_flops[index]
            if idlest == self.ranks.index:
                own_frames.append(index)
        return _Assignment(own_frames, max(loads))

    def _encode_in_lockstep(
        self, frames: list[Tensor], flops: float, budget: FlopsBudget, adapter: int
    ) -> Generator[None, None, list[Tensor]]:
        """Encode this rank's frames, but charge the budget and pause as if the work were `flops`."""
        own_budget = FlopsBudget()
        progress = self.tower.encode(frames, own_budget, adapter)
        embeddings: list[Tensor] | None = None if frames else []
        while flops > 0:
            granted = min(budget.left, flops)
            budget.left -= granted
            flops -= granted
            own_budget.left += granted if flops > 0 else math.inf  # the last step finishes whatever is left
            while embeddings is None and own_budget.left > 0:
                try:
                    next(progress)
                except StopIteration as finished:
                    embeddings = finished.value
            yield
        assert embeddings is not None
        return embeddings
