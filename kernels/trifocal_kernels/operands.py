"""What the kernels work on, apart from plain tensors. Every backend takes the same types."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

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

    The reference keeps the weight as it is given. The CPU folds the bias and the scale into its packed form.
    """

    weight: Any
    activation: Activation
    inputs: int
    outputs: int  # after the activation
    bias: Tensor | None = None
    scale: Tensor | None = None  # of each output of a weight of floats, applied before the bias

    @property
    def weight_count(self) -> int:
        halves = 2 if self.activation == Activation.GATED_SILU else 1
        return self.inputs * self.outputs * halves

    @property
    def flops_per_row(self) -> int:
        return 2 * self.weight_count


@dataclass(frozen=True)
class Experts:
    """The SwiGLU MLPs of a mixture of experts. Each layer is a stack, from `Kernels.pack_stack`, with one's sizes."""

    gate_up: Linear
    down: Linear
    count: int
    active: int  # so many are chosen for each token


NO_ADAPTER = -1


class LoraFactors(NamedTuple):
    """One adapter's change to a run of a layer's outputs, to which it adds `x @ down.T @ up.T * scale`."""

    down: Tensor  # [rank, inputs]: PEFT's lora_A
    up: Tensor  # [outputs of the run, rank]: lora_B
    scale: float
    first_output: int


@dataclass(frozen=True)
class Lora:
    """All adapters' changes to one layer, which only the backend that packed them can read."""

    factors: Any
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Norm:
    """A LayerNorm if it has a bias, and an RMSNorm if not.

    An RMSNorm's weight is float32, since some models store it less one, and 16 bits would not hold the sum.
    """

    weight: Tensor  # [width]
    bias: Tensor | None  # [width]
    epsilon: float


@dataclass(frozen=True)
class QkNorm:
    """An RMSNorm of each query head and each key head, before they are rotated."""

    weights: Tensor  # [2, head_dim], float32: for queries, for keys
    epsilon: float


@dataclass(frozen=True)
class Rotation:
    """The angles of rotary position embeddings with three axes (M-RoPE). Plain RoPE follows one axis only.

    Dimensions `i` and `i + pairs` of a head turn by `positions[axes[i]] * frequencies[i]`. With partial rotary there
    are fewer than `head_dim / 2` pairs, and the dimensions from `2 * pairs` on stay as they are.
    """

    positions: Tensor  # [3, tokens], int32
    frequencies: Tensor  # [pairs], float32
    axes: Tensor  # [pairs], int32

    @cached_property
    def cos_sin(self) -> Tensor:  # [tokens, 2, pairs]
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
class DeltaShape:
    """The sizes of a gated DeltaNet. Each key head serves as many consecutive value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the short convolution

    @property
    def channels(self) -> int:
        """The width of the queries, keys and values, which pass through the convolution."""
        return 2 * self.key_heads * self.key_dim + self.output_width

    @property
    def output_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def input_width(self) -> int:
        """Queries, keys and values; the output's gate; then for each value head a write strength, and a time step."""
        return self.channels + self.output_width + 2 * self.value_heads

    @property
    def state_values(self) -> int:
        return self.output_width * self.key_dim + (self.taps - 1) * self.channels


@dataclass(frozen=True)
class DeltaRule:
    """The small weights of a gated DeltaNet, all float32."""

    shape: DeltaShape
    convolution: Tensor  # [taps, channels]: the last tap is for the token itself
    decay_rates: Tensor  # [value_heads], positive: exp(A_log)
    step_biases: Tensor  # [value_heads]: dt_bias
    norm: Norm  # an RMSNorm of each head's output: [value_dim]


@dataclass(frozen=True)
class StateCache:
    """One recurrent layer's states, which are the first dimension. The layout in a state is the backend's own."""

    matrices: Tensor  # [states, value_heads, key_dim, value_dim], float32
    history: Tensor  # [states, taps - 1, channels], float32: the convolution's latest inputs, the oldest first
    draft_inputs: Tensor  # [drafted tokens, input_width], in the activations' dtype: see `StateMetadata`


NO_STATE = -1


@dataclass(frozen=True)
class StateMetadata:
    """Tells a recurrent layer which state each sequence goes on from, and which states to store. All are int32.

    A sequence's source is its destination, or no step writes it. No state is written twice, and a sequence may be
    empty, when it writes nothing.

    A sequence's last tokens may be drafts, though never its first. They get their outputs, but its destination gets
    the state from before them. Their inputs are saved in `StateCache.draft_inputs`, from `draft_starts[sequence]` on,
    so that those that are kept can be run again.
    """

    query_starts: Tensor  # [sequences + 1]; together the sequences have all the tokens
    sources: Tensor  # [sequences]; NO_STATE for a state of zeros
    destinations: Tensor  # [sequences]; NO_STATE to store none
    draft_starts: Tensor  # [sequences + 1]
    snapshot_mapping: Tensor  # [tokens]: where to store the state after this token too, drafted or not; or NO_STATE
    running_count: int  # so many of the first sequences have only a few tokens. The others have no drafts.


@dataclass(frozen=True)
class ForwardContext:
    """What every layer of one forward pass is told about its tokens."""

    rotation: Rotation
    slot_mapping: Tensor  # [tokens], int32: `page * page_size + offset` of each token's key and value
    attention: AttentionMetadata
    states: StateMetadata | None = None  # if the model has recurrent layers
    adapters: Tensor | None = None  # [tokens], int32: each token's adapter, or NO_ADAPTER. None if no token has one.
