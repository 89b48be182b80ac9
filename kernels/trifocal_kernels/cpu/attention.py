"""Paged attention, for decoding, prefill and a tower of floats alike. `CacheArrays` gives the layout of a page.

A query's scores are kept whole and not rescaled block by block. Each of its sums then runs over the
keys in their order, and comes out the same however the queries are grouped.
"""

import numpy as np
from numba import prange

from trifocal_kernels.cpu.arrays import CacheArrays, MetadataArrays
from trifocal_kernels.cpu.functions import LOG2_E, exp2
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.panel import multiply
from trifocal_kernels.cpu.simd import Pointer, at, keep_alive, lane_max, lane_sum, load, maximum, splat, store
from trifocal_kernels.cpu.target import LANES, PANEL, ROWS
from trifocal_kernels.cpu.team import TASKS_PER_THREAD, Team, ceil_div, end_phase, new_counters, next_task, sequence_of

PHASES = 1
_BLOCK = 8 * ROWS  # queries in a task. The heads that share a key head count as so many queries.
_READING_COST = 3  # a task takes as long to read the keys and values as to multiply them by so many queries


@routine
def _softmax(scores: Pointer, visible: int, length: int) -> float:
    """Replace base-2 scores by weights, zero from `visible` to `length`, and return their sum."""
    end = ceil_div(length, 2 * LANES) * 2 * LANES
    for i in range(visible, end):
        scores[i] = -np.inf
    even = splat(-np.inf)
    odd = splat(-np.inf)
    for i in range(0, end, 2 * LANES):
        even = maximum(even, load(scores, i))
        odd = maximum(odd, load(scores, i + LANES))
    highest = splat(lane_max(maximum(even, odd)))
    total = splat(0.0)
    for i in range(0, end, LANES):
        weights = exp2(load(scores, i) - highest)
        store(scores, i, weights)
        total = total + weights
    return lane_sum(total)


@routine
def _in_page(array: np.ndarray, page: int, head: int) -> Pointer:
    """Return one head's keys or values in a page."""
    _, kv_heads, panels, depth, _ = array.shape
    return at(array, (page * kv_heads + head) * panels * depth * PANEL)


@routine
def _multiply_keys(
    scores: Pointer,
    stride: int,
    queries: Pointer,
    rows: int,
    cache: CacheArrays,
    head: int,
    pages: Pointer,
    length: int,
) -> None:
    """Set `scores[:rows, :length]` to the queries times the first `length` keys. Prefetches the first values too."""
    keys, values = cache
    _, _, panels, head_dim, _ = keys.shape
    panel_size = head_dim * PANEL
    count = ceil_div(length, panels * PANEL)
    for page in range(count):
        this_page = _in_page(keys, pages[page], head)
        ahead = _in_page(keys, pages[page + 1], head) if page + 1 < count else _in_page(values, pages[0], head)
        for panel in range(min(panels, ceil_div(length, PANEL) - page * panels)):
            out = at(scores, (page * panels + panel) * PANEL)
            offset = panel * panel_size
            multiply(rows, out, stride, queries, head_dim, at(this_page, offset), head_dim, False, at(ahead, offset))


@routine
def _multiply_values(
    sums: Pointer, weights: Pointer, stride: int, rows: int, cache: CacheArrays, head: int, pages: Pointer, length: int
) -> None:
    """Set `sums[:rows]` to the weights times the first `length` values. Prefetches the next head's first keys too."""
    keys, values = cache
    _, _, panels, page_size, _ = values.shape
    panel_size = page_size * PANEL
    count = ceil_div(length, page_size)
    for page in range(count):
        this_page = _in_page(values, pages[page], head)
        ahead = _in_page(values, pages[page + 1], head) if page + 1 < count else _in_page(keys, pages[0], head + 1)
        source = at(weights, page * page_size)
        depth = min(page_size, length - page * page_size)
        for panel in range(panels):
            out = at(sums, panel * PANEL)
            offset = panel * panel_size
            multiply(
                rows, out, panels * PANEL, source, stride, at(this_page, offset), depth, page > 0, at(ahead, offset)
            )


@routine
def queries_in_task(query_starts: np.ndarray, group: int, kv_heads: int, threads: int) -> int:
    """Return the most queries in a task. Few queries are cut finer, if the threads then finish sooner."""
    size = 1
    for sequence in range(len(query_starts) - 1):
        size = max(size, min(_BLOCK, (query_starts[sequence + 1] - query_starts[sequence]) * group))
    best_size = size
    best_time = np.inf
    while True:
        tasks = 0
        for sequence in range(len(query_starts) - 1):
            tasks += kv_heads * ceil_div((query_starts[sequence + 1] - query_starts[sequence]) * group, size)
        time = ceil_div(tasks, threads) * (size + _READING_COST)
        if time < best_time:
            best_size = size
            best_time = time
        if size == 1 or tasks >= TASKS_PER_THREAD * threads:
            return best_size
        size = ceil_div(size, 2)


@routine
def team_attend(team: Team, out: np.ndarray, qkv: np.ndarray, cache: CacheArrays, metadata: MetadataArrays) -> Team:
    """Compute `Kernels.attend` into `out`. A task is one block of one sequence's queries, for one key head."""
    keys, values = cache
    query_starts, key_counts, page_table, causal = metadata
    _, kv_heads, _, head_dim, _ = keys.shape
    padded_dim = values.shape[2] * PANEL
    group = out.shape[1] // (kv_heads * head_dim)  # query heads for each key head
    scale = np.float32(LOG2_E / np.sqrt(head_dim))

    block_rows = queries_in_task(query_starts, group, kv_heads, team.threads)
    task_starts = np.zeros(len(query_starts), np.int64)  # of each sequence
    longest = 0
    for sequence in range(len(key_counts)):
        blocks = ceil_div((query_starts[sequence + 1] - query_starts[sequence]) * group, block_rows)
        task_starts[sequence + 1] = task_starts[sequence] + kv_heads * blocks
        longest = max(longest, key_counts[sequence])
    tasks = task_starts[-1]

    stride = ceil_div(longest, 64) * 64 + 16  # rows a power of two apart would evict each other
    scratch = np.empty(_BLOCK * (stride + padded_dim + head_dim + 1), np.float32)
    scores = at(scratch, 0)  # [_BLOCK, stride]
    sums = at(scores, _BLOCK * stride)  # [_BLOCK, padded_dim]
    queries = at(sums, _BLOCK * padded_dim)  # [_BLOCK, head_dim]
    totals = at(queries, _BLOCK * head_dim)  # [_BLOCK]

    done = 0
    while True:
        task = next_task(team, tasks)
        if task < 0:
            break
        sequence = sequence_of(task, task_starts)
        start = query_starts[sequence]
        tokens = query_starts[sequence + 1] - start
        head, block = divmod(task - task_starts[sequence], ceil_div(tokens * group, block_rows))
        first = block * block_rows
        rows = min(block_rows, tokens * group - first)
        earlier = key_counts[sequence] - tokens
        length = earlier + ((first + rows - 1) // group + 1 if causal else tokens)
        pages = at(page_table, sequence * page_table.shape[1])

        for row in range(rows):
            token, member = divmod(first + row, group)
            query = at(qkv, (start + token) * qkv.shape[1] + (head * group + member) * head_dim)
            for i in range(head_dim):
                queries[row * head_dim + i] = query[i] * scale
        _multiply_keys(scores, stride, queries, rows, cache, head, pages, length)
        for row in range(rows):
            visible = earlier + (first + row) // group + 1 if causal else length
            totals[row] = _softmax(at(scores, row * stride), visible, length)
        _multiply_values(sums, scores, stride, rows, cache, head, pages, length)
        for row in range(rows):
            token, member = divmod(first + row, group)
            result = at(out, (start + token) * out.shape[1] + (head * group + member) * head_dim)
            total = totals[row]
            for i in range(head_dim):
                result[i] = sums[row * padded_dim + i] / total
        done += 1
    keep_alive(scratch)
    return end_phase(team, done, tasks)


@kernel
def attend(out: np.ndarray, qkv: np.ndarray, cache: CacheArrays, metadata: MetadataArrays, threads: int) -> None:
    counters = new_counters(PHASES, threads)
    for thread in prange(threads):
        team = Team(at(counters, 0), np.int64(thread), threads)
        team_attend(team, out, qkv, cache, metadata)
