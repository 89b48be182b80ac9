"""Reads a layer's experts, which checkpoints store in three ways."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from trifocal_kernels.quantization import QuantizedWeight, Weight
from trifocal_models.loading.checkpoint import CheckpointError
from trifocal_models.loading.parts import can_concatenate, concatenate, format_of, map_rows, part_of, stack
from trifocal_models.loading.quantized import fp8
from trifocal_models.loading.quantized.stored import with_order
from trifocal_models.loading.weights import Weights

_ONE_FORMAT = "a layer's experts must be quantised alike"


class ExpertStacks(NamedTuple):
    gate_up: Weight  # [experts, 2 * width, hidden], the gates first
    down: Weight  # [experts, hidden, width]


def read_experts(weights: Weights, name: str, count: int, hidden: int, width: int) -> ExpertStacks:
    """Read this rank's part of each expert's width, padded with zeros to equal shares."""
    if f"{name}.gate_up_proj" in weights:
        return _read_fused(weights, name, count, hidden, width)
    own = weights.ranks.share(width)
    whole = slice(0, hidden)

    def read(layer: str, outputs: int, inputs: int, rows: slice, columns: slice) -> Weight:
        weights.skip_bias_of_zeros(layer)
        return weights.weight(layer, outputs, inputs, rows, columns)

    def read_gate_up(expert: int) -> Weight:
        gate, up = (read(f"{name}.{expert}.{half}_proj", width, hidden, own, whole) for half in ("gate", "up"))
        if not can_concatenate(gate, up):
            raise CheckpointError(f"{name}.{expert} quantises its gate_proj and up_proj differently: {_ONE_FORMAT}")
        return concatenate([gate, up])

    gate_up = _stack(name, [read_gate_up(expert) for expert in range(count)])
    downs = [read(f"{name}.{expert}.down_proj", hidden, width, whole, own) for expert in range(count)]
    return ExpertStacks(gate_up, _stack(name, downs))


def _stack(name: str, experts: Sequence[Weight]) -> Weight:
    # With desc_act, GPTQModel gives no order to an expert that calibration has hardly met.
    sizes = [each.group_size for each in experts if isinstance(each, QuantizedWeight) and each.order is not None]
    if sizes:
        experts = [with_order(each, min(sizes)) if isinstance(each, QuantizedWeight) else each for each in experts]
    formats = sorted(set(map(format_of, experts)))
    if len(formats) > 1:
        raise CheckpointError(f"{name} has some experts of {formats[0]} and others of {formats[1]}: {_ONE_FORMAT}")
    return stack(experts)


def _read_fused(weights: Weights, name: str, count: int, hidden: int, width: int) -> ExpertStacks:
    """Read two tensors that hold all the experts. Qwen3-VL's published ones are transposed, as only the shapes say."""
    shapes = {f"{name}.gate_up_proj": (2 * width, hidden), f"{name}.down_proj": (hidden, width)}
    # One of the two may be square, but never both.
    is_transposed = any(
        outputs != inputs and not weights.files.is_meta and weights.files.fits(stored, (count, inputs, outputs))
        for stored, (outputs, inputs) in shapes.items()
    )

    def read(stored: str, columns: slice) -> Weight:
        outputs, inputs = shapes[stored]
        rows = slice(0, outputs)
        if fp8.is_stack(weights.files, weights.quantization, stored):
            shape = count, outputs, inputs
            experts = fp8.read_stack(weights.files, weights.quantization, stored, shape, is_transposed)
            return stack([expert.part(rows, columns) for expert in experts])
        if is_transposed:
            floats = weights.tensor(stored, count, inputs, outputs).mT
        else:
            floats = weights.tensor(stored, count, outputs, inputs)
        return weights.rounded(stored, part_of(floats, slice(0, count), rows, columns))

    own = weights.ranks.share(width)

    def own_rows(tensor: torch.Tensor) -> torch.Tensor:
        return torch.cat([part_of(half, slice(0, count), own) for half in tensor.chunk(2, dim=1)], dim=1)

    gate_up = map_rows(read(f"{name}.gate_up_proj", slice(0, hidden)), own_rows)
    return ExpertStacks(gate_up, read(f"{name}.down_proj", own))
