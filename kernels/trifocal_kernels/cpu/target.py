"""The processor that the kernels are compiled for, and the register tile that suits it."""

import llvmlite.binding as llvm
from numba.core import config


def _features() -> set[str]:
    listed = llvm.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return {feature[1:] for feature in listed.split(",") if feature.startswith("+")}


FEATURES = _features()

# A tile is ROWS x VECTORS accumulators of LANES floats: as many as the registers hold beside the operands.
if "avx512f" in FEATURES:
    NAME, LANES, VECTORS, ROWS = "AVX-512", 16, 2, 8
elif "avx2" in FEATURES:
    NAME, LANES, VECTORS, ROWS = "AVX2", 8, 2, 6
else:
    NAME, LANES, VECTORS, ROWS = "128-bit vectors", 4, 4, 5

# Whether bfloat16 weights are multiplied in fixed point. Arm's integer instructions would be no faster than its floats.
FIXED_POINT = "avx2" in FEATURES

PANEL = VECTORS * LANES  # columns in a tile
