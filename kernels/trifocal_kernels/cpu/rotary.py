"""Rotary positions, and the write of keys and values into the panels that attention reads."""

import numpy as np
from numba import prange

from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.norm import normalize_row
from trifocal_kernels.cpu.panel import stored_column
from trifocal_kernels.cpu.simd import BFLOAT16, Pointer, at, holds, load_until, put, store_until
from trifocal_kernels.cpu.target import LANES, PANEL
from trifocal_kernels.cpu.team import Team, end_phase, new_counters, next_task

PHASES = 1


@routine
def _rotate(head: Pointer, cos_sin: Pointer, half: int) -> None:
    upper, sines = at(head, half), at(cos_sin, half)
    for i in range(0, half, LANES):
        cos, sin = load_until(cos_sin, i, half, 0.0), load_until(sines, i, half, 0.0)
        low, high = load_until(head, i, half, 0.0), load_until(upper, i, half, 0.0)
        store_until(head, i, half, low * cos - high * sin)
        store_until(upper, i, half, high * cos + low * sin)


@routine
def _write_token(
    token: int,
    qkv: np.ndarray,
    norms: np.ndarray,
    epsilon: float,
    cos_sin: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    slot: int,
) -> None:
    _, kv_heads, value_panels, page_size, _ = values.shape
    head_dim = keys.shape[3]
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    row = at(qkv, token * qkv.shape[1])
    if len(norms):
        for head in range(heads + kv_heads):
            own = at(row, head * head_dim)
            normalize_row(own, own, head_dim, at(norms, head_dim * (head >= heads)), False, epsilon)
    if len(cos_sin):
        for head in range(heads + kv_heads):
            _rotate(at(row, head * head_dim), at(cos_sin, token * head_dim), head_dim // 2)
    page, offset = divmod(slot, page_size)
    paired = holds(keys, BFLOAT16)
    for head in range(kv_heads):
        key, value = at(row, (heads + head) * head_dim), at(row, (heads + kv_heads + head) * head_dim)
        block = page * kv_heads + head
        column = at(
            keys, (block * page_size + offset // PANEL * PANEL) * head_dim + stored_column(offset % PANEL, paired)
        )
        for i in range(head_dim):
            put(column, i * PANEL, key[i])
        for panel in range(value_panels):
            line = at(values, ((block * value_panels + panel) * page_size + offset) * PANEL)
            for i in range(PANEL):
                dimension = panel * PANEL + i
                put(line, stored_column(i, paired), value[dimension] if dimension < head_dim else 0.0)


@routine
def share_rotation(
    team: Team,
    qkv: np.ndarray,
    norms: np.ndarray,
    epsilon: float,
    cos_sin: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
) -> Team:
    done = 0
    while True:
        token = next_task(team, len(qkv))
        if token < 0:
            break
        _write_token(token, qkv, norms, epsilon, cos_sin, keys, values, slots[token])
        done += 1
    return end_phase(team, done, len(qkv))


@kernel
def rotate_and_cache(
    qkv: np.ndarray,
    norms: np.ndarray,
    epsilon: float,
    cos_sin: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
    threads: int,
) -> None:
    """norms: [2, head_dim]. cos_sin: [tokens, 2, head_dim / 2]. Either may be empty, for none."""
    counters = new_counters(PHASES, threads)
    for thread in prange(threads):
        share_rotation((at(counters, 0), np.int64(thread), threads), qkv, norms, epsilon, cos_sin, keys, values, slots)
