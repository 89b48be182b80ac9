"""The language model of every family."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trifocal_kernels.operands import Activation, KvCache, Rotation, Sequences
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
    image_embeddings: Tensor | None  # [image tokens, hidden]


class DecoderLayer:
    def __init__(self, config: DecoderConfig, weights: Weights, name: str) -> None:
        hidden, mlp = config.hidden_size, config.mlp_size
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        qkv = {f"{name}.self_attn.{part}_proj": size for part, size in (("q", queries), ("k", keys), ("v", keys))}
        gate_up = {f"{name}.mlp.gate_proj": mlp, f"{name}.mlp.up_proj": mlp}
        self.kernels = weights.kernels
        self.attention_norm = weights.rms_norm(f"{name}.input_layernorm", hidden, config.epsilon)
        self.qkv = weights.linear(qkv, hidden, bias=config.qkv_bias)
        self.output = weights.linear({f"{name}.self_attn.o_proj": hidden}, queries, bias=config.output_bias)
        self.mlp_norm = weights.rms_norm(f"{name}.post_attention_layernorm", hidden, config.epsilon)
        self.gate_up = weights.linear(gate_up, hidden, Activation.GATED_SILU, bias=False)
        self.down = weights.linear({f"{name}.mlp.down_proj": hidden}, mlp, bias=False)

    def forward(self, x: Tensor, step: Step, rotation: Rotation, cache: KvCache) -> None:
        """Update x, [tokens, hidden], in place."""
        kernels = self.kernels
        qkv = kernels.linear(x, self.qkv, self.attention_norm)
        kernels.rotate_and_cache(qkv, rotation, cache, step.slots)
        kernels.linear(kernels.attend(qkv, cache, step.sequences), self.output, residual=x)
        kernels.linear(kernels.linear(x, self.gate_up, self.mlp_norm), self.down, residual=x)


class Decoder:
    """Reads the weights `decoder.*` and `lm_head`."""

    def __init__(self, config: DecoderConfig, weights: Weights) -> None:
        self.config, self.kernels = config, weights.kernels
        self.embeddings = weights.linear({"decoder.embed_tokens": config.vocab_size}, config.hidden_size, bias=False)
        self.layers = [DecoderLayer(config, weights, f"decoder.layers.{index}") for index in range(config.layers)]
        self.norm = weights.rms_norm("decoder.norm", config.hidden_size, config.epsilon)
        self.head = self.embeddings
        if not config.tied_head or "lm_head.weight" in weights:
            self.head = weights.linear({"lm_head": config.vocab_size}, config.hidden_size, bias=False)
        self.frequencies, self.axes = config.frequencies.to(self.kernels.device), config.axes.to(self.kernels.device)

        layer = self.layers[0]
        linears = layer.qkv, layer.output, layer.gate_up, layer.down
        self.flops_per_token = config.layers * sum(linear.flops_per_row for linear in linears)
        self.flops_per_key = config.layers * 4 * config.heads * config.head_dim  # for each key that a token sees
        self.cache_bytes_per_token = config.layers * 2 * config.kv_heads * config.head_dim * self.kernels.dtype.itemsize

    def new_caches(self, pages: int, page_size: int) -> list[KvCache]:
        shape = pages, page_size, self.config.kv_heads, self.config.head_dim
        return [self.kernels.new_cache(*shape, self.kernels.dtype) for _ in self.layers]

    def forward(self, step: Step, caches: list[KvCache]) -> Tensor:  # [tokens, hidden]
        x = self.kernels.lookup(self.embeddings, step.input_ids)
        if step.image_embeddings is not None:
            x[step.image_tokens] = step.image_embeddings
        rotation = Rotation(step.position_ids, self.frequencies, self.axes)
        for layer, cache in zip(self.layers, caches, strict=True):
            layer.forward(x, step, rotation, cache)
        return x

    def logits(self, hidden: Tensor) -> Tensor:  # [rows, hidden] to [rows, vocabulary], float32
        return self.kernels.linear(hidden, self.head, self.norm).to(torch.float32)
