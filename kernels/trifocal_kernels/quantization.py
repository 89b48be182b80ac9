"""A quantised weight, whatever file it came from, and the rounding that makes one of a weight of floats."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

GROUP_MULTIPLE = 16  # of the size of a group, unless a row is one group
NO_INPUT = -1  # in an `order`: the column is padding
INT4_GROUP_SIZE = 64  # of `quantize_int4`
_VALUES_AT_ONCE = 1 << 20  # so that there is never a float32 copy of a whole weight
_SMALLEST_SCALE = 2**-24


class WeightFormat(StrEnum):
    """What a backend needs another kernel for."""

    INT8 = "int8"  # with one scale for each output, no zeros and no order
    GROUPED_INT8 = "grouped int8"  # any other int8 weight
    INT4 = "int4"
    FP8 = "fp8"


@dataclass(frozen=True)
class QuantizedWeight:
    """An [outputs, inputs] weight, or a stack of them, whose values are `(code - zero) * scale`.

    Each run of `group_size` columns has its own scale and zero; the last may be shorter. Column `j` multiplies input
    `j`, or input `order[j]` if there is an order. An order brings together the inputs of a group that the file has
    scattered, and names each input once.
    """

    # [..., outputs, columns] of int8 or float8_e4m3fn. Or 4 bits without a sign: [..., outputs, ceil(columns / 2)] of
    # uint8, with the even column in the low half.
    codes: Tensor
    scales: Tensor  # [..., outputs, groups], of any type of float
    zeros: Tensor | None  # [..., outputs, groups], int8. 4-bit codes always have them, and FP8 never.
    group_size: int
    inputs: int
    order: Tensor | None = None  # [..., columns], int32

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.codes.shape[:-1], self.inputs])

    @property
    def columns(self) -> int:
        return self.inputs if self.order is None else self.order.shape[-1]

    @property
    def format(self) -> WeightFormat:
        if self.codes.dtype == torch.uint8:
            return WeightFormat.INT4
        if self.codes.dtype == torch.float8_e4m3fn:
            return WeightFormat.FP8
        is_plain = self.scales.shape[-1] == 1 and self.zeros is None and self.order is None
        return WeightFormat.INT8 if is_plain else WeightFormat.GROUPED_INT8

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.codes, self.scales, self.zeros, self.order) if tensor is not None)

    def __getitem__(self, index: int | slice | Tensor) -> "QuantizedWeight":
        """Return some rows of a weight, or some weights of a stack."""
        is_stack = self.codes.ndim == 3
        selected = self.map(lambda tensor: tensor[index])
        return replace(selected, order=self.order[index]) if is_stack and self.order is not None else selected

    def map(self, function: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Apply a function to the tensors that have a row for each output."""
        zeros = None if self.zeros is None else function(self.zeros)
        return replace(self, codes=function(self.codes), scales=function(self.scales), zeros=zeros)

    def to(self, device: torch.device) -> "QuantizedWeight":
        """Return it on a device, in contiguous tensors."""
        moved = self.map(lambda tensor: tensor.to(device).contiguous())
        return replace(moved, order=None if self.order is None else self.order.to(device).contiguous())

    def widened(self) -> Tensor:
        """Return the values of one weight: [outputs, inputs], float32. This is the definition of the format."""
        codes = unpack_nibbles(self.codes)[:, : self.columns] if self.format == WeightFormat.INT4 else self.codes
        groups = torch.arange(self.columns, device=codes.device) // self.group_size
        values = codes.float()
        if self.zeros is not None:
            values -= self.zeros[:, groups]
        values *= self.scales[:, groups]
        if self.order is None:
            return values
        by_input = values.new_empty(len(values), self.inputs + 1)
        by_input[:, self.order] = values  # NO_INPUT is the last
        return by_input[:, :-1]


Weight: TypeAlias = Tensor | QuantizedWeight


def pack_nibbles(codes: Tensor) -> Tensor:
    """Put uint8 values below 16 two to a byte, along the last dimension."""
    if codes.shape[-1] % 2:
        codes = functional.pad(codes, (0, 1))
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def quantize_int8(weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
    """Round a weight, or a stack of them, to int8, by a scale for each output that `dtype` holds exactly."""
    return _round_in_parts(weight, partial(_round_to_int8, dtype=dtype))


def quantize_int4(weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
    """Round a weight, or a stack of them, to 4 bits in groups, by scales that `dtype` holds exactly."""
    return _round_in_parts(weight, partial(_round_to_int4, dtype=dtype))


def _round_in_parts(weight: Tensor, round_rows: Callable[[Tensor], QuantizedWeight]) -> QuantizedWeight:
    rows = weight.flatten(0, -2)
    whole = round_rows(rows[:1].float()).map(lambda row: row.new_empty(len(rows), row.shape[1]))
    step = len(rows) if weight.is_meta else max(1, _VALUES_AT_ONCE // rows.shape[1])
    for start in range(0, len(rows), step):
        own = slice(start, start + step)
        part = round_rows(rows[own].float())
        whole.codes[own] = part.codes
        whole.scales[own] = part.scales
        if whole.zeros is not None and part.zeros is not None:
            whole.zeros[own] = part.zeros
    return whole.map(lambda tensor: tensor.unflatten(0, weight.shape[:-1]))


def _round_to_int8(rows: Tensor, dtype: torch.dtype) -> QuantizedWeight:
    scales = (rows.abs().amax(1, keepdim=True) / 127).clamp(min=_SMALLEST_SCALE).to(dtype)
    codes = (rows / scales.float()).round_().clamp_(-127, 127).to(torch.int8)
    inputs = rows.shape[1]
    return QuantizedWeight(codes, scales, zeros=None, group_size=inputs, inputs=inputs)


def _round_to_int4(rows: Tensor, dtype: torch.dtype) -> QuantizedWeight:
    inputs = rows.shape[1]
    groups = functional.pad(rows, (0, -inputs % INT4_GROUP_SIZE)).unflatten(1, (-1, INT4_GROUP_SIZE))
    lowest = groups.amin(-1, keepdim=True).clamp(max=0)
    highest = groups.amax(-1, keepdim=True).clamp(min=0)
    scales = ((highest - lowest) / 15).clamp(min=_SMALLEST_SCALE).to(dtype)
    zeros = (-lowest / scales.float()).round_().clamp_(0, 15)
    codes = (groups / scales.float()).round_().add_(zeros).clamp_(0, 15).to(torch.uint8).flatten(1)[:, :inputs]
    return QuantizedWeight(pack_nibbles(codes), scales[..., 0], zeros[..., 0].to(torch.int8), INT4_GROUP_SIZE, inputs)
