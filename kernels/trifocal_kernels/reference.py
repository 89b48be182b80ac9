"""The kernels' interface, and its definition in plain torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trifocal_kernels.delta_rule import gated_delta_rule
from trifocal_kernels.operands import (
    Activation,
    AttentionMetadata,
    DeltaRule,
    DeltaShape,
    Experts,
    ForwardContext,
    KvCache,
    Linear,
    Lora,
    LoraFactors,
    Norm,
    QkNorm,
    Rotation,
    StateCache,
    StateMetadata,
)
from trifocal_kernels.patch_attention import PagedPatchAttention, PatchAttention, PatchSequences
from trifocal_kernels.quantization import QuantizedWeight, Weight
from trifocal_kernels.transfer import upload

# Each takes hidden states of [tokens, width], may overwrite them, and returns the new ones.
Forward: TypeAlias = Callable[["Kernels", Tensor, ForwardContext], Tensor]
FusedForward: TypeAlias = Callable[[Tensor, ForwardContext], Tensor]

_WIDENED_OUTPUTS = 4096  # of a quantised weight, at a time


class Kernels:
    """Every operation of a forward pass, with no knowledge of any model. A backend overrides those that it does faster.

    `dtype` is that of weights and of the decoder's cache; `activation_dtype` is that of all else.
    """

    name = "reference"
    best_rows = 4096  # more rows than this in one call gain no speed, and cost memory

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = dtype
        self.product_precision = torch.finfo(dtype).eps  # how finely the operands of a product are rounded

    def describe(self) -> str:
        return self.name

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        scale: Tensor | None = None,
    ) -> Linear:
        """Make a layer of an [outputs, inputs] weight. One of floats may have a `scale` for each output."""
        outputs, inputs = weight.shape[-2:]
        if activation == Activation.GATED_SILU:
            outputs //= 2
        if bias is not None:
            bias = bias.to(self.device, self.dtype)
        if scale is not None:
            scale = scale.to(self.device, self.dtype)
        if isinstance(weight, QuantizedWeight):
            return Linear(weight.to(self.device), activation, inputs, outputs, bias)
        return Linear(weight.to(self.device, self.dtype).contiguous(), activation, inputs, outputs, bias, scale)

    def pack_stack(self, weights: Weight, activation: Activation = Activation.NONE) -> Linear:
        """Make one layer for each expert, of [experts, outputs, inputs] weights."""
        return Kernels.pack(self, weights, None, activation)

    def pack_lora(self, adapters: Sequence[Sequence[LoraFactors]], inputs: int, outputs: int) -> Lora:
        """Pack each adapter's changes to one layer. It may have none, or several for runs that do not overlap.

        Ranks, and where the runs begin and end, are any numbers. The factors are rounded to `dtype`.
        """

        def convert(factors: LoraFactors) -> LoraFactors:
            down, up = (factor.to(self.device, self.dtype, copy=True) for factor in (factors.down, factors.up))
            return factors._replace(down=down, up=up)

        return Lora([[convert(factors) for factors in adapter] for adapter in adapters], inputs, outputs)

    def embedding(self, table: Linear, ids: Tensor) -> Tensor:
        """Look up rows of a packed weight of floats or of INT8, so that a tied head and its table are stored once."""
        if isinstance(table.weight, QuantizedWeight):
            return (functional.embedding(ids, table.weight.codes) * table.weight.scales[ids].float()).to(self.dtype)
        return functional.embedding(ids, table.weight)

    def linear(self, x: Tensor, layer: Linear, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        """Return `residual + activation(norm(x) @ weight.T * scale + bias)`. A residual is updated in place.

        x: [rows, inputs]. residual and the result: [rows, outputs].
        """
        if norm is not None:
            x = self.normalize(x, norm)
        is_plain = isinstance(layer.weight, Tensor) and layer.scale is None and layer.bias is None
        if residual is not None and is_plain and layer.activation == Activation.NONE:
            return residual.addmm_(x, layer.weight.T)
        y = self.activate(self.multiply(x, layer), layer.activation)
        return y if residual is None else residual.add_(y)

    def multiply(self, x: Tensor, layer: Linear) -> Tensor:
        """Return `x @ weight.T * scale + bias`."""
        if isinstance(layer.weight, QuantizedWeight):
            return _multiply_widened(x, layer.weight, layer.bias)
        if layer.scale is None:
            return functional.linear(x, layer.weight, layer.bias)
        y = functional.linear(x, layer.weight).mul_(layer.scale)
        return y if layer.bias is None else y.add_(layer.bias)

    def add_lora(self, y: Tensor, x: Tensor, lora: Lora, adapters: Tensor) -> None:
        """Add to each row of `y` what its adapter makes of that row of `x`. Other rows and outputs keep their bits.

        y: [rows, outputs], which is not `x`. x: [rows, inputs]. adapters: [rows], int32; NO_ADAPTER for none.
        """
        for number, adapter in enumerate(lora.factors):
            is_own = (adapters == number)[:, None]
            for down, up, scale, first_output in adapter:
                run = y[:, first_output : first_output + len(up)]
                run.copy_(torch.where(is_own, run + x @ down.T @ up.T * scale, run))

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        """Put [rows, any width] tensors side by side."""
        return torch.cat(list(parts), dim=1)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:  # [rows, width]
        if norm.bias is None:
            return functional.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.epsilon).to(x.dtype)
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.epsilon)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        match activation:
            case Activation.NONE:
                return x
            case Activation.GELU:
                return functional.gelu(x)
            case Activation.GELU_TANH:
                return functional.gelu(x, approximate="tanh")
            case Activation.QUICK_GELU:
                return x * torch.sigmoid(1.702 * x)
            case Activation.GATED_SILU:
                gate, up = x.chunk(2, dim=-1)
                return functional.silu(gate) * up

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        """Multiply [rows, width] values in place by the sigmoid of a gate of [rows, width] or [rows, 1]."""
        x.mul_(gate.sigmoid())

    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
        """Return `residual` plus each row's best experts' outputs, weighted by the softmax of those experts' logits.

        Of equal logits, the lower expert's is the better. A residual is updated in place, and is not `x`.
        x, residual and the result: [rows, hidden]. router_logits: [rows, experts].
        """
        logits, order = router_logits.float().sort(dim=-1, descending=True, stable=True)
        chosen = order[:, : experts.active]
        shares = logits[:, : experts.active].softmax(-1)
        mixed = torch.zeros(x.shape, device=x.device)
        for expert in chosen.unique().tolist():
            rows, places = torch.where(chosen == expert)
            gated = self.linear(x[rows], _one_of(experts.gate_up, expert))
            mixed[rows] += self.linear(gated, _one_of(experts.down, expert)) * shares[rows, places, None]
        return mixed.to(x.dtype) if residual is None else residual.add_(mixed)

    def new_cache(self, pages: int, page_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> KvCache:
        """Allocate an uninitialised KV cache. `page_size` is a power of two, and at least 32."""
        keys, values = torch.empty(2, pages, page_size, kv_heads, head_dim, dtype=dtype, device=self.device)
        return KvCache(keys, values, page_size, kv_heads, head_dim)

    def copy_pages(self, caches: list[KvCache], sources: list[int], destinations: list[int]) -> None:
        source, destination = upload(np.array([sources, destinations]), self.device)
        for cache in caches:
            cache.keys[destination] = cache.keys[source]
            cache.values[destination] = cache.values[source]

    def rotate_and_cache(
        self, qkv: Tensor, rotation: Rotation | None, cache: KvCache, slot_mapping: Tensor, norm: QkNorm | None = None
    ) -> None:
        """Apply M-RoPE to the queries in place, and store the rotated keys and the values in the cache.

        qkv: [tokens, (heads + 2 * kv_heads) * head_dim]. slot_mapping: [tokens], each `page * page_size + offset`.
        """
        queries, keys, values = _split_heads(qkv, cache)
        if norm is not None:
            for heads, weight in zip((queries, keys), norm.weights, strict=True):
                heads.copy_(functional.rms_norm(heads.float(), weight.shape, weight, norm.epsilon))
        if rotation is not None:
            cos, sin = rotation.cos_sin[:, None].unbind(2)
            for heads in queries, keys:
                turned = heads[..., : 2 * cos.shape[-1]]
                low, high = turned.float().chunk(2, dim=-1)
                turned.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))
        cache.keys.flatten(0, 1)[slot_mapping] = keys.to(cache.keys.dtype)
        cache.values.flatten(0, 1)[slot_mapping] = values.to(cache.values.dtype)

    def begin_attention(self, metadata: AttentionMetadata) -> AttentionMetadata:
        """Return the metadata for the layers of one forward pass, in which a backend may keep what they can share.

        It is valid only while the tensors keep their values, so each pass asks anew, even one that a graph captures.
        """
        return metadata

    def attend(self, qkv: Tensor, cache: KvCache, metadata: AttentionMetadata) -> Tensor:
        """Compute paged attention of the queries in `qkv` over the cache. Returns [tokens, heads * head_dim]."""
        queries, _, _ = _split_heads(qkv, cache)
        starts = metadata.query_starts.tolist()
        outputs = []
        for sequence, key_count in enumerate(metadata.key_counts.tolist()):
            query = queries[starts[sequence] : starts[sequence + 1]]
            pages = metadata.page_table[sequence, : -(-key_count // cache.page_size)]
            key = cache.keys[pages].flatten(0, 1)[:key_count].to(qkv.dtype)
            value = cache.values[pages].flatten(0, 1)[:key_count].to(qkv.dtype)
            mask = None
            if metadata.causal:
                mask = torch.ones(len(query), key_count, dtype=torch.bool, device=qkv.device)
                mask = mask.tril(key_count - len(query))
            query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))  # [1, heads, tokens, dim]
            output = functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
            outputs.append(output[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def new_state_cache(self, states: int, shape: DeltaShape, drafted_tokens: int) -> StateCache:
        """Allocate uninitialised states for a gated DeltaNet, and room for the drafted tokens of one step."""
        return StateCache(
            matrices=torch.empty(states, shape.value_heads, shape.key_dim, shape.value_dim, device=self.device),
            history=torch.empty(states, shape.taps - 1, shape.channels, device=self.device),
            draft_inputs=torch.empty(
                drafted_tokens, shape.input_width, dtype=self.activation_dtype, device=self.device
            ),
        )

    def copy_states(self, caches: list[StateCache], sources: list[int], destinations: list[int]) -> None:
        """Make the copies one after the other."""
        for source, destination in zip(sources, destinations, strict=True):
            for cache in caches:
                cache.matrices[destination] = cache.matrices[source]
                cache.history[destination] = cache.history[source]

    def gated_delta(self, x: Tensor, rule: DeltaRule, cache: StateCache, metadata: StateMetadata) -> Tensor:
        """Compute a gated DeltaNet between its projections: the convolution, the delta rule, and the gated norm.

        x: [tokens, input_width], which is left as it is. Returns [tokens, output_width]. `delta_rule.py` defines it.
        """
        return gated_delta_rule(x, rule, cache, metadata)

    def new_patch_attention(
        self, divisions: Sequence[PatchSequences], heads: int, head_dim: int, page_size: int
    ) -> PatchAttention:
        """Return the attention for a vision tower, each of whose blocks divides the patches in one of these ways.

        `page_size` is for a backend that copies their keys into pages.
        """
        return PagedPatchAttention(self, divisions, heads, head_dim, page_size)

    def fuse(self, forward: Forward, width: int) -> FusedForward:
        """Return a function that computes `forward(self, x, context)`, for any `x` of [tokens, width].

        A backend may call `forward` only here, and afterwards replay the operations that it asked for. So
        `forward` must do nothing with its tensors but pass them to the kernels, and must update `x` in place. It may
        ask whether `context.adapters` is None.
        """
        return partial(forward, self)

    def penalize(self, logits: Tensor, tallies: Tensor, pairs: Tensor, penalties: Tensor) -> None:
        """Apply the repetition, frequency and presence penalties to some rows of [samples, vocabulary] logits.

        tallies: [slots, vocabulary], int16: 0 for a token that has not occurred, and otherwise 1 + its count.
        pairs: [penalized, 2], int32: a row of the logits, and its row of the tallies. penalties: [penalized, 3].
        """
        rows, tally_rows = pairs.unbind(1)
        repetition, frequency, presence = penalties[:, :, None].unbind(1)
        tally = tallies[tally_rows]
        values = logits[rows]
        penalized = torch.where(values > 0, values / repetition, values * repetition)
        penalized = penalized - (tally - 1) * frequency - (tally > 1) * presence
        logits[rows] = torch.where(tally > 0, penalized, values)

    def mask_logits(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        """In some [masked] rows of the logits, rule out each token whose bit is not set.

        allowed: [masked, at least vocabulary / 8], uint8, the lowest bit first.
        """
        bits = allowed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=self.device) & 1
        logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)

    def log_softmax(self, logits: Tensor) -> Tensor:  # [rows, vocabulary], float32
        return logits.log_softmax(-1)

    def argmax(self, x: Tensor) -> Tensor:  # [rows, vocabulary] to [rows]
        return x.argmax(-1)

    def cutoff(self, scores: Tensor, weights: Tensor, targets: Tensor) -> Tensor:
        """Find each row's highest score such that the weights of it and all above it reach the target.

        Top-k, top-p and typical-p are all this. Where no score does, the result is at most the lowest.
        scores, weights: [rows, vocabulary], float32. targets and the result: [rows].
        """
        ordered, order = scores.sort(dim=-1, descending=True)
        is_short = weights.gather(-1, order).cumsum(-1) < targets[:, None]
        first_to_reach = is_short.sum(-1, keepdim=True).clamp(max=scores.shape[1] - 1)
        return ordered.gather(-1, first_to_reach)[:, 0]


def _one_of(stack: Linear, expert: int) -> Linear:
    return replace(stack, weight=stack.weight[expert])


def _multiply_widened(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    out = x.new_empty(len(x), weight.shape[0])
    for start in range(0, weight.shape[0], _WIDENED_OUTPUTS):
        own = slice(start, start + _WIDENED_OUTPUTS)
        out[:, own] = functional.linear(x, weight[own].widened().to(x.dtype), None if bias is None else bias[own])
    return out


def _split_heads(qkv: Tensor, cache: KvCache) -> tuple[Tensor, ...]:
    """Return views of the queries, the keys and the values, each [tokens, its heads, head_dim]."""
    heads = qkv.view(len(qkv), -1, cache.head_dim)
    query_heads = heads.shape[1] - 2 * cache.kv_heads
    return heads.split([query_heads, cache.kv_heads, cache.kv_heads], dim=1)
