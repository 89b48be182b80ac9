"""The language model of every family."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trifocal_kernels.operands import Activation, HeadNorm, KvCache, Linear, Rotation, Sequences
from trifocal_models.decoder_config import DecoderConfig
from trifocal_models.weights import Weights


@dataclass(frozen=True)
class Step:
    """All that one forward pass reads. The tokens of all its sequences stand end to end."""

    input_ids: Tensor  # [tokens]
    position_ids: Tensor  # [3, tokens]
    slots: Tensor  # [tokens], where in the cache each token's key and value go
    sequences: Sequences
    image_tokens: Tensor  # [image tokens], indexes of the tokens that take `image_embeddings`
    image_embeddings: Tensor | None  # [image tokens, levels, hidden]: the input, and what to add after each layer


class DecoderLayer:
    """A rank has some of the heads and some of the MLP's width. The ranks add up their results twice a layer."""

    def __init__(self, config: DecoderConfig, weights: Weights, name: str) -> None:
        self.kernels, self.ranks = weights.kernels, weights.ranks
        hidden, mlp, head_dim = config.hidden_size, config.mlp_size, config.head_dim
        queries, keys = config.heads * head_dim, config.kv_heads * head_dim
        own_queries, own_mlp = self.ranks.share(config.heads, head_dim), self.ranks.share(mlp)
        # Where there are more ranks than key heads, several ranks have the same one.
        first_key = self.ranks.index * config.kv_heads // self.ranks.count * head_dim
        own_keys = slice(first_key, first_key + config.kv_heads_per_rank(self.ranks.count) * head_dim)
        qkv = {f"{name}.self_attn.{part}_proj": size for part, size in (("q", queries), ("k", keys), ("v", keys))}
        gate_up = {f"{name}.mlp.gate_proj": mlp, f"{name}.mlp.up_proj": mlp}

        self.attention_norm = weights.rms_norm(f"{name}.input_layernorm", hidden, config.epsilon)
        self.qkv = weights.linear(qkv, hidden, bias=config.qkv_bias, rows=[own_queries, own_keys, own_keys])
        self.head_norm = None
        if config.qk_norm:
            both = [weights.plain(f"{name}.self_attn.{part}_norm.weight", head_dim) for part in "qk"]
            self.head_norm = HeadNorm(torch.stack(both), config.epsilon)
        self.output = weights.linear(
            {f"{name}.self_attn.o_proj": hidden}, queries, bias=config.output_bias, columns=own_queries
        )
        self.mlp_norm = weights.rms_norm(f"{name}.post_attention_layernorm", hidden, config.epsilon)
        self.gate_up = weights.linear(gate_up, hidden, Activation.GATED_SILU, bias=False, rows=[own_mlp, own_mlp])
        self.down = weights.linear({f"{name}.mlp.down_proj": hidden}, mlp, bias=False, columns=own_mlp)

    def forward(self, x: Tensor, step: Step, rotation: Rotation, cache: KvCache) -> Tensor:  # [tokens, hidden]
        kernels = self.kernels
        qkv = kernels.linear(x, self.qkv, self.attention_norm)
        kernels.rotate_and_cache(qkv, rotation, cache, step.slots, self.head_norm)
        x = self._add(x, kernels.attend(qkv, cache, step.sequences), self.output)
        return self._add(x, kernels.linear(x, self.gate_up, self.mlp_norm), self.down)

    def _add(self, x: Tensor, inputs: Tensor, layer: Linear) -> Tensor:
        """`x + layer(inputs)`, of which each rank has a part. x, which may be overwritten, is counted once."""
        return self.ranks.add_up(self.kernels.linear(inputs, layer, residual=None if self.ranks.index else x))


class Decoder:
    """Reads the weights `decoder.*` and `lm_head`. A rank has a part of the vocabulary."""

    def __init__(self, config: DecoderConfig, weights: Weights) -> None:
        self.config, self.kernels, self.ranks = config, weights.kernels, weights.ranks
        self.own_ids = self.ranks.share(config.vocab_size)
        self.kv_heads = config.kv_heads_per_rank(self.ranks.count)

        def table(name: str) -> Linear:
            return weights.linear({name: config.vocab_size}, config.hidden_size, bias=False, rows=[self.own_ids])

        is_tied = config.tied_head and weights.tie("decoder.embed_tokens.weight", "lm_head.weight")
        self.embeddings = table("decoder.embed_tokens")
        self.layers = [DecoderLayer(config, weights, f"decoder.layers.{index}") for index in range(config.layers)]
        self.norm = weights.rms_norm("decoder.norm", config.hidden_size, config.epsilon)
        self.head = self.embeddings if is_tied else table("lm_head")
        self.frequencies, self.axes = config.frequencies.to(self.kernels.device), config.axes.to(self.kernels.device)

        # For one rank, and the same for each.
        layer = self.layers[0]
        linears = layer.qkv, layer.output, layer.gate_up, layer.down
        self.flops_per_token = config.layers * sum(linear.flops_per_row for linear in linears)
        self.flops_per_key = config.layers * 4 * layer.output.inputs  # for each key that a token sees
        tables = self.head.flops_per_row * (1 if self.head is self.embeddings else 2)
        self.weight_bytes = (self.flops_per_token + tables) // 2 * self.kernels.dtype.itemsize
        self.cache_bytes_per_token = config.layers * 2 * self.kv_heads * config.head_dim * self.kernels.dtype.itemsize

    def new_caches(self, pages: int, page_size: int) -> list[KvCache]:
        shape = pages, page_size, self.kv_heads, self.config.head_dim
        return [self.kernels.new_cache(*shape, self.kernels.dtype) for _ in self.layers]

    def forward(self, step: Step, caches: list[KvCache]) -> Tensor:  # [tokens, hidden]
        x = self._embed(step.input_ids)
        levels = [] if step.image_embeddings is None else list(step.image_embeddings.unbind(1))
        if levels:
            x[step.image_tokens] = levels.pop(0)
        rotation = Rotation(step.position_ids, self.frequencies, self.axes)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer.forward(x, step, rotation, cache)
            if levels:
                x[step.image_tokens] += levels.pop(0)
        return x

    def logits(self, hidden: Tensor) -> Tensor:  # [rows, hidden] to [rows, vocabulary], float32
        parts = self.ranks.gather(self.kernels.linear(hidden, self.head, self.norm))
        return parts.transpose(0, 1).flatten(1)[:, : self.config.vocab_size].to(torch.float32).contiguous()

    def _embed(self, ids: Tensor) -> Tensor:
        if self.ranks.count == 1:
            return self.kernels.lookup(self.embeddings, ids)
        nearest = ids.clamp(self.own_ids.start, self.own_ids.stop - 1)
        own = self.kernels.lookup(self.embeddings, nearest - self.own_ids.start)
        return self.ranks.add_up(own * (nearest == ids)[:, None])
