"""Lays a weight in groups out in the order in which `grouped_panel.py` reads it. Its codes stay small."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from trifocal_kernels.cpu.arena import Arena
from trifocal_kernels.cpu.arrays import NO_ORDERS, PackedWeight
from trifocal_kernels.cpu.grouped_panel import FP8_UNIT, LARGEST_GROUP
from trifocal_kernels.cpu.packing import STRIP, in_strips
from trifocal_kernels.cpu.target import PANEL
from trifocal_kernels.quantization import GROUP_MULTIPLE, QuantizedWeight, WeightFormat

# The dtypes by which `simd.py` knows the formats, for products of int16 and of floats.
_CARRIERS = {WeightFormat.INT4: torch.uint32, WeightFormat.GROUPED_INT8: torch.uint64}
_FLOAT_CARRIERS = {
    WeightFormat.INT4: torch.int64,
    WeightFormat.GROUPED_INT8: torch.float64,
    WeightFormat.FP8: torch.uint8,
}
_HEADER_BYTES = 4 * PANEL
_BYTES_AT_ONCE = 1 << 19  # so that the temporaries are small, and stay in the processor's cache


def pack_grouped(
    layers: Sequence[QuantizedWeight], bias: Tensor, is_gated: bool, arena: Arena, as_floats: bool
) -> PackedWeight:
    """Pack layers of one shape and format, each one's strips after the last one's. bias: [outputs], float32.

    `as_floats` has integer codes multiplied in float32, as FP8 always is, so that activations are not rounded.
    """
    first = layers[0]
    format = first.format
    as_floats = as_floats or format == WeightFormat.FP8
    carriers = _FLOAT_CARRIERS if as_floats else _CARRIERS
    size = _packed_group_size(first)
    groups = -(-first.columns // size)
    code_bytes = size // 2 if format == WeightFormat.INT4 else size  # of one output, in one group
    strip_rows = in_strips(torch.arange(first.shape[0]), is_gated)  # padding repeats row 0, and its sums are not used
    strips = len(strip_rows)

    panels = arena.empty([2, len(layers), strips, groups, _HEADER_BYTES + code_bytes * PANEL], torch.uint8)
    strips_at_once = max(1, _BYTES_AT_ONCE // (STRIP * groups * code_bytes))
    for index, layer in enumerate(layers):
        for start in range(0, strips, strips_at_once):
            own = slice(start, start + strips_at_once)
            rows = strip_rows[own].transpose(0, 1).flatten()
            _fill(panels[:, index, own, :, :_HEADER_BYTES], _headers(layer, rows, size, groups))
            _fill(panels[:, index, own, :, _HEADER_BYTES:], _codes(layer, rows, groups * code_bytes, as_floats))

    scales_and_biases = arena.empty([len(layers), strips, 2, STRIP], torch.float32)
    scales_and_biases[:, :, 0] = FP8_UNIT if format == WeightFormat.FP8 else 1.0
    scales_and_biases[:, :, 1] = in_strips(bias, is_gated).reshape(-1, STRIP)
    orders = [layer.order for layer in layers if layer.order is not None]
    return PackedWeight(
        panels=panels.flatten(1, 2).view(carriers[format]).numpy(),
        scales_and_biases=scales_and_biases.flatten(0, 1).numpy(),
        depth=groups * size if as_floats else groups * size // 2,
        orders=torch.stack(orders).int().numpy() if orders else NO_ORDERS,
    )


def _packed_group_size(weight: QuantizedWeight) -> int:
    """Return the size of the packed groups. A group that is too long becomes several with the same scale."""
    sizes = range(GROUP_MULTIPLE, LARGEST_GROUP + 1, GROUP_MULTIPLE)
    if weight.group_size >= weight.columns:
        parts = -(-weight.columns // LARGEST_GROUP)
        return min(size for size in sizes if size * parts >= weight.columns)
    if weight.group_size % GROUP_MULTIPLE:
        raise ValueError(f"a group must have a multiple of {GROUP_MULTIPLE} columns, not {weight.group_size}")
    return max(size for size in sizes if weight.group_size % size == 0)


def _fill(target: Tensor, rows: Tensor) -> None:
    """Copy [2 * strips * PANEL, elements] into bytes of [2, strips, groups, any], a panel's outputs side by side."""
    elements = target.view(rows.dtype).unflatten(-1, (-1, PANEL))
    _, strips, groups, _, _ = elements.shape
    elements.copy_(rows.view(2, strips, PANEL, groups, -1).permute(0, 1, 3, 4, 2))


def _headers(weight: QuantizedWeight, rows: Tensor, size: int, groups: int) -> Tensor:
    """Return the words of the headers: [rows, groups], int32.

    A 16-bit scale leaves the lowest byte free for the zero. One of float32 is rounded to 16 significant bits.
    """
    own_groups = torch.arange(groups) * size // weight.group_size
    words = weight.scales[rows][:, own_groups].float().contiguous().view(torch.int32)
    if weight.format == WeightFormat.FP8:
        return words
    words = (words + 0x80) & ~0xFF
    return words if weight.zeros is None else words | weight.zeros[rows][:, own_groups].view(torch.uint8)


def _codes(weight: QuantizedWeight, rows: Tensor, row_bytes: int, as_floats: bool) -> Tensor:
    """Return rows of codes, padded with zeros, in the elements that the kernel reads for one output."""
    codes = weight.codes.view(torch.uint8).index_select(0, rows)
    codes = functional.pad(codes, (0, row_bytes - codes.shape[1])).contiguous()
    if as_floats:
        return codes.view(torch.int16) if weight.format == WeightFormat.INT4 else codes
    if weight.format == WeightFormat.GROUPED_INT8:
        return codes.view(torch.int16)
    words = codes.view(torch.int32)
    for distance, mask in (4, 0x00F000F0), (8, 0x0000FF00):  # swaps that bring the even codes into the low half
        difference = (words ^ words >> distance) & mask
        words ^= difference | difference << distance
    return words
