"""Cuts frames into patches, and lays their sequences out for attention."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.patch_attention import PatchSequences
from trifocal_kernels.transfer import upload

VISION_PAGE_SIZE = 128  # of the temporary cache in which `PagedPatchAttention` holds a block's keys and values


class FrameCounts(NamedTuple):
    tokens: int
    patches: int  # with the class token
    longest_window: int  # in patches


@dataclass(frozen=True)
class PatchConfig:
    """How a family cuts a frame."""

    patch_size: int
    merge_size: int  # a token is this many patches high and wide
    temporal_patch_size: int = 1  # video frames in a patch. A still image fills them all.
    window_size: int = 0  # in tokens, if some blocks attend only within windows
    has_class_token: bool = False

    @property
    def patches_per_token(self) -> int:
        return self.merge_size**2

    def frame_counts(self, height: int, width: int) -> FrameCounts:
        """Count what `patchify` makes of one frame, without making it."""
        token_side = self.patch_size * self.merge_size
        rows = height // token_side
        columns = width // token_side
        window = self.window_size or max(rows, columns)
        window_tokens = min(rows, window) * min(columns, window)
        return FrameCounts(
            tokens=rows * columns,
            patches=rows * columns * self.patches_per_token + self.has_class_token,
            longest_window=window_tokens * self.patches_per_token + self.has_class_token,
        )


@dataclass(frozen=True)
class Patches:
    """The patches of some frames, end to end: frame by frame, in it window by window, and in it token by token."""

    positions: Tensor  # [3, patches]: 1 for a class token and otherwise 0; the row; the column
    grid_sizes: Tensor  # [2, patches]: the rows and the columns of the patch's frame
    by_token: Tensor  # [tokens, patches_per_token]: each token's patches, the tokens in reading order
    frames: PatchSequences
    windows: PatchSequences


def patchify(frames: list[Tensor], config: PatchConfig, device: torch.device) -> tuple[Tensor, Patches]:
    """Cut frames of [height, width, 3 or 3 * temporal_patch_size]. Pixels beyond the last whole patch are dropped.

    Returns the pixels, as uint8 of [patches, temporal_patch_size * patch_size * patch_size, 3], and their layout.
    """
    side = config.patch_size
    pixels = []
    coordinates = []  # of each frame, [5, patches]: its positions above its grid sizes
    by_token = []
    frame_lengths: list[int] = []
    window_lengths = []
    for frame in frames:
        grid = upload(frame.numpy(), device).unfold(0, side, side).unfold(1, side, side)
        rows, columns = grid.shape[:2]
        order = _order_patches(rows, columns, config)
        count = order.positions.shape[1]
        coordinates.append(np.concatenate([order.positions, np.tile([[rows], [columns]], count)]))
        by_token.append(sum(frame_lengths) + order.by_token)
        frame_lengths.append(count)
        window_lengths += order.window_lengths

        row, column = upload(order.positions[1:], device)
        patches = grid[row, column].unflatten(1, (-1, 3))  # [patches, 1 or temporal_patch_size, 3, side, side]
        patches = patches.expand(-1, config.temporal_patch_size, -1, -1, -1)
        pixels.append(patches.movedim(2, -1).flatten(1, 3))
    positions, grid_sizes = upload(np.concatenate(coordinates, axis=1).astype(np.int32), device).split([3, 2])
    return torch.cat(pixels), Patches(
        positions=positions,
        grid_sizes=grid_sizes,
        by_token=upload(np.concatenate(by_token), device),
        frames=PatchSequences(frame_lengths),
        windows=PatchSequences(window_lengths),
    )


class _FrameOrder(NamedTuple):
    """The order of one frame's patches. The first two fields are as in `Patches`."""

    positions: np.ndarray
    by_token: np.ndarray
    window_lengths: list[int]  # in patches


def _order_patches(rows: int, columns: int, config: PatchConfig) -> _FrameOrder:
    merge = config.merge_size
    window = config.window_size or max(rows, columns)
    tokens = np.indices((rows // merge, columns // merge)).reshape(2, -1)  # [2, tokens], in reading order
    token_rows, token_columns = tokens
    token_windows = token_rows // window * columns + token_columns // window
    token_order = np.argsort(token_windows, kind="stable")

    within_token = np.indices((merge, merge)).reshape(2, 1, -1)
    row, column = (tokens[:, token_order, None] * merge + within_token).reshape(2, -1)
    positions = np.stack([np.zeros_like(row), row, column])
    by_token = np.argsort(token_order)[:, None] * config.patches_per_token + np.arange(config.patches_per_token)
    window_lengths = (np.unique_counts(token_windows).counts * config.patches_per_token).tolist()
    if config.has_class_token:  # it comes first, and belongs to the first window
        positions = np.concatenate([[[1], [0], [0]], positions], axis=1)
        by_token += 1
        window_lengths[0] += 1
    return _FrameOrder(positions, by_token, window_lengths)
