"""Lays a weight out in the order in which `linear.py` reads it, and finds its rows again."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.cpu.arena import Arena
from trifocal_kernels.cpu.arrays import PackedWeight, as_array
from trifocal_kernels.cpu.panel import stored_column
from trifocal_kernels.cpu.target import PANEL

STRIP = 2 * PANEL  # the outputs of one task: two panels, which in a gated layer are a gate and what it gates


class Unpacked(NamedTuple):
    """One layer, before it is laid out."""

    weight: Tensor  # [outputs, inputs], of floats or int8
    scale: Tensor  # [outputs], float32
    bias: Tensor  # [outputs], float32


def pack_weights(layers: Iterable[Unpacked], count: int, is_gated: bool, arena: Arena) -> PackedWeight:
    """Pack `count` layers of one shape, each one's strips after the last one's. Only one is held at a time."""
    for index, layer in enumerate(layers):
        own_panels = _in_panels(layer.weight, is_gated)
        if index == 0:
            _, strips, depth, width = own_panels.shape
            panels = arena.empty([2, count, strips, depth, width], own_panels.dtype)
            scales_and_biases = arena.empty([count, strips, 2, STRIP], torch.float32)
        panels[:, index] = own_panels
        scales_and_biases[index] = beside_strips(layer.scale, layer.bias, is_gated)
    return PackedWeight(as_array(panels.flatten(1, 2)), scales_and_biases.flatten(0, 1).numpy(), depth)


def unpack_rows(weight: PackedWeight, ids: np.ndarray, inputs: int, dtype: torch.dtype) -> Tensor:
    """Return rows of a weight that is not gated, as [ids, inputs] in float32. `dtype` is that of a weight of floats."""
    panels = weight.panels
    strip, strip_column = np.divmod(ids, STRIP)
    half, column = np.divmod(strip_column, PANEL)
    if panels.dtype == np.int8:
        codes = np.ascontiguousarray(panels.view(np.int16)[half, strip, :, column]).view(np.int8)
    elif panels.dtype == np.int32:
        codes = np.ascontiguousarray(panels[half, strip, :, column]).view(np.int16)
    else:
        column = stored_column(column, dtype == torch.bfloat16)
        rows = np.ascontiguousarray(panels[half, strip, :, column])
        return torch.from_numpy(rows).view(dtype)[:, :inputs].float().contiguous()
    scales = weight.scales_and_biases[strip, 0, strip_column, None]
    rows = codes[:, :inputs] * scales
    return torch.from_numpy(rows * weight.column_sizes if len(weight.column_sizes) else rows)


def in_strips(rows: Tensor, is_gated: bool) -> Tensor:
    """Put a weight's rows or a bias in the order of the strips, padded with zeros: [strips, 2, PANEL, ...]."""
    halves = rows.unflatten(0, (2 if is_gated else 1, -1))
    missing = -halves.shape[1] % (PANEL if is_gated else STRIP)
    if missing:
        halves = torch.cat([halves, halves.new_zeros(len(halves), missing, *rows.shape[1:])], dim=1)
    return halves.unflatten(1, (-1, PANEL)).transpose(0, 1).reshape(-1, 2, PANEL, *rows.shape[1:])


def beside_strips(scale: Tensor, bias: Tensor, is_gated: bool) -> Tensor:
    """Turn two vectors of [outputs] into [strips, 2, STRIP]."""
    return in_strips(torch.stack([scale, bias], dim=1), is_gated).reshape(-1, STRIP, 2).transpose(1, 2)


def _in_panels(weight: Tensor, is_gated: bool) -> Tensor:
    """Turn [outputs, inputs] into [2, strips, inputs, PANEL], or for int8 into half as many pairs of inputs.

    A strip's two panels lie far apart, because a core reads two long runs of memory faster than one.
    """
    if weight.is_floating_point():
        order = stored_column(torch.arange(PANEL), weight.dtype == torch.bfloat16).argsort()
        return in_strips(weight, is_gated)[:, :, order].permute(1, 0, 3, 2)
    pairs = torch.nn.functional.pad(weight, (0, weight.shape[1] % 2)).contiguous()
    return in_strips(pairs.view(torch.int16), is_gated).permute(1, 0, 3, 2).contiguous().view(torch.int8)
