"""Memory on huge pages. Decoding reads the weights and the KV cache at every step, and would keep missing the TLB."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_BLOCK = 256 << 20  # what is not used is never resident
_ALIGNMENT = 64


def empty_on_huge_pages(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an uninitialised tensor that starts on a cache line. NumPy asks for huge pages for a large array."""
    size = math.prod(shape) * dtype.itemsize
    memory = torch.from_numpy(np.empty(size + _ALIGNMENT, np.uint8))
    start = -memory.data_ptr() % _ALIGNMENT
    return memory[start : start + size].view(dtype).view(*shape)


class Arena:
    """Hands out consecutive parts of large blocks. A block is freed when all tensors in it are."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return an uninitialised tensor that starts on a cache line."""
        size = math.prod(shape) * dtype.itemsize
        if len(self._free) < size:
            self._free = empty_on_huge_pages([max(_BLOCK, size)], torch.uint8)
        memory = self._free[:size]
        self._free = self._free[size + -size % _ALIGNMENT :]
        return memory.view(dtype).view(*shape)
