"""Paged attention, for decoding, prefill and vision towers alike.

Both products use the panel loop, so the cache holds panels:
    keys:   [pages, kv_heads, page_size / PANEL, head_dim, PANEL], a token being a column
    values: [pages, kv_heads, head_dim / PANEL (rounded up), page_size, PANEL], a token being a row

A query's scores are kept whole and not rescaled block by block. Each of its sums then runs over the
keys in their order, and comes out the same however the queries are grouped.
"""

import numpy as np
from numba import prange

from trifocal_kernels.cpu.functions import LOG2_E, exp2
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.panel import multiply
from trifocal_kernels.cpu.simd import Pointer, at, keep, lane_max, lane_sum, load, maximum, splat, store
from trifocal_kernels.cpu.target import LANES, PANEL, ROWS
from trifocal_kernels.cpu.team import Team, ceil_div, end_phase, new_counters, next_task

PHASES = 1
_BLOCK = 8 * ROWS  # queries in a task. The heads that share a key head count as so many queries.


@routine
def _softmax(scores: Pointer, visible: int, length: int) -> float:
    """Replace base-2 scores by weights, zero from `visible` to `length`, and return their sum."""
    end = ceil_div(length, 2 * LANES) * 2 * LANES
    for i in range(visible, end):
        scores[i] = -np.inf
    even, odd = splat(-np.inf), splat(-np.inf)
    for i in range(0, end, 2 * LANES):
        even, odd = maximum(even, load(scores, i)), maximum(odd, load(scores, i + LANES))
    highest = splat(lane_max(maximum(even, odd)))
    total = splat(0.0)
    for i in range(0, end, LANES):
        weights = exp2(load(scores, i) - highest)
        store(scores, i, weights)
        total = total + weights
    return lane_sum(total)


@routine
def _score(
    scores: Pointer, stride: int, queries: Pointer, rows: int, keys: np.ndarray, head: int, pages: Pointer, length: int
) -> None:
    _, kv_heads, panels, head_dim, _ = keys.shape
    size = head_dim * PANEL
    last = (length - 1) // (panels * PANEL)
    for page in range(last + 1):
        here = at(keys, (pages[page] * kv_heads + head) * panels * size)
        following = at(keys, (pages[min(page + 1, last)] * kv_heads + head) * panels * size)
        for panel in range(min(panels, ceil_div(length, PANEL) - page * panels)):
            out, ahead = at(scores, (page * panels + panel) * PANEL), at(following, panel * size)
            multiply(rows, out, stride, queries, head_dim, at(here, panel * size), head_dim, False, ahead)


@routine
def _mix(
    sums: Pointer, weights: Pointer, stride: int, rows: int, values: np.ndarray, head: int, pages: Pointer, length: int
) -> None:
    _, kv_heads, panels, page_size, _ = values.shape
    size = page_size * PANEL
    last = (length - 1) // page_size
    for page in range(last + 1):
        here = at(values, (pages[page] * kv_heads + head) * panels * size)
        following = at(values, (pages[min(page + 1, last)] * kv_heads + head) * panels * size)
        source, depth = at(weights, page * page_size), min(page_size, length - page * page_size)
        for panel in range(panels):
            out, ahead = at(sums, panel * PANEL), at(following, panel * size)
            multiply(rows, out, panels * PANEL, source, stride, at(here, panel * size), depth, page > 0, ahead)


@routine
def share_attention(
    team: Team,
    out: np.ndarray,
    qkv: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    query_starts: np.ndarray,
    key_counts: np.ndarray,
    page_table: np.ndarray,
    causal: bool,
) -> Team:
    kv_heads, head_dim, padded_dim = keys.shape[1], keys.shape[3], values.shape[2] * PANEL
    group = out.shape[1] // (kv_heads * head_dim)
    scale = np.float32(LOG2_E / np.sqrt(head_dim))
    task_starts = np.zeros(len(query_starts), np.int64)
    longest = 0
    for sequence in range(len(key_counts)):
        blocks = ceil_div((query_starts[sequence + 1] - query_starts[sequence]) * group, _BLOCK)
        task_starts[sequence + 1] = task_starts[sequence] + kv_heads * blocks
        longest = max(longest, key_counts[sequence])
    stride = ceil_div(longest, 64) * 64 + 16  # rows a power of two apart would evict each other
    scratch = np.empty(_BLOCK * (stride + padded_dim + head_dim + 1), np.float32)
    scores = at(scratch, 0)
    sums = at(scores, _BLOCK * stride)
    queries = at(sums, _BLOCK * padded_dim)
    totals = at(queries, _BLOCK * head_dim)

    done = 0
    while True:
        task = next_task(team, task_starts[-1])
        if task < 0:
            break
        sequence = 0
        while task >= task_starts[sequence + 1]:
            sequence += 1
        start, tokens = query_starts[sequence], query_starts[sequence + 1] - query_starts[sequence]
        head, block = divmod(task - task_starts[sequence], ceil_div(tokens * group, _BLOCK))
        first = block * _BLOCK
        rows = min(_BLOCK, tokens * group - first)
        earlier = key_counts[sequence] - tokens
        length = earlier + ((first + rows - 1) // group + 1 if causal else tokens)
        pages = at(page_table, sequence * page_table.shape[1])

        for row in range(rows):
            token, member = divmod(first + row, group)
            query = at(qkv, (start + token) * qkv.shape[1] + (head * group + member) * head_dim)
            for i in range(head_dim):
                queries[row * head_dim + i] = query[i] * scale
        _score(scores, stride, queries, rows, keys, head, pages, length)
        for row in range(rows):
            visible = earlier + (first + row) // group + 1 if causal else length
            totals[row] = _softmax(at(scores, row * stride), visible, length)
        _mix(sums, scores, stride, rows, values, head, pages, length)
        for row in range(rows):
            token, member = divmod(first + row, group)
            result = at(out, (start + token) * out.shape[1] + (head * group + member) * head_dim)
            total = totals[row]
            for i in range(head_dim):
                result[i] = sums[row * padded_dim + i] / total
        done += 1
    keep(scratch)
    return end_phase(team, done, task_starts[-1])


@kernel
def attend(
    out: np.ndarray,
    qkv: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    query_starts: np.ndarray,
    key_counts: np.ndarray,
    page_table: np.ndarray,
    causal: bool,
    threads: int,
) -> None:
    counters = new_counters(PHASES, threads)
    for thread in prange(threads):
        team = at(counters, 0), np.int64(thread), threads
        share_attention(team, out, qkv, keys, values, query_starts, key_counts, page_table, causal)
