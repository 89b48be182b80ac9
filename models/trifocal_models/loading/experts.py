"""Reads a layer's experts, which checkpoints store in three ways."""

from typing import NamedTuple

import torch
from torch import Tensor

from trifocal_models.loading.weights import Weights, padded


class ExpertStacks(NamedTuple):
    gate_up: Tensor  # [experts, 2 * width, hidden], the gates first
    down: Tensor  # [experts, hidden, width]


def read_experts(weights: Weights, name: str, count: int, hidden: int, width: int) -> ExpertStacks:
    """Read this rank's part of each expert's width, padded with zeros to equal shares."""
    if f"{name}.gate_up_proj" in weights:
        return _read_fused(weights, name, count, hidden, width)
    own = weights.ranks.share(width)
    whole = slice(0, hidden)
    gates_and_ups = []
    downs = []
    for expert in range(count):
        for projection in "gate_proj", "up_proj":
            stored = f"{name}.{expert}.{projection}.weight"
            gates_and_ups.append(weights.tensor(stored, width, hidden, part=(own, whole)))
        downs.append(weights.tensor(f"{name}.{expert}.down_proj.weight", hidden, width, part=(whole, own)))
    return ExpertStacks(torch.cat(gates_and_ups).view(count, -1, hidden), torch.stack(downs))


def _read_fused(weights: Weights, name: str, count: int, hidden: int, width: int) -> ExpertStacks:
    """Read two tensors that hold all the experts. Qwen3-VL's published ones are transposed, as only the shapes say."""
    shapes = {f"{name}.gate_up_proj": (2 * width, hidden), f"{name}.down_proj": (hidden, width)}
    # One of the two may be square, but never both.
    is_transposed = any(
        outputs != inputs and weights.stored_shape(stored) == (count, inputs, outputs)
        for stored, (outputs, inputs) in shapes.items()
    )
    if is_transposed:
        gate_up, down = (weights.tensor(stored, count, *reversed(shape)).mT for stored, shape in shapes.items())
    else:
        gate_up, down = (weights.tensor(stored, count, *shape) for stored, shape in shapes.items())

    own = weights.ranks.share(width)
    own_width = own.stop - own.start
    halves = [padded(half[:, own], [count, own_width, hidden]) for half in gate_up.chunk(2, dim=1)]
    return ExpertStacks(torch.cat(halves, dim=1), padded(down[:, :, own], [count, hidden, own_width]).contiguous())
