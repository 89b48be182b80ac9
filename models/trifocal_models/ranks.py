"""The group of tensor parallel ranks, and its collectives. `layers/tensor_parallel.py` has the split layers."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that split one model. All must call the same collectives in the same order.

    With one rank, a collective does nothing.
    """

    index: int = 0
    count: int = 1

    def share(self, total: int, unit: int = 1) -> slice:
        """Return this rank's part of `total` units. All parts are as long, so the last may run past the end."""
        size = -(-total // self.count) * unit
        return slice(self.index * size, (self.index + 1) * size)

    def gather(self, x: Tensor) -> Tensor:
        """Return every rank's `x` on every rank: [ranks, *x.shape]."""
        if self.count == 1:
            return x[None]
        gathered = x.new_empty(self.count, *x.shape)
        distributed.all_gather(list(gathered), x)
        return gathered

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum of every rank's `x`, which may be overwritten."""
        if self.count == 1:
            return x
        if x.device.type != "cpu":
            distributed.all_reduce(x)
            return x
        # In rank order. The order of an all-reduce depends on the tensor's size, and so on the batch.
        total, *others = self.gather(x)
        for other in others:
            total += other
        return total

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrite `x` with the first rank's, and return it."""
        if self.count > 1:
            distributed.broadcast(x, 0)
        return x

    def all_reduce_min(self, value: int, device: torch.device) -> int:
        if self.count == 1:
            return int(value)
        return int(self.gather(torch.tensor([value], device=device)).min())


ONE_RANK = Ranks()
