"""Chooses each row's experts, and groups the rows by expert.

A pair is a row and one of its experts. Its place is its index once the pairs are sorted by expert. A block is a run of
places with one expert, few enough to stay in a thread's cache while it multiplies them.
"""

import math
from typing import NamedTuple

import numpy as np

from trifocal_kernels.cpu.jit import routine
from trifocal_kernels.cpu.simd import Pointer, as_integers, at
from trifocal_kernels.cpu.team import Team, ceil_div, end_phase, next_task, phase_result

PHASES = 2  # the experts are chosen, and then the pairs are sorted


class Routes(NamedTuple):
    """Where the rows go. There are at most as many blocks as pairs."""

    shares: Pointer  # [rows, active], float32, each row's best expert first. All the others are int32.
    experts: Pointer  # [rows, active]
    places: Pointer  # [rows, active]
    rows: Pointer  # [places]
    block_experts: Pointer  # [blocks]
    block_stops: Pointer  # [blocks]: the place at which the next block starts


WORDS_FOR_PAIR = len(Routes._fields)


@routine
def routes_in(memory: Pointer, pairs: int) -> Routes:
    """Lay routes out in `WORDS_FOR_PAIR * pairs` floats."""
    words = as_integers(memory)
    return Routes(
        shares=memory,
        experts=at(words, pairs),
        places=at(words, 2 * pairs),
        rows=at(words, 3 * pairs),
        block_experts=at(words, 4 * pairs),
        block_stops=at(words, 5 * pairs),
    )


@routine
def _choose(experts: Pointer, shares: Pointer, active: int, logits: Pointer, count: int) -> None:
    """Find one row's best experts and their softmax. A NaN counts as the best, and makes the shares NaN."""
    best = shares  # the logits of the experts so far, in descending order
    for expert in range(count):
        logit = np.float32(np.inf) if math.isnan(logits[expert]) else logits[expert]
        if expert < active or logit > best[active - 1]:
            rank = min(expert, active - 1)
            while rank > 0 and logit > best[rank - 1]:
                best[rank] = best[rank - 1]
                experts[rank] = experts[rank - 1]
                rank -= 1
            best[rank] = logit
            experts[rank] = expert
    highest = best[0]
    total = 0.0
    for rank in range(active):
        shares[rank] = math.exp(best[rank] - highest)
        total += shares[rank]
    for rank in range(active):
        shares[rank] /= total


@routine
def _sort(routes: Routes, rows: int, active: int, count: int, block_rows: int) -> int:
    """Give each pair its place, and cut the places into blocks of at most `block_rows`. Returns how many blocks."""
    sizes = np.zeros(count, np.int64)
    for pair in range(rows * active):
        sizes[routes.experts[pair]] += 1
    next_places = np.zeros(count, np.int64)
    start = 0
    blocks = 0
    for expert in range(count):
        next_places[expert] = start
        parts = ceil_div(sizes[expert], block_rows)
        for part in range(parts):
            routes.block_experts[blocks] = expert
            routes.block_stops[blocks] = start + sizes[expert] * (part + 1) // parts
            blocks += 1
        start += sizes[expert]
    for pair in range(rows * active):
        place = next_places[routes.experts[pair]]
        next_places[routes.experts[pair]] += 1
        routes.places[pair] = place
        routes.rows[place] = pair // active
    return blocks


@routine
def team_route(team: Team, routes: Routes, logits: np.ndarray, active: int, block_rows: int) -> tuple[Team, int]:
    """Fill in the routes of [rows, experts] logits. Returns the number of blocks too."""
    rows, count = logits.shape
    done = 0
    while True:
        row = next_task(team, rows)
        if row < 0:
            break
        _choose(
            at(routes.experts, row * active), at(routes.shares, row * active), active, at(logits, row * count), count
        )
        done += 1
    team = end_phase(team, done, rows)

    blocks = phase_result(team)
    done = 0
    if next_task(team, 1) == 0:
        blocks[0] = _sort(routes, rows, active, count, block_rows)
        done = 1
    team = end_phase(team, done, 1)
    return team, blocks[0]
