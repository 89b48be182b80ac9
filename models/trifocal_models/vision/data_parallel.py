"""Shares the vision tower's work out by frame. Each rank has the whole tower, so its head count never matters."""

from collections.abc import Generator, Sequence

import torch
from torch import Tensor

from trifocal_models.ranks import Ranks
from trifocal_models.vision.budget import Budget
from trifocal_models.vision.tower import VisionTower


class DataParallelEncoder:
    """Every rank is charged for the busiest rank's work, so that all pause and finish in the same slices."""

    def __init__(self, tower: VisionTower, ranks: Ranks) -> None:
        self.tower, self.ranks, self.device = tower, ranks, tower.kernels.device

    def flops(self, shape: Sequence[int]) -> int:
        frames, *rest = shape
        return self.tower.flops([-(-frames // self.ranks.count), *rest])

    def encode(self, images: list[Tensor], budget: Budget) -> Generator[None, None, list[Tensor]]:
        """As `VisionTower.encode`."""
        if self.ranks.count == 1:
            return (yield from self.tower.encode(images, budget))
        frames = [frame for image in images for frame in image.split(1)]
        loads, own = [0] * self.ranks.count, []
        for number in sorted(range(len(frames)), key=lambda number: -frames[number].numel()):
            idlest = loads.index(min(loads))
            loads[idlest] += self.tower.flops(frames[number].shape)
            if idlest == self.ranks.index:
                own.append(number)
        results = yield from self._in_step([frames[number] for number in own], max(loads), budget)

        kernels, counts = self.tower.kernels, [self.tower.tokens(frame.shape) for frame in frames]
        joined = torch.zeros(
            sum(counts), *self.tower.embedding_shape, dtype=kernels.activation_dtype, device=kernels.device
        )
        places = joined.split(counts)
        for number, result in zip(own, results, strict=True):
            places[number].copy_(result)
        parts = self.ranks.all_reduce(joined).split([self.tower.tokens(image.shape) for image in images])
        return [part.clone() for part in parts]

    def _in_step(self, frames: list[Tensor], flops: float, budget: Budget) -> Generator[None, None, list[Tensor]]:
        own_budget = Budget()
        progress = self.tower.encode(frames, own_budget)
        results: list[Tensor] | None = None if frames else []
        while flops > 0:
            granted = min(budget.left, flops)
            budget.left, flops = budget.left - granted, flops - granted
            own_budget.left += granted if flops > 0 else float("inf")
            while results is None and own_budget.left > 0:
                try:
                    next(progress)
                except StopIteration as finished:
                    results = finished.value
            yield
        assert results is not None
        return results
