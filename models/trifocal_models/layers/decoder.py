"""The language model of every family: embeddings, a list of layers, and a head."""

from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from trifocal_kernels.operands import AttentionMetadata, ForwardContext, KvCache, Linear
from trifocal_kernels.reference import FusedForward, Kernels
from trifocal_models.layers.attention import Attention
from trifocal_models.layers.config import DecoderConfig
from trifocal_models.layers.decoder_layer import DecoderLayer
from trifocal_models.layers.mlp import GatedMlp
from trifocal_models.layers.tensor_parallel import gather_columns, vocab_parallel_embedding
from trifocal_models.loading.weights import Weights


@dataclass(frozen=True)
class ForwardBatch:
    """All that one forward pass reads. The tokens of all its sequences stand end to end."""

    input_ids: Tensor  # [tokens]
    position_ids: Tensor  # [3, tokens], for M-RoPE
    slot_mapping: Tensor  # [tokens], where in the cache each token's key and value go
    attention: AttentionMetadata
    image_tokens: Tensor  # [image tokens], indexes of the tokens that take `image_embeddings`
    image_embeddings: Tensor | None  # [image tokens, 1 + DeepStack layers, hidden]


@dataclass(frozen=True)
class DecoderCache:
    """Owns the paged KV cache of one decoder. A page number means the same page in every layer."""

    layers: list[KvCache]
    # The runs of layers that have been fused. They are kept here because they hold the addresses of these caches.
    fused_runs: dict[range, FusedForward] = field(default_factory=dict)


class Decoder:
    """Owns this rank's share of the weights `decoder.*` and `lm_head`. All state of requests is in a `DecoderCache`.

    Every rank must make the same calls, and gets the same results. `forward` never waits for the device, so a GPU can
    capture it in a CUDA graph.
    """

    def __init__(self, config: DecoderConfig, weights: Weights) -> None:
        self.config = config
        self.kernels = weights.kernels
        self.ranks = weights.ranks
        self.mrope = config.mrope.to(self.kernels.device)

        def load_table(name: str, int8: bool) -> Linear:
            own_ids = self.ranks.share(config.vocab_size)
            return weights.linear({name: config.vocab_size}, config.hidden_size, bias=False, rows=[own_ids], int8=int8)

        def load_layer(name: str) -> DecoderLayer:
            return DecoderLayer(Attention.load(config, weights, name), GatedMlp.load(config, weights, name))

        is_tied = config.tied_head and weights.tie("decoder.embed_tokens.weight", "lm_head.weight")
        self.embeddings = load_table("decoder.embed_tokens", config.int8 and is_tied)
        self.layers = [load_layer(f"decoder.layers.{index}") for index in range(config.layers)]
        self.norm = weights.rms_norm("decoder.norm", config.hidden_size, config.epsilon)
        self.head = self.embeddings if is_tied else load_table("lm_head", config.int8)

        # These are for one rank, and the same for each.
        itemsize = self.kernels.dtype.itemsize
        layer_weights = sum(layer.weight_count for layer in self.layers)
        self.flops_per_token = 2 * layer_weights
        self.flops_per_logit_row = 2 * config.hidden_size * config.vocab_size // self.ranks.count
        self.flops_per_key = sum(layer.mixer.flops_per_key for layer in self.layers)  # for each key that a token sees
        self.cache_bytes_per_token = itemsize * sum(layer.mixer.cache_values_per_token for layer in self.layers)
        self.bytes_read_per_step = (layer_weights + self.head.weight_count) * (1 if config.int8 else itemsize)
        self.weight_bytes = self.bytes_read_per_step
        if not is_tied:
            self.weight_bytes += self.embeddings.weight_count * itemsize

    def new_cache(self, pages: int, page_size: int) -> DecoderCache:
        return DecoderCache([layer.mixer.new_cache(self.kernels, pages, page_size) for layer in self.layers])

    def copy_pages(self, cache: DecoderCache, sources: list[int], destinations: list[int]) -> None:
        self.kernels.copy_pages(cache.layers, sources, destinations)

    def forward(self, batch: ForwardBatch, cache: DecoderCache) -> Tensor:
        """Write the batch's keys and values to the cache, and return its hidden states: [tokens, hidden]."""
        attention = self.kernels.begin_attention(batch.attention)
        context = ForwardContext(self.mrope.rotation(batch.position_ids), batch.slot_mapping, attention)
        x = vocab_parallel_embedding(self.kernels, self.ranks, self.embeddings, batch.input_ids)
        deepstack: list[Tensor] = []
        if batch.image_embeddings is not None:
            embeddings, *deepstack = batch.image_embeddings.unbind(1)
            x[batch.image_tokens] = embeddings
        # DeepStack: features from inside the vision tower are added to the image tokens after each of the first layers.
        for index, features in enumerate(deepstack):
            x = self._run_layers(range(index, index + 1), x, cache, context)
            x[batch.image_tokens] += features
        return self._run_layers(range(len(deepstack), len(self.layers)), x, cache, context)

    def logits(self, hidden: Tensor) -> Tensor:  # [rows, hidden] to [rows, vocabulary], float32
        padded = gather_columns(self.ranks, self.kernels.linear(hidden, self.head, self.norm))
        return padded[:, : self.config.vocab_size].float().contiguous()

    def _run_layers(self, run: range, x: Tensor, cache: DecoderCache, context: ForwardContext) -> Tensor:
        layers = self.layers[run.start : run.stop]
        caches = cache.layers[run.start : run.stop]
        if self.ranks.count > 1:  # an all-reduce is no kernel, and cannot be fused
            return _forward_layers(layers, caches, self.kernels, x, context)
        if run not in cache.fused_runs:
            cache.fused_runs[run] = self.kernels.fuse(partial(_forward_layers, layers, caches), self.config.hidden_size)
        return cache.fused_runs[run](x, context)


def _forward_layers(
    layers: list[DecoderLayer], caches: list[KvCache], kernels: Kernels, x: Tensor, context: ForwardContext
) -> Tensor:
    for layer, cache in zip(layers, caches, strict=True):
        x = layer.forward(kernels, x, cache, context)
    return x
