"""A linear layer between its reading and its packing, when it can still be cut, and joined with others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trifocal_kernels.operands import Activation, Linear, LoraFactors
from trifocal_kernels.quantization import QuantizedWeight, Weight
from trifocal_kernels.reference import Kernels
from trifocal_models.layers.projection import Projection
from trifocal_models.loading.parts import can_concatenate, concatenate, map_rows


@dataclass(frozen=True)
class Matrix:
    weight: Weight  # [outputs, inputs]
    bias: Tensor | None = None  # [outputs]
    adapters: Sequence[Sequence[LoraFactors]] = ()  # each adapter's changes
    scale: Tensor | None = None  # [outputs], as `Kernels.pack` takes it

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    def select(self, rows: Tensor) -> "Matrix":
        """Return the layer of some of the outputs, which are given in rising order."""
        adapters = [[own for factors in adapter for own in select_factors(factors, rows)] for adapter in self.adapters]
        bias = None if self.bias is None else self.bias[rows]
        return Matrix(map_rows(self.weight, lambda tensor: tensor[rows]), bias, adapters)

    def scaled(self, scale: Tensor) -> "Matrix":
        """Return the layer whose result is multiplied by [outputs] values. No weight is rounded again."""
        bias = None if self.bias is None else self.bias.float() * scale  # the kernels add the bias after they scale
        adapters = [[_scale_factors(factors, scale) for factors in adapter] for adapter in self.adapters]
        if isinstance(self.weight, QuantizedWeight):
            return Matrix(replace(self.weight, scales=self.weight.scales.float() * scale[:, None]), bias, adapters)
        return Matrix(self.weight, bias, adapters, scale)


def select_factors(factors: LoraFactors, rows: Tensor) -> list[LoraFactors]:
    """Return an adapter's change to these outputs, which are in rising order, if it has any."""
    in_run = rows - factors.first_output
    (places,) = torch.where((in_run >= 0) & (in_run < len(factors.up)))
    return [factors._replace(up=factors.up[in_run[places]], first_output=int(places[0]))] if len(places) else []


def _scale_factors(factors: LoraFactors, scale: Tensor) -> LoraFactors:
    own = scale[factors.first_output :][: len(factors.up), None]
    return factors._replace(up=factors.up.to(scale.device, torch.float32) * own)


def pack_projection(kernels: Kernels, matrices: Sequence[Matrix], activation: Activation) -> Projection:
    """Make one layer of several with the same inputs. Neighbours whose weights allow it share one product."""
    runs = [[matrices[0]]]
    for matrix in matrices[1:]:
        if can_concatenate(runs[-1][-1].weight, matrix.weight):
            runs[-1].append(matrix)
        else:
            runs.append([matrix])

    adapters: list[list[LoraFactors]] = [[] for _ in matrices[0].adapters]
    outputs = 0
    for matrix in matrices:
        for adapter, changes in zip(adapters, matrix.adapters, strict=True):
            adapter += [factors._replace(first_output=outputs + factors.first_output) for factors in changes]
        outputs += matrix.outputs
    lora = kernels.pack_lora(adapters, matrices[0].weight.shape[1], outputs) if any(adapters) else None

    nbytes = sum(weight_bytes(matrix.weight, kernels.dtype) for matrix in matrices)
    if len(runs) == 1 and lora is None:
        return Projection((_pack(kernels, matrices, activation),), nbytes)
    return Projection(tuple(_pack(kernels, run, Activation.NONE) for run in runs), nbytes, lora, activation)


def weight_bytes(weight: Weight, dtype: torch.dtype) -> int:
    return weight.nbytes if isinstance(weight, QuantizedWeight) else weight.numel() * dtype.itemsize


def _pack(kernels: Kernels, matrices: Sequence[Matrix], activation: Activation) -> Linear:
    biases = [matrix.bias.float() for matrix in matrices if matrix.bias is not None]
    scales = [matrix.scale for matrix in matrices if matrix.scale is not None]
    weight = concatenate([matrix.weight for matrix in matrices])
    return kernels.pack(
        weight, torch.cat(biases) if biases else None, activation, torch.cat(scales) if scales else None
    )
