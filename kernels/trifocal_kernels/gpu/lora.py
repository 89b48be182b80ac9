"""Adds each row's own adapter to a layer, in two kernels: `shrink` to the adapters' ranks, and `expand` to the outputs.

Rows stay where they are. A program takes a tile of consecutive rows, finds the adapters among them, and multiplies the
tile by some of those, with the other rows masked. A prompt's tile has one adapter. Where there are few tiles, as in a
decode step, several programs share a tile's adapters out. An adapter that no row has is never read.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trifocal_kernels.gpu.card import Card
from trifocal_kernels.operands import NO_ADAPTER, Lora, LoraFactors

_PROGRAMS_PER_MULTIPROCESSOR = 4  # up to which a tile's adapters and inputs are shared out
_BLOCK_OUTPUTS = tl.constexpr(128)
_EXPANDED_RANKS = tl.constexpr(16)  # at a time
_MAX_DECODE_ROWS = 256  # more are mostly those of prompts


class _Tile(NamedTuple):
    rows: int
    ranks: int
    inputs: int
    max_splits: int  # of the inputs
    stages: int = 3


_TENSOR_CORE_TILES = [_Tile(16, 16, 256, max_splits=8), _Tile(32, 64, 128, max_splits=2)]
_PLAIN_TILES = [_Tile(16, 16, 64, max_splits=8, stages=1)]


class _Block(NamedTuple):
    """At most `_BLOCK_OUTPUTS` outputs of one of an adapter's runs."""

    first_output: int
    outputs: int
    first_rank: int  # among the adapter's
    rank: int  # 0 if the adapter has fewer blocks
    first_up: int  # a row of `ups`


_BLOCK_FIELDS = tl.constexpr(len(_Block._fields))


@dataclass(frozen=True)
class _Factors:
    """All adapters' factors for one layer. An adapter's ranks are those of all its runs, one after the other."""

    downs: Tensor  # [all ranks, inputs]
    rank_starts: Tensor  # [adapters + 1], int32: each one's rows of `downs`
    ups: Tensor  # [the ranks of all blocks, _BLOCK_OUTPUTS]
    blocks: Tensor  # [adapters, the most that any has, _BLOCK_FIELDS], int32
    scales: Tensor  # [adapters, blocks], float32
    max_ranks: int  # of one adapter, rounded up to a multiple of 16
    output_multiple: int  # of every block's first output and width, which says how wide a load may be


class LoraProducts:
    """Packs adapters and applies them, with so few kernels that all are compiled when a layer's are packed."""

    def __init__(self, card: Card, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._tiles = _TENSOR_CORE_TILES if card.has_triton_tensor_cores(dtype) else _PLAIN_TILES
        self._wanted_programs = _PROGRAMS_PER_MULTIPROCESSOR * card.multiprocessors
        self._compiled: set[tuple[int, int, int]] = set()

    def pack(self, adapters: Sequence[Sequence[LoraFactors]], inputs: int, outputs: int) -> Lora:
        """Compute `Kernels.pack_lora`."""
        if not any(adapters):
            return Lora(None, inputs, outputs)
        lora = Lora(_pack_factors(adapters, self._device, self._dtype), inputs, outputs)
        kind = inputs, outputs, lora.factors.output_multiple
        if kind not in self._compiled:
            self._compiled.add(kind)
            x, y = (torch.zeros(1, width, dtype=self._dtype, device=self._device) for width in (inputs, outputs))
            for tile in self._tiles:
                self._launch(y, x, lora, x.new_full([1], NO_ADAPTER, dtype=torch.int32), tile)
        return lora

    def add(self, y: Tensor, x: Tensor, lora: Lora, adapters: Tensor) -> None:
        """Compute `Kernels.add_lora`."""
        if lora.factors is not None:
            self._launch(y, x, lora, adapters, self._tiles[0 if len(x) <= _MAX_DECODE_ROWS else -1])

    def _launch(self, y: Tensor, x: Tensor, lora: Lora, adapters: Tensor, tile: _Tile) -> None:
        factors: _Factors = lora.factors
        rows = len(x)
        adapter_count, block_count = factors.scales.shape
        tiles = triton.cdiv(rows, tile.rows)
        most_in_a_tile = min(adapter_count, rows, tile.rows)

        def sharers(programs: int) -> int:
            return min(most_in_a_tile, triton.cdiv(self._wanted_programs, programs))

        rank_blocks = triton.cdiv(factors.max_ranks, tile.ranks)
        splits = min(tile.max_splits, triton.cdiv(self._wanted_programs, tiles * rank_blocks))
        split_steps = triton.cdiv(lora.inputs, splits * tile.inputs)
        splits = triton.cdiv(lora.inputs, split_steps * tile.inputs)
        shrunk = x.new_empty(splits, rows, factors.max_ranks, dtype=torch.float32)
        shrink[tiles * rank_blocks, splits, sharers(tiles * rank_blocks * splits)](
            shrunk,
            x,
            adapters,
            factors.downs,
            factors.rank_starts,
            rows,
            lora.inputs,
            factors.max_ranks,
            split_steps,
            BLOCK_ROWS=tile.rows,
            BLOCK_RANKS=tile.ranks,
            BLOCK_INPUTS=tile.inputs,
            num_stages=tile.stages,
        )
        expand[tiles, block_count, sharers(tiles * block_count)](
            y,
            shrunk,
            adapters,
            factors.ups,
            factors.blocks,
            factors.scales,
            rows,
            lora.outputs,
            factors.max_ranks,
            splits,
            OUTPUT_MULTIPLE=factors.output_multiple,
            MAX_SPLITS=tile.max_splits,
            BLOCK_ROWS=tile.rows,
            num_stages=1,  # most ranks take one step
        )


def _pack_factors(adapters: Sequence[Sequence[LoraFactors]], device: torch.device, dtype: torch.dtype) -> _Factors:
    width = _BLOCK_OUTPUTS.value
    block_count = max(sum(triton.cdiv(len(run.up), width) for run in runs) for runs in adapters)
    blocks = [[_Block(0, 0, 0, 0, 0)] * block_count for _ in adapters]
    scales = [[0.0] * block_count for _ in adapters]
    rank_starts = [0]
    downs = []
    ups = []
    first_up = 0
    for number, runs in enumerate(adapters):
        first_rank = 0
        index = 0
        for down, up, scale, first_output in runs:
            outputs, rank = up.shape
            downs.append(down.to(device, dtype))
            padded = torch.nn.functional.pad(up.to(device, dtype), (0, 0, 0, -outputs % width))
            ups.append(padded.reshape(-1, width, rank).mT.flatten(0, 1))
            for start in range(0, outputs, width):
                own_outputs = min(width, outputs - start)
                blocks[number][index] = _Block(first_output + start, own_outputs, first_rank, rank, first_up)
                scales[number][index] = scale
                first_up += rank
                index += 1
            first_rank += rank
        rank_starts.append(rank_starts[-1] + first_rank)

    most_ranks = max(sum(len(run.down) for run in runs) for runs in adapters)
    is_aligned = all(run.first_output % 8 == 0 and len(run.up) % 8 == 0 for runs in adapters for run in runs)
    return _Factors(
        downs=torch.cat(downs).contiguous(),
        rank_starts=torch.tensor(rank_starts, dtype=torch.int32).to(device),
        ups=torch.cat(ups).contiguous(),
        blocks=torch.tensor(blocks, dtype=torch.int32).to(device),
        scales=torch.tensor(scales, dtype=torch.float32).to(device),
        max_ranks=16 * triton.cdiv(most_ranks, 16),
        output_multiple=8 if is_aligned else 1,
    )


@triton.jit
def _find_adapters(adapters: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return each row's adapter, and its turn. Turns count a tile's adapters from 0, in the first row of each."""
    own = tl.load(adapters + row, row < rows, -1)
    is_repeat = (own[:, None] == own[None, :]) & (row[None, :] < row[:, None])
    is_first = (own >= 0) & (tl.max(is_repeat.to(tl.int32), 1) == 0)
    return own, tl.where(is_first, tl.cumsum(is_first.to(tl.int32), 0) - 1, -1)


@triton.jit(do_not_specialize=["rows", "split_steps"], do_not_specialize_on_alignment=["adapters"])
def shrink(
    shrunk: tl.tensor,  # [splits, rows, max_ranks], float32. Only the ranks of each row's adapter are written.
    x: tl.tensor,  # [rows, inputs]
    adapters: tl.tensor,  # [rows]
    downs: tl.tensor,
    rank_starts: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    max_ranks: tl.tensor,
    split_steps: tl.tensor,  # each of BLOCK_INPUTS
    BLOCK_ROWS: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    """In each program, sum one split of the inputs, for a tile of rows, a block of ranks and some of the adapters."""
    rank_blocks = tl.cdiv(max_ranks, BLOCK_RANKS)
    row = tl.program_id(0) // rank_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    first_rank = tl.program_id(0) % rank_blocks * BLOCK_RANKS
    rank = first_rank + tl.arange(0, BLOCK_RANKS)
    first_step = tl.program_id(1) * split_steps
    last_step = tl.minimum(first_step + split_steps, tl.cdiv(inputs, BLOCK_INPUTS))
    own, turns = _find_adapters(adapters, row, rows)
    for turn in range(tl.program_id(2), tl.max(turns, 0) + 1, tl.num_programs(2)):
        adapter = tl.sum(tl.where(turns == turn, own, 0), 0)
        start = tl.load(rank_starts + adapter)
        ranks = tl.load(rank_starts + adapter + 1) - start
        if first_rank < ranks:
            is_own = (own == adapter)[:, None]
            is_rank = (rank < ranks)[None, :]
            sums = tl.zeros([BLOCK_ROWS, BLOCK_RANKS], tl.float32)
            for step in range(first_step, last_step):
                column = step * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)
                is_column = column < inputs
                part = tl.load(
                    x + row.to(tl.int64)[:, None] * inputs + column[None, :], is_own & is_column[None, :], 0.0
                )
                down = tl.load(
                    downs + (start + rank)[None, :] * inputs + column[:, None], is_rank & is_column[:, None], 0.0
                )
                sums = tl.dot(part, down, sums, input_precision="ieee")
            place = (tl.program_id(1) * rows + row)[:, None] * max_ranks + rank[None, :]
            tl.store(shrunk + place, sums, is_own & is_rank)


@triton.jit(do_not_specialize=["rows", "splits"], do_not_specialize_on_alignment=["adapters"])
def expand(
    y: tl.tensor,  # [rows, outputs]
    shrunk: tl.tensor,  # [splits, rows, max_ranks]
    adapters: tl.tensor,  # [rows]
    ups: tl.tensor,
    blocks: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    max_ranks: tl.tensor,
    splits: tl.tensor,
    OUTPUT_MULTIPLE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """In each program, add to a tile of rows one block of each of some of their adapters."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.arange(0, _BLOCK_OUTPUTS)
    own, turns = _find_adapters(adapters, row, rows)
    for turn in range(tl.program_id(2), tl.max(turns, 0) + 1, tl.num_programs(2)):
        adapter = tl.sum(tl.where(turns == turn, own, 0), 0)
        block = adapter * tl.num_programs(1) + tl.program_id(1)
        record = blocks + block * _BLOCK_FIELDS
        first_output = tl.load(record) // OUTPUT_MULTIPLE * OUTPUT_MULTIPLE
        width = tl.load(record + 1) // OUTPUT_MULTIPLE * OUTPUT_MULTIPLE
        first_rank = tl.load(record + 2)
        ranks = tl.load(record + 3)
        first_up = tl.load(record + 4)
        is_own = (own == adapter)[:, None]
        sums = tl.zeros([BLOCK_ROWS, _BLOCK_OUTPUTS], tl.float32)
        for first in range(0, ranks, _EXPANDED_RANKS):
            rank = first + tl.arange(0, _EXPANDED_RANKS)
            exists = is_own & (rank < ranks)[None, :]
            part = tl.zeros([BLOCK_ROWS, _EXPANDED_RANKS], tl.float32)
            for split in tl.static_range(MAX_SPLITS):
                place = (split * rows + row)[:, None] * max_ranks + first_rank + rank[None, :]
                part += tl.load(shrunk + place, exists & (split < splits), 0.0)
            up = tl.load(
                ups + (first_up + rank)[:, None] * _BLOCK_OUTPUTS + column[None, :], (rank < ranks)[:, None], 0.0
            )
            sums = tl.dot(part.to(up.dtype), up, sums, input_precision="ieee")
        targets = y + row.to(tl.int64)[:, None] * outputs + first_output + column[None, :]
        is_target = is_own & (column < width)[None, :]
        tl.store(targets, tl.load(targets, is_target, 0.0) + sums * tl.load(scales + block), is_target)
