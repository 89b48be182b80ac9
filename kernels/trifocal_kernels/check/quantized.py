"""The cases of one format of quantised weights."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trifocal_kernels.check.case import QUANTIZED_PRECISION, Case, Inputs, has_own_fusion
from trifocal_kernels.operands import Activation, ForwardContext
from trifocal_kernels.quantization import WeightFormat
from trifocal_kernels.reference import Kernels

_DEPTH = 600
_GROUPINGS: dict[str, dict[str, Any]] = {
    "groups of 128": {"group_size": 128, "has_zeros": False},
    "one group": {"group_size": _DEPTH},
    "scattered groups of 16": {"group_size": 16, "has_order": True},
}


def quantized_cases(kernels: Kernels, format: WeightFormat) -> Iterator[Case]:
    activation_precision = torch.finfo(kernels.activation_dtype).eps
    precision = max(QUANTIZED_PRECISION, activation_precision)
    sizes = [(rows, 172, _DEPTH) for rows in (1, 2, 29, 70)]
    if kernels.name == "triton":  # split columns in each tile that has them, and a second band of the largest tile
        sizes += [(rows, 176, 4208) for rows in (1, 29)] + [(1100, 4000, 304)]
    for size in sizes:
        yield Case(f"{format} product, {size}", partial(_product, format, *size), precision)

    if format == WeightFormat.INT8:
        yield Case("int8 lookup", _embedding, activation_precision)
    else:
        for name, grouping in _GROUPINGS.items():
            for rows in 1, 29:
                yield Case(
                    f"{format} product, {name}, {rows} rows", partial(_grouped, format, grouping, rows), precision
                )
    if has_own_fusion(kernels):
        yield Case(f"fused {format} products", partial(_fused, format), precision)


def _embedding(kernels: Kernels, inputs: Inputs) -> Tensor:
    table = kernels.pack(inputs.weight(70, 25, format=WeightFormat.INT8))
    return kernels.embedding(table, inputs.integers(torch.arange(70).flip(0)))


def _product(format: WeightFormat, rows: int, outputs: int, depth: int, kernels: Kernels, inputs: Inputs) -> Tensor:
    weight = inputs.weight(outputs, depth, format=format, scale=0.1)
    layer = kernels.pack(weight, inputs.floats(outputs), Activation.GATED_SILU)
    return kernels.linear(inputs.floats(rows, depth), layer, inputs.norm(depth))


def _grouped(format: WeightFormat, grouping: dict[str, Any], rows: int, kernels: Kernels, inputs: Inputs) -> Tensor:
    layer = kernels.pack(inputs.quantized(75, _DEPTH, format=format, scale=0.1, **grouping))
    return kernels.linear(inputs.floats(rows, _DEPTH), layer, residual=inputs.floats(rows, layer.outputs))


def _fused(format: WeightFormat, kernels: Kernels, inputs: Inputs) -> Tensor:
    width = 48
    norm = inputs.norm(width)
    gate_up = inputs.linear(160, width, Activation.GATED_SILU, format)
    down = inputs.linear(width, gate_up.outputs, format=format)

    def chain(kernels: Kernels, x: Tensor, context: ForwardContext) -> Tensor:
        return kernels.linear(kernels.linear(x, gate_up, norm), down, residual=x)

    return kernels.fuse(chain, width)(inputs.floats(5, width, scale=0.1), inputs.context())
