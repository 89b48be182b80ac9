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
    GATED_SILU = 4  # SwiGLU. The weight's first half is the gate, so the output is half as wide as the weight.


@dataclass(frozen=True)
class Linear:
    """A linear layer, which only the backend that packed it can read.

    The reference and the GPU keep three tensors. The CPU folds the bias and the scale into its `PackedWeight`.
    """

    weight: Any
    activation: Activation
    inputs: int
    outputs: int  # after the activation
    bias: Tensor | None = None
    scale: Tensor | None = None  # of each output, applied before the bias

    @property
    def weight_count(self) -> int:
        halves = 2 if self.activation == Activation.GATED_SILU else 1
        return self.inputs * self.outputs * halves

    @property
    def flops_per_row(self) -> int:
        return 2 * self.weight_count


@dataclass(frozen=True)
class Norm:
    """A LayerNorm if it has a bias, and an RMSNorm if not."""

    weight: Tensor  # [width]
    bias: Tensor | None  # [width]
    epsilon: float


@dataclass(frozen=True)
class QkNorm:
    """An RMSNorm of each query head and each key head, before they are rotated."""

    weights: Tensor  # [2, head_dim]: for queries, for keys
    epsilon: float


@dataclass(frozen=True)
class Rotation:
    """The angles of rotary position embeddings with three axes (M-RoPE). Plain RoPE follows one axis only.

    Dimensions `i` and `i + head_dim / 2` of a head turn by `positions[axes[i]] * frequencies[i]`.
    """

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
    """One layer's paged KV cache. Pages are the first dimension; the layout in a page is the backend's own."""

    keys: Tensor
    values: Tensor
    page_size: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class AttentionMetadata:
    """Tells paged attention which keys each query sees. Under `causal`, a sequence's queries are its last tokens."""

    query_starts: Tensor  # [sequences + 1], int32
    key_counts: Tensor  # [sequences], int32
    page_table: Tensor  # [sequences, pages], int32. vLLM calls it the block table.
    max_queries: int  # in any one sequence
    causal: bool
    decode_count: int = 0  # so many of the first sequences are known to have one query each


@dataclass(frozen=True)
class ForwardContext:
    """What every layer of one forward pass is told about its tokens."""

    rotation: Rotation
    slot_mapping: Tensor  # [tokens], int32: `page * page_size + offset` of each token's key and value
    attention: AttentionMetadata
