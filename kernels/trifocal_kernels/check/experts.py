"""The cases of a mixture of experts."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from trifocal_kernels.check.case import INT8_PRECISION, Case, Inputs, has_own_fusion
from trifocal_kernels.operands import Activation, Experts, ForwardContext, Linear
from trifocal_kernels.quantization import quantize_int8
from trifocal_kernels.reference import Kernels

_HIDDEN = 80
_WIDTH = 48


@dataclass(frozen=True)
class ExpertsShape:
    """The routing of a model's layers. The cases' experts are far smaller than its own."""

    count: int
    active: int


def expert_cases(kernels: Kernels, shape: ExpertsShape, int8: bool) -> Iterator[Case]:
    activation_precision = torch.finfo(kernels.activation_dtype).eps
    yield Case("sigmoid gate of whole rows", _gate_of_rows, activation_precision)
    precision = max(INT8_PRECISION, activation_precision) if int8 else kernels.product_precision
    kind = "int8 experts" if int8 else "experts"
    row_counts = [1, 5, 70]
    if kernels.name == "triton":  # its larger tiles are chosen by how many rows an expert has on average
        row_counts += [mean * shape.count // shape.active for mean in (20, 50)]
    for rows in row_counts:
        yield Case(f"{kind}, {rows} rows, {shape}", partial(_mix, shape, int8, rows), precision)
    if has_own_fusion(kernels):
        yield Case(f"fused {kind}, {shape}", partial(_fused, shape, int8), precision)


def random_experts(
    shape: ExpertsShape, int8: bool, inputs: Inputs, hidden: int = _HIDDEN, width: int = _WIDTH
) -> Experts:
    def stack(outputs: int, depth: int, activation: Activation) -> Linear:
        weights = inputs.floats(shape.count, outputs, depth, scale=depth**-0.5)
        if not int8:
            return inputs.kernels.pack_stack(weights, activation)
        codes, scales = quantize_int8(weights, inputs.dtype)
        return inputs.kernels.pack_stack(codes, activation, scales)

    gate_up = stack(2 * width, hidden, Activation.GATED_SILU)
    return Experts(gate_up, stack(hidden, width, Activation.NONE), shape.count, shape.active)


def _gate_of_rows(kernels: Kernels, inputs: Inputs) -> Tensor:
    x = inputs.floats(3, 1040)
    kernels.sigmoid_gate(x, inputs.floats(3, 1, scale=3))
    return x


def _mix(shape: ExpertsShape, int8: bool, rows: int, kernels: Kernels, inputs: Inputs) -> Tensor:
    """Route with ties, and with one expert that every row chooses. Run with and without a residual."""
    experts = random_experts(shape, int8, inputs)
    x = inputs.floats(rows, _HIDDEN)
    logits = (2 * inputs.floats(rows, shape.count)).round() / 2
    logits[:, 1] = 4
    residual = inputs.floats(rows, _HIDDEN, scale=0.1)
    return torch.cat([kernels.mix_experts(x, logits, experts), kernels.mix_experts(x, logits, experts, residual)])


def _fused(shape: ExpertsShape, int8: bool, kernels: Kernels, inputs: Inputs) -> Tensor:
    """Every expert is chosen, so that the router's rounding cannot change which."""
    norm = inputs.norm(_HIDDEN)
    router = inputs.linear(shape.active, _HIDDEN, int8)
    to_gate = inputs.linear(1, _HIDDEN, int8)
    experts = random_experts(ExpertsShape(shape.active, shape.active), int8, inputs)

    def chain(kernels: Kernels, x: Tensor, context: ForwardContext) -> Tensor:
        normed = kernels.normalize(x, norm)
        logits = kernels.linear(normed, router)
        kernels.sigmoid_gate(normed, kernels.linear(normed, to_gate))
        return kernels.mix_experts(normed, logits, experts, residual=x)

    return kernels.fuse(chain, _HIDDEN)(inputs.floats(5, _HIDDEN, scale=0.1), inputs.context())
