"""The language model of every family."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from trifocal_kernels.operands import Activation, AttentionMetadata, HeadNorm, Layer, Linear, Places, Rotation, Stack
from trifocal_models.layers.config import DecoderConfig
from trifocal_models.loading.weights import Weights

DecoderCache = Stack


@dataclass(frozen=True)
class ForwardBatch:
    """All that one forward pass reads. The tokens of all its sequences stand end to end."""

    input_ids: Tensor  # [tokens]
    position_ids: Tensor  # [3, tokens]
    slot_mapping: Tensor  # [tokens], where in the cache each token's key and value go
    attention: AttentionMetadata
    image_tokens: Tensor  # [image tokens], indexes of the tokens that take `image_embeddings`
    image_embeddings: Tensor | None  # [image tokens, levels, hidden]: the input, and what to add after each layer


def _read_layer(config: DecoderConfig, weights: Weights, name: str) -> Layer:
    """A rank has some of the heads and some of the MLP's width. The ranks add up their results twice a layer."""
    ranks, hidden, mlp, head_dim = weights.ranks, config.hidden_size, config.mlp_size, config.head_dim
    queries, keys = config.heads * head_dim, config.kv_heads * head_dim
    own_queries, own_mlp = ranks.share(config.heads, head_dim), ranks.share(mlp)
    # Where there are more ranks than key heads, several ranks have the same one.
    first_key = ranks.index * config.kv_heads // ranks.count * head_dim
    own_keys = slice(first_key, first_key + config.kv_heads_per_rank(ranks.count) * head_dim)
    qkv = {f"{name}.self_attn.{part}_proj": size for part, size in (("q", queries), ("k", keys), ("v", keys))}
    gate_up = {f"{name}.mlp.gate_proj": mlp, f"{name}.mlp.up_proj": mlp}
    of_heads = [weights.plain(f"{name}.self_attn.{part}_norm.weight", head_dim) for part in "qk" if config.qk_norm]
    linear = partial(weights.linear, int8=config.int8)
    return Layer(
        attention_norm=weights.rms_norm(f"{name}.input_layernorm", hidden, config.epsilon),
        qkv=linear(qkv, hidden, bias=config.qkv_bias, rows=[own_queries, own_keys, own_keys]),
        head_norm=HeadNorm(torch.stack(of_heads), config.epsilon) if of_heads else None,
        output=linear({f"{name}.self_attn.o_proj": hidden}, queries, bias=config.output_bias, columns=own_queries),
        mlp_norm=weights.rms_norm(f"{name}.post_attention_layernorm", hidden, config.epsilon),
        gate_up=linear(gate_up, hidden, Activation.GATED_SILU, bias=False, rows=[own_mlp, own_mlp]),
        down=linear({f"{name}.mlp.down_proj": hidden}, mlp, bias=False, columns=own_mlp),
    )


class Decoder:
    """Reads the weights `decoder.*` and `lm_head`. A rank has a part of the vocabulary."""

    def __init__(self, config: DecoderConfig, weights: Weights) -> None:
        self.config, self.kernels, self.ranks = config, weights.kernels, weights.ranks
        self.own_ids = self.ranks.share(config.vocab_size)
        self.kv_heads = config.kv_heads_per_rank(self.ranks.count)

        def table(name: str, int8: bool) -> Linear:
            return weights.linear(
                {name: config.vocab_size}, config.hidden_size, bias=False, rows=[self.own_ids], int8=int8
            )

        is_tied = config.tied_head and weights.tie("decoder.embed_tokens.weight", "lm_head.weight")
        self.embeddings = table("decoder.embed_tokens", config.int8 and is_tied)
        self.layers = [_read_layer(config, weights, f"decoder.layers.{index}") for index in range(config.layers)]
        self.norm = weights.rms_norm("decoder.norm", config.hidden_size, config.epsilon)
        self.head = self.embeddings if is_tied else table("lm_head", config.int8)
        self.frequencies, self.axes = config.frequencies.to(self.kernels.device), config.axes.to(self.kernels.device)

        # For one rank, and the same for each.
        layer = self.layers[0]
        self.flops_per_token = config.layers * sum(linear.flops_per_row for linear in layer.linears)
        self.flops_per_key = config.layers * 4 * layer.output.inputs  # for each key that a token sees
        size = self.kernels.dtype.itemsize
        self.weight_bytes = (self.flops_per_token + self.head.flops_per_row) // 2 * (1 if config.int8 else size)
        self.weight_bytes += 0 if is_tied else self.embeddings.flops_per_row // 2 * size
        self.cache_bytes_per_token = config.layers * 2 * self.kv_heads * config.head_dim * self.kernels.dtype.itemsize

    def new_cache(self, pages: int, page_size: int) -> Stack:
        """The layers, with empty caches."""
        shape = pages, page_size, self.kv_heads, self.config.head_dim
        return self.kernels.stack(
            self.layers, [self.kernels.new_cache(*shape, self.kernels.dtype) for _ in self.layers]
        )

    def copy_pages(self, cache: Stack, sources: list[int], destinations: list[int]) -> None:
        self.kernels.copy_pages(cache.caches, sources, destinations)

    def forward(self, step: ForwardBatch, stack: Stack) -> Tensor:  # [tokens, hidden]
        x = self._embed(step.input_ids)
        levels = [] if step.image_embeddings is None else list(step.image_embeddings.unbind(1))
        if levels:
            x[step.image_tokens] = levels.pop(0)
        places = Places(Rotation(step.position_ids, self.frequencies, self.axes), step.slot_mapping, step.attention)
        add = self._add_parts if self.ranks.count > 1 else None
        for index, level in enumerate(levels):
            x = self.kernels.run_layers(x, stack, slice(index, index + 1), places, add)
            x[step.image_tokens] += level
        return self.kernels.run_layers(x, stack, slice(len(levels), None), places, add)

    def logits(self, hidden: Tensor) -> Tensor:  # [rows, hidden] to [rows, vocabulary], float32
        parts = self.ranks.gather(self.kernels.linear(hidden, self.head, self.norm))
        return parts.transpose(0, 1).flatten(1)[:, : self.config.vocab_size].to(torch.float32).contiguous()

    def _add_parts(self, x: Tensor, inputs: Tensor, layer: Linear) -> Tensor:
        """`x + layer(inputs)`, of which each rank has a part. x, which may be overwritten, is counted once."""
        return self.ranks.all_reduce(self.kernels.linear(inputs, layer, residual=None if self.ranks.index else x))

    def _embed(self, ids: Tensor) -> Tensor:
        if self.ranks.count == 1:
            return self.kernels.lookup(self.embeddings, ids)
        nearest = ids.clamp(self.own_ids.start, self.own_ids.stop - 1)
        own = self.kernels.lookup(self.embeddings, nearest - self.own_ids.start)
        return self.ranks.all_reduce(own * (nearest == ids)[:, None])
