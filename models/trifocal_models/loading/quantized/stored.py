"""What every reader returns, and how a rank's columns are cut out of it in groups that the kernels take."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trifocal_kernels.quantization import (
    GROUP_MULTIPLE,
    NO_INPUT,
    QuantizedWeight,
    WeightFormat,
    pack_nibbles,
    unpack_nibbles,
)
from trifocal_models.loading.parts import part_of

_SMALLEST_SPLIT_GROUP = 32  # below it, the repeated scales would cost more than an order does


@dataclass(frozen=True)
class StoredWeight:
    """A weight whose columns stand as in its file. Its groups may have any size, and may be scattered."""

    weight: QuantizedWeight
    scattered_groups: Tensor | None = None  # [inputs]: each input's group, unless it is `input // group_size`

    def part(self, rows: slice, columns: slice) -> QuantizedWeight:
        """Return a part, which may run past the ends. Rows there are zeros, and columns there must meet only zeros."""
        weight = self.weight.map(lambda tensor: part_of(tensor, rows))
        width = columns.stop - columns.start
        if weight.scales.shape[1] == 1:
            return replace(weight, codes=_code_columns(weight, columns), group_size=width, inputs=width)

        inputs = torch.arange(columns.start, columns.stop).clamp(max=weight.inputs - 1)
        if self.scattered_groups is not None:
            # A rank has only some inputs of each group. Smaller groups then need less padding.
            size = weight.group_size if width >= weight.inputs else weight.group_size * width // weight.inputs // 2
            return _reordered(weight, columns, self.scattered_groups[inputs], _in_multiples(size))

        groups = inputs // weight.group_size
        size = math.gcd(weight.group_size, columns.start)  # a group that straddles two ranks is split
        if size % GROUP_MULTIPLE or size < min(_SMALLEST_SPLIT_GROUP, weight.group_size):
            return _reordered(weight, columns, groups, _in_multiples(weight.group_size))
        return _regrouped(weight, _code_columns(weight, columns), groups[::size], size, width)


def with_order(weight: QuantizedWeight, size: int) -> QuantizedWeight:
    """Return the same values with an order and in groups of `size`, so that they can be stacked with such weights."""
    if weight.order is not None and weight.group_size == size:
        return weight
    groups = torch.arange(weight.columns) // weight.group_size
    regrouped = _reordered(weight, slice(0, weight.columns), groups, size)
    if weight.order is None:
        return regrouped
    assert regrouped.order is not None
    order = weight.order[regrouped.order].where(regrouped.order != NO_INPUT, NO_INPUT)
    return replace(regrouped, inputs=weight.inputs, order=order)


def _reordered(weight: QuantizedWeight, columns: slice, groups: Tensor, size: int) -> QuantizedWeight:
    """Bring together the columns of each of the stored `groups`, and pad them to whole groups of `size`."""
    counts = groups.bincount()
    new_groups = -(-counts // size)  # of each stored one
    padding = new_groups * size - counts
    padding_before = padding.cumsum(0) - padding
    sorted_groups, sorted_inputs = groups.sort(stable=True)
    order = torch.full([int(new_groups.sum()) * size], NO_INPUT)
    order[torch.arange(len(groups)) + padding_before[sorted_groups]] = sorted_inputs

    codes = _code_columns(weight, columns)
    sources = order.clamp(min=0).to(codes.device).expand(len(codes), -1)
    if weight.format == WeightFormat.INT4:
        codes = pack_nibbles(unpack_nibbles(codes).gather(1, sources))
    else:
        codes = codes.view(torch.uint8).gather(1, sources).view(codes.dtype)
    regrouped = _regrouped(weight, codes, torch.repeat_interleave(new_groups), size, len(groups))
    return replace(regrouped, order=order.int())


def _regrouped(weight: QuantizedWeight, codes: Tensor, sources: Tensor, size: int, inputs: int) -> QuantizedWeight:
    """Return a weight each of whose groups has the scales and zeros of its stored group in `sources`."""
    zeros = None if weight.zeros is None else weight.zeros[:, sources]
    return QuantizedWeight(codes, weight.scales[:, sources], zeros, size, inputs)


def _code_columns(weight: QuantizedWeight, columns: slice) -> Tensor:
    rows = slice(0, len(weight.codes))
    if weight.format != WeightFormat.INT4:
        return part_of(weight.codes, rows, columns)
    if columns.start % 2:
        return pack_nibbles(part_of(unpack_nibbles(weight.codes), rows, columns))
    return part_of(weight.codes, rows, slice(columns.start // 2, -(-columns.stop // 2)))


def _in_multiples(size: int) -> int:
    return max(1, -(-size // GROUP_MULTIPLE)) * GROUP_MULTIPLE
