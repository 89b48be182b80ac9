"""Cuts frames into patches, and lays their sequences out for attention."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.operands import Sequences
from trifocal_kernels.transfer import upload

PAGE_SIZE = 128  # of the cache that holds one block's keys and values


def _merge_order(grid: Tensor, merge: int) -> Tensor:
    """[rows, columns, ...] to [rows * columns, ...], the patches that merge into one token standing together."""
    return grid.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2).flatten(0, 3)


@dataclass(frozen=True)
class Patches:
    """The patches of some frames, end to end. Each frame is a sequence of its own."""

    pixels: Tensor  # [patches, patch * patch, 3], uint8
    positions: Tensor  # [3, patches]: zero, row, column
    slots: Tensor  # [patches], in the cache
    lengths: np.ndarray  # [frames]
    page_table: np.ndarray  # [frames, pages]

    @classmethod
    def cut(cls, frames: list[Tensor], patch: int, merge: int, device: torch.device) -> "Patches":
        """frames: each [height, width, 3]. Pixels beyond the last whole patch are dropped."""
        pixels, positions = [], []
        for frame in frames:
            grid = upload(frame.numpy(), device).unfold(0, patch, patch).unfold(1, patch, patch)  # [rows, columns, ...]
            pixels.append(_merge_order(grid.permute(0, 1, 3, 4, 2), merge).flatten(1, 2))
            coordinates = np.indices((1, *grid.shape[:2]), np.int32)[:, 0].transpose(1, 2, 0)
            positions.append(_merge_order(torch.from_numpy(coordinates), merge).T)
        lengths = np.array([len(part) for part in pixels], np.int32)
        pages = -(-lengths // PAGE_SIZE)
        first_pages = np.cumsum(pages) - pages
        slots = np.concatenate(
            [first * PAGE_SIZE + np.arange(n) for first, n in zip(first_pages, lengths, strict=True)]
        )
        page_table = (first_pages[:, None] + np.arange(pages.max())).astype(np.int32)
        joined = upload(torch.cat(positions, dim=1).contiguous().numpy(), device)
        return cls(torch.cat(pixels), joined, upload(slots.astype(np.int32), device), lengths, page_table)

    @property
    def pages(self) -> int:
        return int((-(-self.lengths // PAGE_SIZE)).sum())

    def sequences(self, start: int, stop: int) -> Sequences:
        """The layout in which patches `start` to `stop` are the queries."""
        starts = np.clip([0, *accumulate(self.lengths)], start, stop).astype(np.int32) - start
        query_starts, key_counts, page_table = (
            upload(array, self.slots.device) for array in (starts, self.lengths, self.page_table)
        )
        return Sequences(query_starts, key_counts, page_table, int(np.diff(starts).max()), causal=False)
