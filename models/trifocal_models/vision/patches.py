"""Cuts frames into patches, and lays their sequences out for attention."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.operands import AttentionMetadata
from trifocal_kernels.transfer import upload

PAGE_SIZE = 128  # of the cache that holds one block's keys and values


class Layout:
    """Patches that stand end to end, as sequences that attend within themselves."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths, self._device = np.array(lengths, np.int32), device
        pages = -(-self.lengths // PAGE_SIZE)
        first_pages = np.cumsum(pages) - pages
        self.pages = int(pages.sum())
        slots = [first * PAGE_SIZE + np.arange(length) for first, length in zip(first_pages, lengths, strict=True)]
        self.slots = upload(np.concatenate(slots).astype(np.int32), device)  # [patches], in the cache
        self._key_counts = upload(self.lengths, device)
        self._page_table = upload((first_pages[:, None] + np.arange(pages.max())).astype(np.int32), device)
        self._known: dict[tuple[int, int], AttentionMetadata] = {}

    def sequences(self, rows: slice) -> AttentionMetadata:
        """The layout in which these patches are the queries."""
        if (key := (rows.start, rows.stop)) not in self._known:
            starts = np.clip([0, *accumulate(self.lengths)], *key).astype(np.int32) - rows.start
            tables = upload(starts, self._device), self._key_counts, self._page_table
            self._known[key] = AttentionMetadata(*tables, int(np.diff(starts).max()), causal=False)
        return self._known[key]


@dataclass(frozen=True)
class PatchConfig:
    """How a family cuts a frame."""

    patch_size: int
    merge_size: int  # a token is this many patches high and wide
    depth: int = 1  # video frames in a patch. A still image fills them all.
    window_size: int = 0  # in tokens, if some blocks attend only within windows
    has_class_token: bool = False

    def patch_count(self, height: int, width: int) -> int:
        return (height // self.patch_size) * (width // self.patch_size)


@dataclass(frozen=True)
class Patches:
    """The patches of some frames, end to end: frame by frame, in it window by window, and in it token by token."""

    pixels: Tensor  # [patches, depth * patch * patch, 3], uint8
    positions: Tensor  # [3, patches]: 1 for a class token and otherwise 0; row; column
    grids: Tensor  # [2, patches]: the rows and columns of its frame
    by_token: Tensor  # [tokens, merge * merge]: each token's patches, the tokens in reading order
    frames: Layout
    windows: Layout

    @classmethod
    def of(cls, frames: list[Tensor], patch_config: PatchConfig, device: torch.device) -> "Patches":
        """frames: each [height, width, 3 or 3 * depth]. Pixels beyond the last whole patch are dropped."""
        side, per_token, extra = patch_config.patch_size, patch_config.merge_size**2, int(patch_config.has_class_token)
        pixels: list[Tensor] = []
        places, by_token, window_lengths = [], [], []
        for frame in frames:
            grid = upload(frame.numpy(), device).unfold(0, side, side).unfold(1, side, side)
            rows, columns = grid.shape[:2]
            (row, column), token_order, lengths = _walk(rows, columns, patch_config)
            place = np.stack([0 * row, row, column, np.full_like(row, rows), np.full_like(row, columns)])
            places.append(np.concatenate([np.tile([[1], [0], [0], [rows], [columns]], extra), place], axis=1))
            first = sum(map(len, pixels)) + extra
            by_token.append(first + np.argsort(token_order)[:, None] * per_token + np.arange(per_token))
            window_lengths += [lengths[0] + extra, *lengths[1:]]

            own = grid[tuple(upload(places[-1][1:3], device))]  # [patches, channels, side, side]
            pixels.append(
                own.unflatten(1, (-1, 3)).expand(-1, patch_config.depth, -1, -1, -1).movedim(2, -1).flatten(1, 3)
            )
        positions, grids = upload(np.concatenate(places, axis=1).astype(np.int32), device).split([3, 2])
        layouts = Layout(list(map(len, pixels)), device), Layout(window_lengths, device)
        return cls(torch.cat(pixels), positions, grids, upload(np.concatenate(by_token), device), *layouts)


def _walk(rows: int, columns: int, patch_config: PatchConfig) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """A frame's patches in order as [2, patches], the tokens in the order met, and the patches in each window."""
    merge, window = patch_config.merge_size, patch_config.window_size or max(rows, columns)
    tokens = np.indices((rows // merge, columns // merge)).reshape(2, -1)
    windows = tokens[0] // window * columns + tokens[1] // window
    order = np.argsort(windows, kind="stable")
    patches = tokens[:, order, None] * merge + np.indices((merge, merge)).reshape(2, 1, -1)
    return patches.reshape(2, -1), order, (np.unique_counts(windows).counts * merge**2).tolist()
