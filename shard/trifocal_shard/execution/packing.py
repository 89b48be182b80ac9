"""Lays integer arrays end to end, so that they reach the device in one copy."""

from collections.abc import Mapping

import numpy as np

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
