"""What the kernels work on, apart from plain tensors. Every backend takes the same types."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


class Activation(IntEnum):
    NONE = 0
    GELU = 1
    GELU_TANH = 2
    QUICK_GELU = 3
    GATED_SILU = 4  # the weight's first half is the gate, so the output is half as wide as the weight


def quantized(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """An [outputs, inputs] weight as int8, and for each output a scale that `dtype` holds exactly."""
    scale = (weight.abs().amax(1).float() / 127).clamp(min=2**-24).to(dtype)
    parts = [
        (rows / factors[:, None].float()).round_().clamp_(-127, 127).to(torch.int8)
        for rows, factors in zip(weight.split(4096), scale.split(4096), strict=True)  # so that no float32 copy is whole
    ]
    return torch.cat(parts), scale


@dataclass(frozen=True)
class Linear:
    """A weight in the layout of the backend that packed it."""

    weight: Any
    bias: Any
    activation: Activation
    inputs: int
    outputs: int
    scale: Any = None  # of each output, applied before the bias

    @property
    def flops_per_row(self) -> int:
        return 2 * self.inputs * self.outputs * (2 if self.activation == Activation.GATED_SILU else 1)


@dataclass(frozen=True)
class Norm:
    """LayerNorm if it has a bias, RMSNorm if not."""

    weight: Tensor  # [width]
    bias: Tensor | None
    epsilon: float


@dataclass(frozen=True)
class HeadNorm:
    """An RMSNorm of each query head and each key head, before they are rotated."""

    weights: Tensor  # [2, head_dim]: for queries, for keys
    epsilon: float


@dataclass(frozen=True)
class Layer:
    """Of a decoder. Its norms have one epsilon."""

    attention_norm: Norm
    qkv: Linear
    head_norm: HeadNorm | None
    output: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.qkv, self.output, self.gate_up, self.down


@dataclass(frozen=True)
class Rotation:
    """Rotary angles: dimensions `i` and `i + head_dim / 2` turn by `positions[axes[i]] * frequencies[i]`."""

    positions: Tensor  # [3, tokens], int32
    frequencies: Tensor  # [head_dim / 2], float32
    axes: Tensor  # [head_dim / 2], int32

    @cached_property
    def cos_sin(self) -> Tensor:  # [tokens, 2, head_dim / 2]
        # The product is float32, as in transformers. Taking its cosine in float64 makes the
        # rounded result independent of where in the tensor it stands.
        angles = (self.positions[self.axes].T * self.frequencies).double()
        return torch.stack([angles.cos(), angles.sin()], dim=1).float().contiguous()


@dataclass(frozen=True)
class KvCache:
    """One layer's keys and values. Pages are the first dimension; the layout in a page is the backend's own."""

    keys: Tensor
    values: Tensor
    page_size: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class Stack:
    """A decoder's layers, which are all of one shape, and their caches."""

    layers: list[Layer]
    caches: list[KvCache]


@dataclass(frozen=True)
class AttentionMetadata:
    """Which keys each query sees. Under `causal`, a sequence's queries are its last tokens."""

    query_starts: Tensor  # [sequences + 1], int32
    key_counts: Tensor  # [sequences], int32
    page_table: Tensor  # [sequences, pages], int32
    max_queries: int
    causal: bool


@dataclass(frozen=True)
class Places:
    """Where a step's tokens stand, which is the same for every layer."""

    rotation: Rotation
    slots: Tensor  # [tokens], in the cache
    sequences: AttentionMetadata
