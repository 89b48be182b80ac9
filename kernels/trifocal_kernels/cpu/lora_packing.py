"""Lays the adapters of one layer out in the order in which `lora.py` reads them.

An adapter's `down` factors are stacked, since they all take the same input. Each of its `up` factors keeps its own
rank and outputs, so nothing is padded but the last panel of each.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trifocal_kernels.cpu.arena import Arena
from trifocal_kernels.cpu.arrays import PackedLora, as_array
from trifocal_kernels.cpu.panel import stored_column
from trifocal_kernels.cpu.target import PANEL
from trifocal_kernels.operands import LoraFactors

PIECE = 256  # the most outputs of one task


class _Adapter(NamedTuple):
    """A row of `PackedLora.adapters`."""

    first_line: int  # of its stacked `down`
    panels: int  # of that
    first_piece: int
    pieces: int


class _Piece(NamedTuple):
    """A row of `PackedLora.pieces`: some consecutive outputs of one `up`."""

    first_line: int
    rank: int
    first_rank: int  # in the adapter's stacked `down`
    first_output: int
    outputs: int


def pack_adapters(
    adapters: Sequence[Sequence[LoraFactors]], inputs: int, outputs: int, dtype: torch.dtype, arena: Arena
) -> PackedLora:
    matrices: list[Tensor] = []
    line_count = 0
    adapter_rows: list[_Adapter] = []
    pieces: list[_Piece] = []
    scales: list[float] = []

    def add_matrix(matrix: Tensor) -> int:
        """Return the matrix's first line."""
        nonlocal line_count
        matrices.append(_in_lines(matrix.to(dtype)))
        line_count += len(matrices[-1])
        return line_count - len(matrices[-1])

    for runs in adapters:
        for factors in runs:
            _check_shapes(factors, inputs, outputs)
        first_line = add_matrix(torch.cat([factors.down for factors in runs])) if runs else line_count
        first_piece = len(pieces)
        first_rank = 0
        for down, up, scale, first_output in runs:
            rank = len(down)
            up_line = add_matrix(up)
            for start in range(0, len(up), PIECE):
                size = min(PIECE, len(up) - start)
                pieces.append(_Piece(up_line + start // PANEL * rank, rank, first_rank, first_output + start, size))
                scales.append(scale)
            first_rank += rank
        adapter_rows.append(_Adapter(first_line, -(-first_rank // PANEL), first_piece, len(pieces) - first_piece))

    return PackedLora(
        lines=as_array(_join(matrices, line_count, dtype, arena)),
        adapters=np.array(adapter_rows, np.int32).reshape(-1, len(_Adapter._fields)),
        pieces=np.array(pieces, np.int32).reshape(-1, len(_Piece._fields)),
        scales=np.array(scales, np.float32),
        width=PANEL * max((adapter.panels for adapter in adapter_rows), default=0),
        most_pieces=max((adapter.pieces for adapter in adapter_rows), default=0),
    )


def _check_shapes(factors: LoraFactors, inputs: int, outputs: int) -> None:
    down, up, _, first_output = factors
    if down.shape != (up.shape[1], inputs) or not 0 <= first_output <= outputs - len(up):
        raise ValueError(
            f"factors of {list(down.shape)} and {list(up.shape)}, from output {first_output} on, "
            f"do not fit a layer of {inputs} inputs and {outputs} outputs"
        )


def _in_lines(matrix: Tensor) -> Tensor:
    """Turn [columns, depth] into panels of [depth, PANEL], one after the other."""
    panels = functional.pad(matrix, (0, 0, 0, -len(matrix) % PANEL)).unflatten(0, (-1, PANEL))
    order = stored_column(torch.arange(PANEL), matrix.dtype == torch.bfloat16).argsort()
    return panels[:, order].transpose(1, 2).flatten(0, 1)


def _join(matrices: list[Tensor], line_count: int, dtype: torch.dtype, arena: Arena) -> Tensor:
    if not matrices:
        return torch.empty(0, PANEL, dtype=dtype)
    return torch.cat(matrices, out=arena.empty([line_count, PANEL], dtype))
