"""A mixture of experts, in four kernels: route the rows, the two grouped products, and each row's weighted sum.

A pair is a row and one of its chosen experts, numbered `row * active + place`. Routing appends each pair to its
expert's list, and a tile is a run of one list. So only chosen experts are read, and the host need not know which.
The order in a list varies from run to run, but no pair's result depends on it, and a row's are added in a fixed order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trifocal_kernels.gpu.card import Card
from trifocal_kernels.gpu.quantized import Tile
from trifocal_kernels.gpu.weights import PackedWeight, add_product, in_order
from trifocal_kernels.operands import Activation, Experts, Linear

# By rows. A gated product has half as many outputs, since each takes two rows of the weight.
_TENSOR_CORE_TILES = [Tile(16, 64, 128, stages=4), Tile(64, 128, 64, stages=4), Tile(128, 128, 64, warps=8)]
_PLAIN_TILES = [Tile(1, 32, 256, stages=1), Tile(16, 32, 64, stages=1)]
_SUMMED_COLUMNS = 512


class _Lists(NamedTuple):
    pairs: Tensor  # [experts, rows], int32
    lengths: Tensor  # [experts], int32
    experts: Tensor  # [pairs], int32: each pair's


class ExpertProducts:
    """Chooses a tile for each step, from so few that all can be compiled when a stack is packed."""

    def __init__(self, card: Card, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._tiles = _TENSOR_CORE_TILES if card.has_triton_tensor_cores(dtype) else _PLAIN_TILES
        self._compiled: set[tuple[object, ...]] = set()

    def compile(self, stack: Linear) -> None:
        """Launch every tile on empty lists, so that no step has to wait for the compiler."""
        weight: PackedWeight = stack.weight
        experts = len(weight.codes) // matrices_per_expert(stack.activation)
        kind = *weight.kind, experts, stack.activation
        if kind in self._compiled:
            return
        self._compiled.add(kind)
        x = weight.codes.new_zeros(1, stack.inputs, dtype=self._dtype)
        lists = _empty_lists(experts, 1, x)
        lists.experts.zero_()
        for tile in self._tiles:
            _multiply(x, stack, lists, tile)

    def mix(self, x: Tensor, router_logits: Tensor, experts: Experts, residual: Tensor | None) -> Tensor:
        """Compute `Kernels.mix_experts`."""
        rows, hidden = x.shape
        lists = _empty_lists(experts.count, experts.active, x)
        shares = x.new_empty(rows, experts.active, dtype=torch.float32)
        route[(rows,)](
            shares,
            lists.experts,
            lists.pairs,
            lists.lengths,
            router_logits,
            EXPERTS=experts.count,
            ACTIVE=experts.active,
            BLOCK=max(32, triton.next_power_of_2(experts.count)),
            num_warps=1,
        )
        tile = self._choose(mean_length=rows * experts.active / experts.count)
        gated = _multiply(x, experts.gate_up, lists, tile)
        results = _multiply(gated, experts.down, lists, tile)
        out = torch.empty_like(x) if residual is None else residual
        sum_experts[rows, triton.cdiv(hidden, _SUMMED_COLUMNS)](
            out, results, shares, hidden, ACTIVE=experts.active, ADDS=residual is not None, BLOCK=_SUMMED_COLUMNS
        )
        return out

    def _choose(self, mean_length: float) -> Tile:
        """Return the smallest tile that holds most lists whole, so that their weights are read once."""
        return next((tile for tile in self._tiles if 1.5 * mean_length <= tile.rows), self._tiles[-1])


def matrices_per_expert(activation: Activation) -> int:
    """In a packed stack, the gates are a matrix of their own."""
    return 2 if activation == Activation.GATED_SILU else 1


def _empty_lists(experts: int, active: int, x: Tensor) -> _Lists:
    return _Lists(
        pairs=x.new_empty(experts, len(x), dtype=torch.int32),
        lengths=x.new_zeros(experts, dtype=torch.int32),
        experts=x.new_empty(len(x) * active, dtype=torch.int32),
    )


def _multiply(x: Tensor, stack: Linear, lists: _Lists, tile: Tile) -> Tensor:
    """Return [pairs, outputs]: each pair's row of `x` through its expert's layer. x: [rows or pairs, inputs]."""
    weight: PackedWeight = stack.weight
    if weight.order is not None:
        x = in_order(x, weight.order, lists.experts)
    experts, list_stride = lists.pairs.shape
    pairs = len(lists.experts)
    is_gated = stack.activation == Activation.GATED_SILU
    block_outputs = tile.outputs // 2 if is_gated else tile.outputs
    max_lists = min(experts, pairs)
    max_tiles = max_lists + (pairs - max_lists) // tile.rows
    out = x.new_empty(pairs, stack.outputs)
    multiply_experts[(max_tiles * triton.cdiv(stack.outputs, block_outputs),)](
        out,
        x,
        lists.pairs,
        lists.lengths,
        list_stride,
        experts,
        pairs // len(x),
        **weight.arguments(),
        IS_GATED=is_gated,
        BLOCK_EXPERTS=max(256, triton.next_power_of_2(experts)),
        BLOCK_ROWS=tile.rows,
        BLOCK_OUTPUTS=block_outputs,
        BLOCK_COLUMNS=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@triton.jit
def route(
    shares: tl.tensor,  # [rows, ACTIVE]
    chosen: tl.tensor,  # [rows, ACTIVE]
    lists: tl.tensor,  # [EXPERTS, rows]
    lengths: tl.tensor,  # [EXPERTS], at first zeros
    logits: tl.tensor,  # [rows, EXPERTS]
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Choose one row's experts in each program. As in a sort, NaN is the highest, so there is always a choice."""
    row = tl.program_id(0)
    expert = tl.arange(0, BLOCK)
    logit = tl.load(logits + row * EXPERTS + expert, expert < EXPERTS, float("-inf")).to(tl.float32)
    logit = tl.where(logit == logit, logit, float("inf"))
    places = tl.full([BLOCK], ACTIVE, tl.int32)  # which is that of all who are not chosen
    for place in range(ACTIVE):
        is_free = places == ACTIVE
        best = tl.max(tl.where(is_free, logit, float("-inf")), 0)
        places = tl.where(expert == tl.min(tl.where(is_free & (logit == best), expert, BLOCK), 0), place, places)

    is_chosen = places < ACTIVE
    pair = row * ACTIVE + places
    weight = tl.where(is_chosen, tl.exp(logit - tl.max(logit, 0)), 0.0)
    tl.store(shares + pair, weight / tl.sum(weight, 0), is_chosen)
    tl.store(chosen + pair, expert, is_chosen)
    index = tl.atomic_add(lengths + expert, 1, is_chosen, sem="relaxed")
    tl.store(lists + expert * tl.num_programs(0) + index, pair, is_chosen)


@triton.jit(do_not_specialize=["list_stride", "experts", "pairs_per_row"])
def multiply_experts(
    out: tl.tensor,  # [pairs, outputs]
    x: tl.tensor,  # [pairs / pairs_per_row, columns]
    lists: tl.tensor,  # [experts, list_stride]
    lengths: tl.tensor,  # [experts]
    list_stride: tl.tensor,
    experts: tl.tensor,
    pairs_per_row: tl.tensor,
    codes: tl.tensor,
    groups: tl.tensor,
    output_scales: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    IS_GATED: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Compute a block of outputs for one tile in each program, transposed."""
    output_blocks = tl.cdiv(outputs, BLOCK_OUTPUTS)
    tile = tl.program_id(0) // output_blocks
    every_expert = tl.arange(0, BLOCK_EXPERTS)
    tile_counts = tl.cdiv(tl.load(lengths + every_expert, every_expert < experts, 0), BLOCK_ROWS)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert >= experts:
        return
    index = (tile - tl.sum(tl.where(is_earlier, tile_counts, 0), 0)) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_pair = index < tl.load(lengths + expert)
    pair = tl.load(lists + expert * list_stride + index, is_pair, 0)
    row = (pair // pairs_per_row).to(tl.int64)

    first_output = tl.program_id(0) % output_blocks * BLOCK_OUTPUTS
    matrix = expert.to(tl.int64) * (2 if IS_GATED else 1)
    sums = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    ups = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    for first in range(0, columns, BLOCK_COLUMNS):
        column = first + tl.arange(0, BLOCK_COLUMNS)
        exists = is_pair[None, :] & (column < columns)[:, None]
        part = tl.load(x + row[None, :] * columns + column[:, None], exists, 0.0)
        sums = add_product(sums, part, codes, groups, matrix, first_output, first, outputs, columns, FORMAT, GROUP_SIZE)
        if IS_GATED:
            ups = add_product(
                ups, part, codes, groups, matrix + 1, first_output, first, outputs, columns, FORMAT, GROUP_SIZE
            )

    output = first_output + tl.arange(0, BLOCK_OUTPUTS)
    is_output = output < outputs
    if output_scales is not None:
        sums *= tl.load(output_scales + matrix * outputs + output, is_output, 0.0)[:, None]
        if IS_GATED:
            ups *= tl.load(output_scales + (matrix + 1) * outputs + output, is_output, 0.0)[:, None]
    if IS_GATED:
        sums *= tl.sigmoid(sums) * ups
    tl.store(out + pair.to(tl.int64)[None, :] * outputs + output[:, None], sums, is_pair[None, :] & is_output[:, None])


@triton.jit
def sum_experts(
    out: tl.tensor,  # [rows, width]
    results: tl.tensor,  # [rows * ACTIVE, width]
    shares: tl.tensor,  # [rows * ACTIVE]
    width: tl.tensor,
    ACTIVE: tl.constexpr,
    ADDS: tl.constexpr,  # to what `out` holds
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros([BLOCK], tl.float32)
    for place in tl.static_range(ACTIVE):
        pair = row * ACTIVE + place
        sums += tl.load(shares + pair) * tl.load(results + pair * width + column, column < width, 0.0)
    if ADDS:
        sums += tl.load(out + row * width + column, column < width, 0.0)
    tl.store(out + row * width + column, sums, column < width)
