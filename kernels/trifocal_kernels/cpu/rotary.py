"""Rotary position embeddings (M-RoPE), and the write of keys and values into the panels that attention reads."""

import numpy as np
from numba import prange

from trifocal_kernels.cpu.arrays import CacheArrays, NormArrays
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.norm import normalize_row
from trifocal_kernels.cpu.panel import stored_column
from trifocal_kernels.cpu.simd import BFLOAT16, Pointer, at, has_dtype, load_until, store_scalar, store_until
from trifocal_kernels.cpu.target import LANES, PANEL
from trifocal_kernels.cpu.team import Team, end_phase, new_counters, next_task

PHASES = 1


@routine
def _rotate(head: Pointer, cos_sin: Pointer, half: int) -> None:
    upper_half = at(head, half)
    sines = at(cos_sin, half)
    for i in range(0, half, LANES):
        cos = load_until(cos_sin, i, half, 0.0)
        sin = load_until(sines, i, half, 0.0)
        low = load_until(head, i, half, 0.0)
        high = load_until(upper_half, i, half, 0.0)
        store_until(head, i, half, low * cos - high * sin)
        store_until(upper_half, i, half, high * cos + low * sin)


@kernel
def rotate(qkv: np.ndarray, cos_sin: np.ndarray, heads: int, head_dim: int) -> None:
    """Rotate the first `heads` heads of each token in place."""
    pairs = cos_sin.shape[2]
    for token in prange(len(qkv)):
        for head in range(heads):
            _rotate(at(qkv, token * qkv.shape[1] + head * head_dim), at(cos_sin, token * 2 * pairs), pairs)


@routine
def _write_token(cache: CacheArrays, slot: int, new_keys: Pointer, new_values: Pointer) -> None:
    """Store one token's keys and values, each [kv_heads, head_dim], in its slot."""
    keys, values = cache
    _, kv_heads, value_panels, page_size, _ = values.shape
    head_dim = keys.shape[3]
    page, offset = divmod(slot, page_size)
    is_bfloat16 = has_dtype(keys, BFLOAT16)
    for head in range(kv_heads):
        block = page * kv_heads + head
        key = at(new_keys, head * head_dim)
        key_panel = at(keys, (block * page_size + offset // PANEL * PANEL) * head_dim)
        column = at(key_panel, stored_column(offset % PANEL, is_bfloat16))
        for i in range(head_dim):
            store_scalar(column, i * PANEL, key[i])

        value = at(new_values, head * head_dim)
        for panel in range(value_panels):
            row = at(values, ((block * value_panels + panel) * page_size + offset) * PANEL)
            for i in range(PANEL):
                dimension = panel * PANEL + i
                store_scalar(row, stored_column(i, is_bfloat16), value[dimension] if dimension < head_dim else 0.0)


@routine
def team_rotate_and_cache(
    team: Team, qkv: np.ndarray, norm: NormArrays, cos_sin: np.ndarray, cache: CacheArrays, slot_mapping: np.ndarray
) -> Team:
    """Compute `Kernels.rotate_and_cache`. A task is a token.

    cos_sin: [tokens, 2, pairs], or empty for no rotation.
    """
    tokens, width = qkv.shape
    _, kv_heads, _, head_dim, _ = cache.keys.shape
    heads = width // head_dim - 2 * kv_heads
    pairs = cos_sin.shape[2]
    done = 0
    while True:
        token = next_task(team, tokens)
        if token < 0:
            break
        row = at(qkv, token * width)
        for head in range(heads + kv_heads):
            vector = at(row, head * head_dim)
            if len(norm.vectors):
                weight = at(norm.vectors, 0 if head < heads else head_dim)
                normalize_row(vector, vector, head_dim, weight, False, norm.epsilon)
            if len(cos_sin):
                _rotate(vector, at(cos_sin, token * 2 * pairs), pairs)
        _write_token(cache, slot_mapping[token], at(row, heads * head_dim), at(row, (heads + kv_heads) * head_dim))
        done += 1
    return end_phase(team, done, tokens)


@kernel
def rotate_and_cache(
    qkv: np.ndarray, norm: NormArrays, cos_sin: np.ndarray, cache: CacheArrays, slot_mapping: np.ndarray, threads: int
) -> None:
    counters = new_counters(PHASES, threads)
    for thread in prange(threads):
        team = Team(at(counters, 0), np.int64(thread), threads)
        team_rotate_and_cache(team, qkv, norm, cos_sin, cache, slot_mapping)
