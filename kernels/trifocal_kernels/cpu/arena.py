"""Memory for weights, on huge pages: decoding reads them all at every step, and would keep missing the TLB."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_BLOCK = 256 << 20  # NumPy asks the system for huge pages for large arrays. What is not used is never resident.
_ALIGNMENT = 64


class Arena:
    """Hands out consecutive parts of large blocks. A block is freed when all tensors in it are."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return an uninitialised tensor that starts on a cache line."""
        size = math.prod(shape) * dtype.itemsize
        if len(self._free) < size + _ALIGNMENT:
            self._free = torch.from_numpy(np.empty(max(_BLOCK, size + _ALIGNMENT), np.uint8))
        start = -self._free.data_ptr() % _ALIGNMENT
        stop = start + size
        memory = self._free[start:stop]
        self._free = self._free[stop:]
        return memory.view(dtype).view(*shape)
