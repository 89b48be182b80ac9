"""A decoder layer in one call. Its weights push Python's code out of the caches, so that each return to it is slow."""

import numpy as np

from trifocal_kernels.cpu.attention import attend
from trifocal_kernels.cpu.jit import kernel
from trifocal_kernels.cpu.linear import linear
from trifocal_kernels.cpu.rotary import rotate_and_cache
from trifocal_kernels.operands import Activation

_PLAIN, _GATED = int(Activation.NONE), int(Activation.GATED_SILU)


@kernel
def run_layer(
    x: np.ndarray,
    panels: tuple[np.ndarray, ...],  # these three for qkv, output, gate_up and down
    scales: tuple[np.ndarray, ...],
    biases: tuple[np.ndarray, ...],
    norms: tuple[np.ndarray, ...],  # before attention, of heads, before the MLP
    sizes: tuple[int, int, int],  # of the outputs of qkv, attention and gate_up
    epsilon: float,
    keys: np.ndarray,
    values: np.ndarray,
    cos_sin: np.ndarray,
    slots: np.ndarray,
    query_starts: np.ndarray,
    key_counts: np.ndarray,
    page_table: np.ndarray,
    threads: int,
) -> None:
    # Numba would compile a callee anew for each literal argument.
    plain, gated, yes, no = np.int64(_PLAIN), np.int64(_GATED), np.bool_(True), np.bool_(False)
    no_norm = np.empty((0, 0), np.float32)
    qkv, mixed = np.empty((len(x), sizes[0]), np.float32), np.empty((len(x), sizes[1]), np.float32)
    inner = np.empty((len(x), sizes[2]), np.float32)
    linear(qkv, x, panels[0], scales[0], biases[0], plain, no, norms[0], epsilon, threads)
    rotate_and_cache(qkv, norms[1], epsilon, cos_sin, keys, values, slots)
    attend(mixed, qkv, keys, values, query_starts, key_counts, page_table, yes, threads)
    linear(x, mixed, panels[1], scales[1], biases[1], plain, yes, no_norm, epsilon, threads)
    linear(inner, x, panels[2], scales[2], biases[2], gated, no, norms[2], epsilon, threads)
    linear(x, inner, panels[3], scales[3], biases[3], plain, yes, no_norm, epsilon, threads)
