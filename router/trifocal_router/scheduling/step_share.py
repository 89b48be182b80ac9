"""Shares a decode step between callers, when all their rows together would make it slow."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from trifocal_router.generation import Generation
from trifocal_router.scheduling.usage import UNFAIR_RATIO


class StepShare(NamedTuple):
    rows_per_caller: int  # the most in one step, or 0 for no limit. A caller's other rows wait their turn.
    rows: int  # that a step then has


def share_step(running: Iterable[Generation], quick_rows: int) -> StepShare:
    by_caller: defaultdict[int, int] = defaultdict(int)
    for generation in running:
        by_caller[generation.ticket.caller] += generation.open_rows
    counts = sorted(by_caller.values())
    limit = _rows_per_caller(counts, quick_rows)
    rows = sum(min(count, limit) for count in counts) if limit else sum(counts)
    return StepShare(limit, rows)


def _rows_per_caller(counts: list[int], quick_rows: int) -> int:
    """Given each caller's rows, the fewest first, return the highest limit that keeps a step within `quick_rows`.

    Among equals there is no limit: shorter steps would make nobody's answer come sooner.
    """
    if sum(counts) <= quick_rows or counts[-1] <= UNFAIR_RATIO * counts[0]:
        return 0
    rows_left = quick_rows
    for index, count in enumerate(counts):
        equal_part = rows_left // (len(counts) - index)
        if count > equal_part:
            return max(equal_part, counts[0])
        rows_left -= count
    return 0
