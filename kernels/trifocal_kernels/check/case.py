"""One use of a kernel, and the seeded inputs on which a backend and the reference both run it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trifocal_kernels.operands import (
    NO_STATE,
    Activation,
    AttentionMetadata,
    ForwardContext,
    Linear,
    Norm,
    Rotation,
    StateMetadata,
)
from trifocal_kernels.quantization import Int8Weight, quantize_int8
from trifocal_kernels.reference import Kernels

EPSILON = 1e-6
INT8_PRECISION = 2**-14  # beside int8 weights, a CPU's activations are int16


class Inputs:
    """Draws the same values for every backend: those that `dtype` can hold exactly."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self.kernels = kernels
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self._draw(shape, scale).to(self.kernels.device, self.kernels.activation_dtype)

    def int8_weight(self, outputs: int, depth: int, scale: float = 1.0) -> Int8Weight:
        return quantize_int8(self._draw((outputs, depth), scale), self.dtype)

    def _draw(self, shape: tuple[int, ...], scale: float) -> Tensor:
        return (torch.randn(shape, generator=self.generator) * scale).to(self.dtype)

    def integers(self, values: list | Tensor) -> Tensor:
        return torch.as_tensor(values).to(self.kernels.device, torch.int32)

    def norm(self, width: int, has_bias: bool = False) -> Norm:
        if has_bias:
            return Norm(self.floats(width), self.floats(width), EPSILON)
        return Norm(self.floats(width).float(), None, EPSILON)

    def rotation(self, tokens: int, pairs: int) -> Rotation:
        positions = self.integers(torch.randint(5000, (3, tokens), generator=self.generator))
        frequencies = (50.0 ** -(torch.arange(pairs) / pairs)).to(self.kernels.device)
        return Rotation(positions, frequencies, axes=self.integers(torch.arange(pairs) % 3))

    def linear(self, outputs: int, depth: int, int8: bool, activation: Activation = Activation.NONE) -> Linear:
        """Return a layer whose outputs are half as large as its inputs."""
        weight = self.floats(outputs, depth, scale=0.5 / depth**0.5)
        if not int8:
            return self.kernels.pack(weight, None, activation)
        codes, scale = quantize_int8(weight, self.dtype)
        return self.kernels.pack(codes, None, activation, scale)

    def context(self, pairs: int = 1) -> ForwardContext:
        """Return the context of a prompt of five tokens, in page 0 and state 0, for a fused function."""
        indexes = self.integers(torch.arange(5))
        frequencies = torch.ones(pairs, device=self.kernels.device)
        rotation = Rotation(indexes.repeat(3, 1), frequencies, self.integers([0] * pairs))
        starts = self.integers([0, 5])
        attention = AttentionMetadata(starts, self.integers([5]), self.integers([[0]]), max_queries=5, causal=True)
        states = StateMetadata(
            query_starts=starts,
            sources=self.integers([NO_STATE]),
            destinations=self.integers([0]),
            draft_starts=self.integers([0, 0]),
            snapshot_mapping=self.integers([NO_STATE] * 5),
            running_count=0,
        )
        return ForwardContext(rotation, indexes, attention, states)


@dataclass(frozen=True)
class Case:
    """One use of a kernel, which both the backend and the reference can run."""

    name: str
    run: Callable[[Kernels, Inputs], Tensor]
    precision: float  # the coarsest step that the backend rounds to on the way


def has_own_fusion(kernels: Kernels) -> bool:
    return type(kernels).fuse is not Kernels.fuse
