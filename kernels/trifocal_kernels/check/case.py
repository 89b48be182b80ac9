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
from trifocal_kernels.quantization import NO_INPUT, QuantizedWeight, Weight, WeightFormat, pack_nibbles, quantize_int8
from trifocal_kernels.reference import Kernels

EPSILON = 1e-6
QUANTIZED_PRECISION = 2**-14  # beside weights of integers, a CPU's activations are int16


class Inputs:
    """Draws the same values for every backend: those that `dtype` can hold exactly."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self.kernels = kernels
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self._draw(shape, scale).to(self.kernels.device, self.kernels.activation_dtype)

    def weight(self, *shape: int, format: WeightFormat | None = None, scale: float = 1.0) -> Weight:
        """Return a weight, or a stack of them, with values of about this size."""
        if format is None:
            return self.floats(*shape, scale=scale)
        if format == WeightFormat.INT8:
            return quantize_int8(self._draw(shape, scale), self.dtype)
        return self.quantized(*shape, format=format, scale=scale)

    def quantized(
        self,
        *shape: int,
        format: WeightFormat,
        scale: float = 1.0,
        group_size: int = 32,
        has_zeros: bool = True,
        has_order: bool = False,
    ) -> QuantizedWeight:
        """Return a weight of random codes. With an order, it has a group's worth of padding among its columns."""
        *rows, inputs = shape
        columns = inputs + group_size if has_order else inputs
        groups = -(-columns // group_size)

        def between(low: int, high: int, width: int) -> Tensor:
            return torch.randint(low, high, (*rows, width), generator=self.generator)

        zeros = None
        if format == WeightFormat.INT4:
            codes = pack_nibbles(between(0, 16, columns).byte())
            zeros = between(0, 16, groups).char()
            usual_code = 6
        elif format == WeightFormat.FP8:
            codes = self._draw((*rows, columns), 120).clamp(-448, 448).to(torch.float8_e4m3fn)
            usual_code = 120
        else:
            codes = between(-128, 128, columns).char()
            zeros = between(-128, 128, groups).char() if has_zeros else None
            usual_code = 100
        scales = (between(50, 150, groups) / 100 * scale / usual_code).to(self.dtype)
        order = None
        if has_order:
            order = torch.rand(*rows[:-1], columns, generator=self.generator).argsort().int()
            order[order >= inputs] = NO_INPUT
        return QuantizedWeight(codes, scales, zeros, group_size, inputs, order)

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

    def linear(
        self, outputs: int, depth: int, activation: Activation = Activation.NONE, format: WeightFormat | None = None
    ) -> Linear:
        """Return a layer whose outputs are half as large as its inputs."""
        return self.kernels.pack(self.weight(outputs, depth, format=format, scale=0.5 / depth**0.5), None, activation)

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
