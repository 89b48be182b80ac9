"""The cases of the steps that come between a product and its activation, in the layers that have any."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum
from functools import partial

import torch
from torch import Tensor

from trifocal_kernels.check.case import Case, Inputs, has_own_fusion
from trifocal_kernels.operands import NO_ADAPTER, Activation, ForwardContext, Lora, LoraFactors
from trifocal_kernels.reference import Kernels

_INPUTS = 75
_OUTPUTS = 172
# For each adapter, the rank, first output and last output of each of its runs.
_RUNS = [[(8, 0, 96), (8, 96, 130), (4, 130, 172)], [], [(19, 37, 140)], [(70, 0, 172)]]


class ProjectionStep(Enum):
    CONCATENATE = "concatenate"  # the results of parts whose weights differ in format
    ADD_LORA = "add_lora"


def projection_cases(kernels: Kernels, step: ProjectionStep) -> Iterator[Case]:
    precision = max(kernels.product_precision, torch.finfo(kernels.activation_dtype).eps)
    if step == ProjectionStep.CONCATENATE:
        yield Case("products side by side", _side_by_side, precision)
        return
    for activation in Activation:
        yield Case(f"activation alone, {activation.name}", partial(_activate, activation), precision)
    row_counts = [1, 7, 150]
    if kernels.name == "triton":  # which has another tile for prompts
        row_counts.append(300)
    for rows in row_counts:
        yield Case(f"adapters, {rows} rows", partial(_add_lora, rows), precision)
    if has_own_fusion(kernels):
        yield Case("fused adapters", _fused, precision)


def random_lora(inputs: Inputs) -> Lora:
    def factors(rank: int, start: int, stop: int) -> LoraFactors:
        down = inputs.floats(rank, _INPUTS, scale=_INPUTS**-0.5)
        return LoraFactors(down, inputs.floats(stop - start, rank), scale=rank**-0.5, first_output=start)

    return inputs.kernels.pack_lora([[factors(*run) for run in runs] for runs in _RUNS], _INPUTS, _OUTPUTS)


def _side_by_side(kernels: Kernels, inputs: Inputs) -> Tensor:
    parts = [inputs.linear(outputs, _INPUTS) for outputs in (96, 3, 73)]
    down = inputs.linear(_INPUTS, _OUTPUTS // 2)

    def chain(kernels: Kernels, x: Tensor, context: ForwardContext) -> Tensor:
        y = kernels.concatenate([kernels.linear(kernels.normalize(x, norm), part) for part in parts])
        return kernels.linear(kernels.activate(y, Activation.GATED_SILU), down, residual=x)

    norm = inputs.norm(_INPUTS)
    return kernels.fuse(chain, _INPUTS)(inputs.floats(5, _INPUTS, scale=0.1), inputs.context())


def _activate(activation: Activation, kernels: Kernels, inputs: Inputs) -> Tensor:
    return kernels.activate(inputs.floats(3, _OUTPUTS), activation)


def _add_lora(rows: int, kernels: Kernels, inputs: Inputs) -> Tensor:
    """The first rows are as in a decode step, and those after 50, if there are any, are two prompts."""
    adapters = torch.arange(1, rows + 1) % (len(_RUNS) + 1) + NO_ADAPTER
    adapters[50:120] = 0
    adapters[120:] = 3
    y = inputs.floats(rows, _OUTPUTS, scale=0.1)
    kernels.add_lora(y, inputs.floats(rows, _INPUTS), random_lora(inputs), inputs.integers(adapters))
    return y


def _fused(kernels: Kernels, inputs: Inputs) -> Tensor:
    norm = inputs.norm(_INPUTS)
    gate_up = inputs.linear(_OUTPUTS, _INPUTS)
    lora = random_lora(inputs)
    down = inputs.linear(_INPUTS, _OUTPUTS // 2)

    def chain(kernels: Kernels, x: Tensor, context: ForwardContext) -> Tensor:
        normed = kernels.normalize(x, norm)
        y = kernels.linear(normed, gate_up)
        if context.adapters is not None:
            kernels.add_lora(y, normed, lora, context.adapters)
        return kernels.linear(kernels.activate(y, Activation.GATED_SILU), down, residual=x)

    fused = kernels.fuse(chain, _INPUTS)
    plain = inputs.context()
    adapted = replace(plain, adapters=inputs.integers([2, NO_ADAPTER, 0, 0, 3]))
    return torch.cat([fused(inputs.floats(5, _INPUTS, scale=0.1), context) for context in (plain, adapted)])
