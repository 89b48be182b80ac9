"""The kernels' interface, and its definition in plain torch."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trifocal_kernels.operands import (
    Activation,
    AttentionMetadata,
    HeadNorm,
    KvCache,
    Layer,
    Linear,
    Norm,
    Places,
    Rotation,
    Stack,
)
from trifocal_kernels.transfer import upload

Add = Callable[[Tensor, Tensor, Linear], Tensor]  # (x, inputs, linear) to x + linear(inputs)


class Kernels:
    """Every operation of a forward pass. A backend overrides those that it does faster.

    `dtype` is that of weights and of the decoder's cache; `activation_dtype` is that of all else.
    """

    name = "reference"
    best_rows = 4096  # more rows than this in one call gain no speed, and cost memory

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = dtype
        self.product_step = torch.finfo(dtype).eps  # how finely the operands of a product are rounded

    def describe(self) -> str:
        return self.name

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        scale: Tensor | None = None,
    ) -> Linear:
        """Make a layer of an [outputs, inputs] weight, which may be int8 if it has a `scale` for each output."""
        outputs, inputs = weight.shape
        if activation == Activation.GATED_SILU:
            outputs //= 2
        bias, scale = (None if vector is None else vector.to(self.device, self.dtype) for vector in (bias, scale))
        return Linear(
            weight.to(self.device, torch.int8 if weight.dtype == torch.int8 else self.dtype),
            bias,
            activation,
            inputs,
            outputs,
            scale,
        )

    def lookup(self, table: Linear, ids: Tensor) -> Tensor:
        """Rows of a packed weight, so that a tied head and its embeddings are stored once."""
        rows = functional.embedding(ids, table.weight)
        return rows if table.scale is None else rows * table.scale[ids, None]

    def linear(self, x: Tensor, layer: Linear, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        """`residual + activation(norm(x) @ weight.T * scale + bias)`. A residual is updated in place, and returned."""
        if norm is not None:
            x = self.normalize(x, norm)
        if residual is not None and layer.scale is None and layer.bias is None and layer.activation == Activation.NONE:
            return residual.addmm_(x, layer.weight.T)
        y = self.activate(self.multiply(x, layer), layer.activation)
        return y if residual is None else residual.add_(y)

    def multiply(self, x: Tensor, layer: Linear) -> Tensor:
        """`x @ weight.T * scale + bias`."""
        if layer.scale is None:
            return functional.linear(x, layer.weight, layer.bias)
        if layer.weight.dtype == torch.int8:  # scaled first, or the sums could overflow float16
            return functional.linear(x, layer.weight * layer.scale[:, None], layer.bias)
        y = functional.linear(x, layer.weight).mul_(layer.scale)
        return y if layer.bias is None else y.add_(layer.bias)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.bias is None:
            return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.epsilon)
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

    def new_cache(self, pages: int, page_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> KvCache:
        """An uninitialised cache. `page_size` is a power of two, and at least 32."""
        keys, values = torch.empty(2, pages, page_size, kv_heads, head_dim, dtype=dtype, device=self.device)
        return KvCache(keys, values, page_size, kv_heads, head_dim)

    def copy_pages(self, caches: list[KvCache], sources: list[int], destinations: list[int]) -> None:
        source, destination = upload(np.array([sources, destinations]), self.device)
        for cache in caches:
            cache.keys[destination], cache.values[destination] = cache.keys[source], cache.values[source]

    def rotate_and_cache(
        self, qkv: Tensor, rotation: Rotation | None, cache: KvCache, slots: Tensor, norm: HeadNorm | None = None
    ) -> None:
        """Rotate the queries in place, and store the rotated keys and the values.

        qkv: [tokens, (heads + 2 * kv_heads) * head_dim]. slots: [tokens], each `page * page_size + offset`.
        """
        heads = qkv.view(len(qkv), -1, cache.head_dim)
        if norm is not None:
            parts = heads[:, : -2 * cache.kv_heads], heads[:, -2 * cache.kv_heads : -cache.kv_heads]
            for part, weight in zip(parts, norm.weights, strict=True):
                part.copy_(functional.rms_norm(part, weight.shape, weight, norm.epsilon))
        if rotation is not None:
            cos, sin = rotation.cos_sin[:, None].unbind(2)
            low, high = heads[:, : -cache.kv_heads].float().chunk(2, dim=-1)
            heads[:, : -cache.kv_heads] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
        keys, values = heads[:, -2 * cache.kv_heads :].to(cache.keys.dtype).chunk(2, dim=1)
        cache.keys.flatten(0, 1)[slots] = keys
        cache.values.flatten(0, 1)[slots] = values

    def attend(self, qkv: Tensor, cache: KvCache, sequences: AttentionMetadata) -> Tensor:
        """Attention of the queries in `qkv` over cached keys and values: [tokens, heads * head_dim]."""
        queries = qkv.view(len(qkv), -1, cache.head_dim)[:, : -2 * cache.kv_heads]
        starts = sequences.query_starts.tolist()
        outputs = []
        for index, length in enumerate(sequences.key_counts.tolist()):
            query = queries[starts[index] : starts[index + 1]]
            pages = sequences.page_table[index, : -(-length // cache.page_size)]
            key, value = (stored[pages].flatten(0, 1)[:length].to(qkv.dtype) for stored in (cache.keys, cache.values))
            mask = None
            if sequences.causal:
                mask = torch.ones(len(query), length, dtype=torch.bool, device=qkv.device).tril(length - len(query))
            query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
            output = functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
            outputs.append(output[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def stack(self, layers: list[Layer], caches: list[KvCache]) -> Stack:
        return Stack(layers, caches)

    def run_layers(self, x: Tensor, stack: Stack, part: slice, places: Places, add: Add | None = None) -> Tensor:
        """x: [tokens, hidden], which may be overwritten. `add` is for layers that are split over ranks."""
        add = add or (lambda x, inputs, linear: self.linear(inputs, linear, residual=x))
        for layer, cache in zip(stack.layers[part], stack.caches[part], strict=True):
            qkv = self.linear(x, layer.qkv, layer.attention_norm)
            self.rotate_and_cache(qkv, places.rotation, cache, places.slots, layer.head_norm)
            x = add(x, self.attend(qkv, cache, places.sequences), layer.output)
            x = add(x, self.linear(x, layer.gate_up, layer.mlp_norm), layer.down)
        return x

    def argmax(self, x: Tensor) -> Tensor:  # [rows, vocabulary] to [rows]
        return x.argmax(-1)

    def cutoff(self, scores: Tensor, weights: Tensor, targets: Tensor) -> Tensor:
        """For each row, the highest score such that the weights of it and all above it reach the target.

        Top-k, top-p and typical-p are all this. Where no score does, the result is at most the lowest.
        scores, weights: [rows, vocabulary], float32. targets and the result: [rows].
        """
        ordered, order = scores.sort(dim=-1, descending=True)
        short = weights.gather(-1, order).cumsum(-1) < targets[:, None]
        return ordered.gather(-1, short.sum(-1, keepdim=True).clamp(max=scores.shape[1] - 1))[:, 0]
