"""Cuts and joins weights, whether they are floats or quantised."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from trifocal_kernels.quantization import NO_INPUT, QuantizedWeight, Weight


def padded(tensor: Tensor, shape: Sequence[int], value: int = 0) -> Tensor:
    """Return the tensor filled up at the end of each dimension that is shorter than in `shape`."""
    padding = []  # before and after each dimension, the last one first
    for have, want in zip(reversed(tensor.shape), reversed(shape), strict=True):
        padding += [0, want - have]
    return functional.pad(tensor, padding, value=value) if any(padding) else tensor


def part_of(tensor: Tensor, *part: slice) -> Tensor:
    """Return `tensor[part]`, with zeros where the part runs past the tensor's end."""
    return padded(tensor[part], part_shape(tensor.shape, part))


def part_shape(shape: Sequence[int], part: Sequence[slice]) -> list[int]:
    return [*(span.stop - span.start for span in part), *shape[len(part) :]]


def map_rows(weight: Weight, function: Callable[[Tensor], Tensor]) -> Weight:
    """Apply a function that selects or pads rows."""
    return weight.map(function) if isinstance(weight, QuantizedWeight) else function(weight)


def format_of(weight: Weight) -> str:
    """Describe what weights must have in common to be packed as one."""
    if not isinstance(weight, QuantizedWeight):
        return "floats"
    zeros = "" if weight.zeros is None else " with zeros"
    order = "" if weight.order is None else ", reordered"
    return f"{weight.format} in groups of {weight.group_size}{zeros}{order}"


def can_concatenate(first: Weight, second: Weight) -> bool:
    if format_of(first) != format_of(second):
        return False
    if isinstance(first, QuantizedWeight) and isinstance(second, QuantizedWeight):
        return first.order is None or second.order is None or torch.equal(first.order, second.order)
    return True


def concatenate(weights: Sequence[Weight]) -> Weight:
    """Put weights of one format and one order below each other."""
    return weights[0] if len(weights) == 1 else _join(weights, torch.cat)


def stack(weights: Sequence[Weight]) -> Weight:
    """Stack weights of one format. Those with an order may differ in their columns, and get as many as the widest."""
    stacked = _join(weights, _stack_padded)
    orders = [weight.order for weight in weights if isinstance(weight, QuantizedWeight) and weight.order is not None]
    if isinstance(stacked, QuantizedWeight) and orders:
        return replace(stacked, order=_stack_padded(orders, NO_INPUT))
    return stacked


def _join(weights: Sequence[Weight], join: Callable[[list[Tensor]], Tensor]) -> Weight:
    quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if not quantized:
        return join([weight for weight in weights if isinstance(weight, Tensor)])
    zeros = [weight.zeros for weight in quantized if weight.zeros is not None]
    return replace(
        quantized[0],
        codes=join([weight.codes for weight in quantized]),
        scales=join([weight.scales for weight in quantized]),
        zeros=join(zeros) if zeros else None,
    )


def _stack_padded(tensors: list[Tensor], value: int = 0) -> Tensor:
    width = max(tensor.shape[-1] for tensor in tensors)
    return torch.stack([padded(tensor, [*tensor.shape[:-1], width], value) for tensor in tensors])
