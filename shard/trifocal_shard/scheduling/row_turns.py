"""Lets the rows of a caller that has many take turns, so that the steps stay short for a caller that has few."""

from collections import defaultdict
from collections.abc import Sequence

from trifocal_shard.state.group import RowGroup
from trifocal_shard.state.row import Row


def rows_in_turn(rows: Sequence[Row], rows_per_caller: int, step: int) -> set[Row]:
    """Return the rows that a step decodes. Each caller's are cut into parts of that size, of which the step has one.

    The beams of a search move together, so they all belong to the part in which the first of them is.
    """
    by_caller: defaultdict[int, list[Row]] = defaultdict(list)
    for row in rows:
        by_caller[row.group.caller].append(row)

    chosen = set()
    for offset, own_rows in enumerate(by_caller.values()):  # the offset spreads the callers' beams over the steps
        part_count = -(-len(own_rows) // rows_per_caller)
        part_of_beams: dict[RowGroup, int] = {}
        for index, row in enumerate(own_rows):
            part = index // rows_per_caller
            if row.group.beam_width:
                part = part_of_beams.setdefault(row.group, part)
            if part == (step + offset) % part_count:
                chosen.add(row)
    return chosen
