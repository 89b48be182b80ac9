"""The cases of a mixture of experts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from trifocal_kernels.check.case import QUANTIZED_PRECISION, Case, Inputs, has_own_fusion
from trifocal_kernels.operands import Activation, Experts, ForwardContext, Linear
from trifocal_kernels.quantization import WeightFormat
from trifocal_kernels.reference import Kernels

_HIDDEN = 80
_WIDTH = 48


@dataclass(frozen=True)
class ExpertsShape:
    """The routing of a model's layers. The cases' experts are far smaller than its own."""

    count: int
    active: int
    format: WeightFormat | None = None  # of their weights, unless those are floats
    down_format: WeightFormat | None = None  # if their second layer has another


def expert_cases(kernels: Kernels, shape: ExpertsShape) -> Iterator[Case]:
    activation_precision = torch.finfo(kernels.activation_dtype).eps
    yield Case("sigmoid gate of whole rows", _gate_of_rows, activation_precision)
    precision = max(QUANTIZED_PRECISION, activation_precision) if shape.format else kernels.product_precision
    row_counts = [1, 5, 70]
    if kernels.name == "triton":  # its larger tiles are chosen by how many rows an expert has on average
        row_counts += [mean * shape.count // shape.active for mean in (20, 50)]
    for rows in row_counts:
        yield Case(f"experts, {rows} rows, {shape}", partial(_mix, shape, rows), precision)
    if has_own_fusion(kernels):
        yield Case(f"fused experts, {shape}", partial(_fused, shape), precision)


def random_experts(shape: ExpertsShape, inputs: Inputs, hidden: int = _HIDDEN, width: int = _WIDTH) -> Experts:
    def stack(outputs: int, depth: int, activation: Activation, format: WeightFormat | None) -> Linear:
        weights = inputs.weight(shape.count, outputs, depth, format=format, scale=depth**-0.5)
        return inputs.kernels.pack_stack(weights, activation)

    gate_up = stack(2 * width, hidden, Activation.GATED_SILU, shape.format)
    down = stack(hidden, width, Activation.NONE, shape.down_format or shape.format)
    return Experts(gate_up, down, shape.count, shape.active)


def _gate_of_rows(kernels: Kernels, inputs: Inputs) -> Tensor:
    x = inputs.floats(3, 1040)
    kernels.sigmoid_gate(x, inputs.floats(3, 1, scale=3))
    return x


def _mix(shape: ExpertsShape, rows: int, kernels: Kernels, inputs: Inputs) -> Tensor:
    """Route with ties, and with one expert that every row chooses. Run with and without a residual."""
    experts = random_experts(shape, inputs)
    x = inputs.floats(rows, _HIDDEN)
    logits = (2 * inputs.floats(rows, shape.count)).round() / 2
    logits[:, 1] = 4
    residual = inputs.floats(rows, _HIDDEN, scale=0.1)
    return torch.cat([kernels.mix_experts(x, logits, experts), kernels.mix_experts(x, logits, experts, residual)])


def _fused(shape: ExpertsShape, kernels: Kernels, inputs: Inputs) -> Tensor:
    """Every expert is chosen, so that the router's rounding cannot change which."""
    norm = inputs.norm(_HIDDEN)
    router = inputs.linear(shape.active, _HIDDEN)
    to_gate = inputs.linear(1, _HIDDEN)
    experts = random_experts(replace(shape, count=shape.active), inputs)

    def chain(kernels: Kernels, x: Tensor, context: ForwardContext) -> Tensor:
        normed = kernels.normalize(x, norm)
        logits = kernels.linear(normed, router)
        kernels.sigmoid_gate(normed, kernels.linear(normed, to_gate))
        return kernels.mix_experts(normed, logits, experts, residual=x)

    return kernels.fuse(chain, _HIDDEN)(inputs.floats(5, _HIDDEN, scale=0.1), inputs.context())
