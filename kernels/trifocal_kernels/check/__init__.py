"""Compares a backend with the float32 reference on seeded inputs. It runs at every start, and in the tests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from trifocal_kernels.check.attention import AttentionShape, attention_cases
from trifocal_kernels.check.case import Case, Inputs
from trifocal_kernels.check.delta import delta_cases
from trifocal_kernels.check.experts import ExpertsShape, expert_cases
from trifocal_kernels.check.projections import ProjectionStep, projection_cases
from trifocal_kernels.check.quantized import quantized_cases
from trifocal_kernels.operands import Activation, DeltaShape
from trifocal_kernels.quantization import WeightFormat
from trifocal_kernels.reference import Kernels

__all__ = ["AttentionShape", "Case", "DeltaShape", "ExpertsShape", "LayerShape", "ProjectionStep"]

# What a model needs besides the kernels that all models do.
LayerShape: TypeAlias = AttentionShape | DeltaShape | ExpertsShape | WeightFormat | ProjectionStep


@dataclass(frozen=True)
class Comparison:
    kernel: str
    error: float  # the largest difference, as a share of the largest expected value
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def compare_with_reference(kernels: Kernels, shapes: Sequence[LayerShape]) -> Iterator[Comparison]:
    for case in cases(kernels, shapes):
        yield compare(kernels, case)


def run_case(kernels: Kernels, case: Case) -> Tensor:
    return case.run(kernels, Inputs(kernels, kernels.dtype))


def compare(kernels: Kernels, case: Case) -> Comparison:
    """Run a case, which also compiles its kernels, and say how far the backend is from the reference."""
    reference = Kernels(kernels.device, torch.float32)
    actual = run_case(kernels, case).float()
    expected = case.run(reference, Inputs(reference, kernels.dtype))
    error = (actual - expected).abs().max() / expected.abs().max()
    return Comparison(case.name, error.item(), tolerance=max(2e-5, 3 * case.precision))


def cases(kernels: Kernels, shapes: Sequence[LayerShape]) -> Iterator[Case]:
    """List the cases that cover a backend, with layers of these shapes."""
    activation_precision = torch.finfo(kernels.activation_dtype).eps
    # A GPU compiles for each of these kinds of width, and a start need not run the tower that has one.
    for width in 1280, 2100, 3200:
        yield Case(f"RMSNorm, {width} wide", partial(_norm, width, False), activation_precision)
    yield Case("LayerNorm", partial(_norm, 2100, True), activation_precision)
    yield Case("gated activation", _gated_activation, activation_precision)
    yield Case("lookup", _embedding, kernels.product_precision)
    for width in 50, 8300, 8301:
        yield Case(f"cutoff, {width} wide", partial(_cutoff, width), activation_precision)
    yield Case("log-softmax", _log_softmax, torch.finfo(torch.float32).eps)
    yield Case("penalties", _penalize, torch.finfo(torch.float32).eps)
    yield Case("grammar masks", _mask_logits, torch.finfo(torch.float32).eps)

    for activation in Activation:
        row_counts = [1, 2, 3, 4, 5, 7, 29] if activation == Activation.NONE else [1, 29]  # each has its own tile
        for rows in row_counts:
            name = f"linear, {activation.name}, {rows} rows"
            yield Case(name, partial(_linear, activation, rows), kernels.product_precision)

    for shape in shapes:
        match shape:
            case AttentionShape():
                yield from attention_cases(kernels, shape)
            case DeltaShape():
                yield from delta_cases(kernels, shape)
            case ExpertsShape():
                yield from expert_cases(kernels, shape)
            case WeightFormat():
                yield from quantized_cases(kernels, shape)
            case ProjectionStep():
                yield from projection_cases(kernels, shape)


def _norm(width: int, has_bias: bool, kernels: Kernels, inputs: Inputs) -> Tensor:
    norm = inputs.norm(width, has_bias)
    return kernels.normalize(inputs.floats(5, width), norm)


def _gated_activation(kernels: Kernels, inputs: Inputs) -> Tensor:
    return kernels.activate(inputs.floats(3, 2 * 1040), Activation.GATED_SILU)


def _embedding(kernels: Kernels, inputs: Inputs) -> Tensor:
    table = kernels.pack(inputs.floats(70, 25))
    return kernels.embedding(table, inputs.integers(torch.arange(70).flip(0)))


def _cutoff(width: int, kernels: Kernels, inputs: Inputs) -> Tensor:
    scores = inputs.floats(4, width).float()
    targets = torch.tensor([0.5, 40.0, 8200.0, 9000.0], device=kernels.device)
    uneven = inputs.integers(torch.randint(3, scores.shape, generator=inputs.generator)).float()  # whose sums are exact
    cutoffs = [kernels.cutoff(scores, weights, targets) for weights in (torch.ones_like(scores), uneven)]
    return torch.cat([scores >= cutoff[:, None] for cutoff in cutoffs]).float()


def _log_softmax(kernels: Kernels, inputs: Inputs) -> Tensor:
    logits = inputs.floats(3, 2101, scale=4).float()
    logits[1, ::2] = -torch.inf
    return kernels.log_softmax(logits).nan_to_num(neginf=-10)


def _penalize(kernels: Kernels, inputs: Inputs) -> Tensor:
    logits = inputs.floats(4, 2100).float()
    tallies = inputs.integers(torch.randint(4, (5, 2100), generator=inputs.generator)).short()
    penalties = torch.tensor([[1.3, 0.0, 0.0], [1.0, 0.5, -0.25], [0.8, -0.1, 2.0]], device=kernels.device)
    kernels.penalize(logits, tallies, inputs.integers([[0, 4], [1, 0], [3, 2]]), penalties)
    return logits


def _mask_logits(kernels: Kernels, inputs: Inputs) -> Tensor:
    logits = inputs.floats(4, 2100).float()
    allowed = inputs.integers(torch.randint(256, (2, 264), generator=inputs.generator)).byte()
    kernels.mask_logits(logits, inputs.integers([1, 3]), allowed)
    return logits.nan_to_num(neginf=-10)


def _linear(activation: Activation, rows: int, kernels: Kernels, inputs: Inputs) -> Tensor:
    is_scaled = activation in (Activation.NONE, Activation.GATED_SILU) and rows > 1
    scale = inputs.floats(172) if is_scaled else None
    layer = kernels.pack(inputs.floats(172, 75, scale=0.1), inputs.floats(172), activation, scale)
    norm = inputs.norm(75, has_bias=activation != Activation.GATED_SILU)
    return kernels.linear(inputs.floats(rows, 75), layer, norm, residual=inputs.floats(rows, layer.outputs))
