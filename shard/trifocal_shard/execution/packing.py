"""Lays integer arrays end to end, so that they reach the device in one copy."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.transfer import upload

_ALIGNMENT = 4  # integers. Triton compiles anew for a pointer that is not on 16 bytes.


def layout_of(arrays: Mapping[str, np.ndarray]) -> dict[str, slice]:
    """Return where each array stands in what `pack` returns."""
    layout = {}
    start = 0
    for name, array in arrays.items():
        layout[name] = slice(start, start + array.size)
        start += array.size + -array.size % _ALIGNMENT
    return layout


def pack(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    places = list(layout_of(arrays).values())
    flat = np.empty(places[-1].stop, np.int32)
    for array, place in zip(arrays.values(), places, strict=True):
        flat[place] = array.ravel()
    return flat


def unpack(buffer: Tensor, arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    """Return a view for each array into a device buffer that holds, or will hold, `pack(arrays)`."""
    views = {}
    for name, place in layout_of(arrays).items():
        shape = arrays[name].shape
        views[name] = buffer[place] if len(shape) == 1 else buffer[place].view(shape)
    return views


def upload_all(arrays: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    """Return the arrays as int32 tensors on a device. A CPU reads them where they are."""
    if device.type == "cpu":
        return {name: torch.from_numpy(np.ascontiguousarray(array, np.int32)) for name, array in arrays.items()}
    return unpack(upload(pack(arrays), device), arrays)
