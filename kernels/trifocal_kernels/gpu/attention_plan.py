"""Shares a step's paged attention out over programs, on the device, once for all layers.

The queries of one sequence and key head are the rows of a matrix: token by token, and in a token head by head. A tile
is a run of those rows, and a task is a tile and one split of its keys. The host knows only shapes. From them it bounds
the number of tiles, and adds some spare tasks. The device gives those to the sequences in proportion to their work, so
that no split has more keys than about the whole work divided by the spare tasks.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trifocal_kernels.operands import AttentionMetadata

_RECORD = tl.constexpr(5)  # integers: the sequence or -1 for no work, its tile, the split, the splits, and the part
_BLOCK_SEQUENCES = 256


class Run(NamedTuple):
    """Consecutive sequences whose tiles have one size: those that decode, or the chunks after them."""

    sequences: range
    tokens: int
    max_queries: int
    group: int  # query heads for each key head
    tile_rows: int
    min_split_keys: int  # fewer would not be worth a task

    @property
    def max_tiles(self) -> int:
        """Return a bound on the number of tiles, which is exact for one sequence and for sequences of one length."""
        longest = triton.cdiv(self.max_queries * self.group, self.tile_rows)
        others = len(self.sequences) - 1
        other_rows = (self.tokens - self.max_queries) * self.group
        return longest + min(others * longest, (other_rows + others * (self.tile_rows - 1)) // self.tile_rows)

    def spare_tasks(self, max_keys: int, wanted: int) -> int:
        """Return how many of the spare tasks that would fill the GPU can be of use, if no sequence has more keys."""
        longest = triton.cdiv(self.max_queries * self.group, self.tile_rows)
        if longest > wanted:
            # That chunk has too many tiles to be split. Nor need others be, if it outlasts the longest of theirs.
            least_work = longest * self.max_queries // 2
            if len(self.sequences) == 1 or max_keys * wanted <= least_work:
                return 0
        return min(wanted, self.max_tiles * ((max_keys - 1) // self.min_split_keys))


@dataclass(frozen=True)
class Plan:
    """The tasks of a run. A tile with one split writes its result; the others write parts, which are then joined."""

    tasks: Tensor  # [tiles + spare tasks, _RECORD]
    joins: Tensor  # [at most spare tasks, _RECORD]: the first task of each tile that is split
    join_count: Tensor  # [1]: how many of those are written
    max_parts: int


def make_plan(metadata: AttentionMetadata, run: Run, spare_tasks: int) -> Plan:
    tiles = run.max_tiles
    task_count = tiles + spare_tasks
    max_joins = min(tiles, spare_tasks)
    integers = metadata.key_counts.new_empty((2 * task_count + 1, _RECORD.value))
    tasks, joins, last = integers.split([task_count, task_count, 1])
    join_count = last[0, :1]
    plan_attention[(task_count,)](
        tasks,
        joins,
        join_count,
        metadata.query_starts,
        metadata.key_counts,
        run.sequences.start,
        run.sequences.stop,
        run.group,
        run.tile_rows,
        run.min_split_keys,
        spare_tasks,
        _BLOCK_SEQUENCES,
    )
    return Plan(tasks, joins[:max_joins], join_count, max_parts=max_joins + spare_tasks)


@triton.jit(
    do_not_specialize=["start", "stop", "group", "tile_rows", "min_split_keys", "spare_tasks"],
    do_not_specialize_on_alignment=["tasks", "joins", "join_count", "query_starts", "key_counts"],
)
def plan_attention(
    tasks: tl.tensor,  # [programs, _RECORD]
    joins: tl.tensor,  # [programs, _RECORD]
    join_count: tl.tensor,  # [1]
    query_starts: tl.tensor,  # [sequences + 1]
    key_counts: tl.tensor,  # [sequences]
    start: tl.tensor,  # the run's first sequence
    stop: tl.tensor,
    group: tl.tensor,
    tile_rows: tl.tensor,
    min_split_keys: tl.tensor,
    spare_tasks: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write one task and one join in each program. Each works the whole division out, and keeps its own piece."""
    own = tl.program_id(0)
    all_demand = tl.full([], 0, tl.int64)
    for first in range(start, stop, BLOCK):
        sequence = first + tl.arange(0, BLOCK)
        tiles, demand = _measure(query_starts, key_counts, sequence, stop, group, tile_rows, min_split_keys)
        all_demand += tl.sum(demand, 0)
    given = tl.minimum(all_demand, spare_tasks)
    all_demand = tl.maximum(all_demand, 1)

    demand_before = tl.full([], 0, tl.int64)
    tasks_before = tl.full([], 0, tl.int32)
    joins_before = tl.full([], 0, tl.int32)
    parts_before = tl.full([], 0, tl.int32)
    for first in range(start, stop, BLOCK):
        sequence = first + tl.arange(0, BLOCK)
        tiles, demand = _measure(query_starts, key_counts, sequence, stop, group, tile_rows, min_split_keys)
        # It is the running total that is rounded, so that the shares add up to all that is given.
        running = demand_before + tl.cumsum(demand, 0)
        share = running * given // all_demand - (running - demand) * given // all_demand
        splits = 1 + share.to(tl.int32) // tl.maximum(tiles, 1)

        task_counts = tiles * splits
        join_counts = tl.where(splits > 1, tiles, 0)
        part_counts = join_counts * splits
        first_part = parts_before + tl.cumsum(part_counts, 0) - part_counts
        task = own - (tasks_before + tl.cumsum(task_counts, 0) - task_counts)  # counted from each sequence's first
        join = own - (joins_before + tl.cumsum(join_counts, 0) - join_counts)
        _write(tasks, (task >= 0) & (task < task_counts), sequence, task, tiles, splits, first_part)
        _write(joins, (join >= 0) & (join < join_counts), sequence, join * splits, tiles, splits, first_part)

        demand_before += tl.sum(demand, 0)
        tasks_before += tl.sum(task_counts, 0)
        joins_before += tl.sum(join_counts, 0)
        parts_before += tl.sum(part_counts, 0)
    tl.store(tasks + own * _RECORD, -1, own >= tasks_before)
    tl.store(join_count, joins_before, own == 0)


@triton.jit
def _measure(
    query_starts: tl.tensor,
    key_counts: tl.tensor,
    sequence: tl.tensor,
    stop: tl.tensor,
    group: tl.tensor,
    tile_rows: tl.tensor,
    min_split_keys: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return each sequence's tiles, and its demand: the most spare tasks that it could use."""
    exists = sequence < stop
    tokens = tl.load(query_starts + sequence + 1, exists, 0) - tl.load(query_starts + sequence, exists, 0)
    tiles = tl.cdiv(tokens * group, tile_rows)
    further_splits = (tl.load(key_counts + sequence, exists, 1) - 1) // min_split_keys
    return tiles, tiles.to(tl.int64) * further_splits


@triton.jit
def _write(
    records: tl.tensor,
    is_own: tl.tensor,  # true for at most one of the sequences
    sequence: tl.tensor,
    task: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    first_part: tl.tensor,
) -> None:
    record = records + tl.program_id(0) * _RECORD + tl.zeros_like(sequence)
    tl.store(record, sequence, is_own)
    tl.store(record + 1, tiles - 1 - task // splits, is_own)  # the last tile sees most keys, so it starts first
    tl.store(record + 2, task % splits, is_own)
    tl.store(record + 3, splits, is_own)
    tl.store(record + 4, first_part + task, is_own)


@triton.jit
def read_sequence(records: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return a record's sequence, or -1 for a task with no work. Only otherwise is the rest of it written."""
    return tl.load(records + index * _RECORD)


@triton.jit
def read_task(records: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return a record's tile, split, number of splits, and part."""
    record = records + index * _RECORD
    return tl.load(record + 1), tl.load(record + 2), tl.load(record + 3), tl.load(record + 4)
