"""The processor that the kernels are compiled for, and the register tile that suits it."""

from typing import NamedTuple

import llvmlite.binding as llvm
from numba.core import config


def _features() -> set[str]:
    listed = llvm.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return {feature[1:] for feature in listed.split(",") if feature.startswith("+")}


class Tile(NamedTuple):
    """A register tile has `rows` x `vectors` accumulators: as many as the registers hold beside the operands."""

    name: str
    lanes: int  # float32 values in a vector
    vectors: int
    rows: int


def _tile(features: set[str]) -> Tile:
    if "avx512f" in features:
        return Tile("AVX-512", lanes=16, vectors=2, rows=8)
    if "avx2" in features:
        return Tile("AVX2", lanes=8, vectors=2, rows=6)
    return Tile("128-bit vectors", lanes=4, vectors=4, rows=5)


FEATURES = _features()
NAME, LANES, VECTORS, ROWS = _tile(FEATURES)

# Whether bfloat16 weights are multiplied in fixed point. Arm's integer instructions would be no faster than its floats.
FIXED_POINT = "avx2" in FEATURES

IS_AMD = "sse4a" in FEATURES  # which no other maker has

PANEL = VECTORS * LANES  # columns in a tile
