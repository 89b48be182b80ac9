"""A vision tower's attention, in two halves between which it can pause: the interface, and its form over pages."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.operands import AttentionMetadata, Rotation
from trifocal_kernels.transfer import upload

if TYPE_CHECKING:
    from trifocal_kernels.reference import Kernels


class PatchSequences:
    """Divides patches that stand end to end into sequences, such as frames or windows. Each attends within itself."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = np.array(lengths, np.int32)
        self.starts = np.cumsum([0, *lengths], dtype=np.int32)  # [sequences + 1]

    def query_starts(self, rows: slice) -> np.ndarray:  # [sequences + 1]
        """Return where each sequence starts among the patches in `rows`. One that is outside them is empty."""
        return (np.clip(self.starts, rows.start, rows.stop) - rows.start).astype(np.int32)


class PatchAttention(Protocol):
    """Serves the blocks of one encoding, one after another. A block stores all its patches before any attends.

    `rows` is any range of the patches, and need not begin or end with a sequence.
    """

    def store(self, qkv: Tensor, rotation: Rotation | None, sequences: PatchSequences, rows: slice) -> None:
        """Rotate the patches in `rows`, and make their keys ready. qkv: [rows, 3 * width], which is changed."""

    def attend(self, qkv: Tensor, sequences: PatchSequences, rows: slice) -> Tensor:
        """Return [rows, width]. qkv: [patches, 3 * width], all that `store` was given, as it left them."""


class PagedPatchAttention:
    """Copies keys and values into a temporary paged cache, and uses the backend's paged attention."""

    def __init__(
        self, kernels: "Kernels", divisions: Sequence[PatchSequences], heads: int, head_dim: int, page_size: int
    ) -> None:
        self._kernels = kernels
        self._pages = {sequences: _Pages(sequences, page_size, kernels.device) for sequences in divisions}
        page_count = max(pages.count for pages in self._pages.values())
        self._cache = kernels.new_cache(page_count, page_size, heads, head_dim, kernels.activation_dtype)

    def store(self, qkv: Tensor, rotation: Rotation | None, sequences: PatchSequences, rows: slice) -> None:
        self._kernels.rotate_and_cache(qkv, rotation, self._cache, self._pages[sequences].slot_mapping[rows])

    def attend(self, qkv: Tensor, sequences: PatchSequences, rows: slice) -> Tensor:
        return self._kernels.attend(qkv[rows], self._cache, self._pages[sequences].metadata(rows))


class _Pages:
    """Gives each sequence a run of pages of its own."""

    def __init__(self, sequences: PatchSequences, page_size: int, device: torch.device) -> None:
        page_counts = -(-sequences.lengths // page_size)
        first_pages = np.cumsum(page_counts) - page_counts
        page_table = first_pages[:, None] + np.arange(page_counts.max())
        shifts = first_pages * page_size - sequences.starts[:-1]  # from a patch's index to its slot
        slots = np.arange(sequences.starts[-1]) + shifts.repeat(sequences.lengths)

        self.count = int(page_counts.sum())
        self.slot_mapping = upload(slots.astype(np.int32), device)  # [patches]
        self._sequences = sequences
        self._device = device
        self._key_counts = upload(sequences.lengths, device)
        self._page_table = upload(page_table.astype(np.int32), device)
        self._metadata: dict[range, AttentionMetadata] = {}  # later blocks mostly ask for the same rows again

    def metadata(self, rows: slice) -> AttentionMetadata:
        """Return the metadata in which the patches in `rows` are the queries."""
        key = range(rows.start, rows.stop)
        if key not in self._metadata:
            query_starts = self._sequences.query_starts(rows)
            self._metadata[key] = AttentionMetadata(
                query_starts=upload(query_starts, self._device),
                key_counts=self._key_counts,
                page_table=self._page_table,
                max_queries=int(np.diff(query_starts).max()),
                causal=False,
            )
        return self._metadata[key]
