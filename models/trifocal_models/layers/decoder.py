"""The language model of every family: embeddings, a list of layers, and a head."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor

from trifocal_kernels.operands import AttentionMetadata, ForwardContext, KvCache, StateCache, StateMetadata
from trifocal_kernels.reference import FusedForward, Kernels
from trifocal_models.layers.cache_spec import CacheCapacity, KeptDrafts, LayerCache
from trifocal_models.layers.config import DecoderConfig, read_norm
from trifocal_models.layers.decoder_layer import DecoderLayer
from trifocal_models.layers.projection import Projection
from trifocal_models.layers.tensor_parallel import gather_columns, vocab_parallel_embedding
from trifocal_models.loading.checkpoint import CheckpointError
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
    states: StateMetadata | None = None  # if the decoder has recurrent layers
    needs_output: bool = True  # inside a prompt only the cache is needed, which saves most of the last layer
    adapters: Tensor | None = None  # [tokens], int32: each token's adapter, or NO_ADAPTER. None if no token has one.


class _Run(NamedTuple):
    """Consecutive layers that are fused."""

    layers: range
    needs_output: bool = True


@dataclass(frozen=True)
class DecoderCache:
    """Owns one decoder's pages and states. The number of a page or a state means the same in every layer."""

    layers: list[LayerCache]
    # The runs of layers that have been fused. They are kept here because they hold the addresses of these caches.
    fused_runs: dict[_Run, FusedForward] = field(default_factory=dict)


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
        self.adapters = weights.lora_modules.of_decoder  # those that change it

        def load_table(name: str) -> Projection:
            own_ids = self.ranks.share(config.vocab_size)
            return weights.linear({name: config.vocab_size}, config.hidden_size, bias=False, rows=own_ids)

        if weights.is_quantized("decoder.embed_tokens"):
            raise CheckpointError("the checkpoint's embed_tokens is quantised, which is not supported")
        # The largest weights come first, when their copies on the way add least to the peak of memory.
        is_tied = config.tied_head and weights.tie("lm_head", "decoder.embed_tokens")
        self.head = load_table("lm_head")
        self.embeddings = self.head if is_tied else load_table("decoder.embed_tokens")
        self.layers = [DecoderLayer.load(config, weights, index) for index in range(config.layers)]
        self.norm = read_norm(config, weights, "decoder.norm")

        # These are for one rank.
        mixers = [layer.mixer for layer in self.layers]
        mlps = [layer.mlp for layer in self.layers]
        projections = [each for layer in self.layers for each in layer.mixer.projections + layer.mlp.projections]
        bytes_for_every_token = sum(projection.weight_bytes for projection in [*projections, self.head])
        self.flops_per_token = sum(layer.mixer.flops_per_token + layer.mlp.flops_per_token for layer in self.layers)
        self.flops_per_logit_row = 2 * config.hidden_size * config.vocab_size // self.ranks.count
        self.flops_per_key = sum(mixer.flops_per_key for mixer in mixers)  # for each key that a token sees
        self.routed_bytes_per_token = sum(mlp.routed_bytes_per_token for mlp in mlps)
        self.bytes_read_per_step = bytes_for_every_token + self.routed_bytes_per_token  # with one token
        self.weight_bytes = bytes_for_every_token + sum(mlp.expert_bytes for mlp in mlps)
        if not is_tied:
            self.weight_bytes += self.embeddings.weight_bytes

        specs = [mixer.cache_spec(self.kernels) for mixer in mixers]
        self.cache_bytes_per_token = sum(spec.per_token for spec in specs)
        self.cache_bytes_per_state = sum(spec.per_state for spec in specs)  # 0 without recurrent layers
        self.cache_bytes_per_drafted_token = sum(spec.per_drafted_token for spec in specs)

    def new_cache(self, pages: int, page_size: int, states: int = 0, drafted_tokens: int = 0) -> DecoderCache:
        capacity = CacheCapacity(pages, page_size, states, drafted_tokens)
        return DecoderCache([layer.mixer.new_cache(self.kernels, capacity) for layer in self.layers])

    def copy_pages(self, cache: DecoderCache, sources: list[int], destinations: list[int]) -> None:
        paged = [layer for layer in cache.layers if isinstance(layer, KvCache)]
        self.kernels.copy_pages(paged, sources, destinations)

    def copy_states(self, cache: DecoderCache, sources: list[int], destinations: list[int]) -> None:
        recurrent = [layer for layer in cache.layers if isinstance(layer, StateCache)]
        self.kernels.copy_states(recurrent, sources, destinations)

    def keep_drafts(self, kept: KeptDrafts, cache: DecoderCache) -> None:
        """Add drafted tokens of the last forward pass to their rows' states, which that pass left without them."""
        for layer, layer_cache in zip(self.layers, cache.layers, strict=True):
            layer.mixer.keep_drafts(self.kernels, layer_cache, kept)

    def forward(self, batch: ForwardBatch, cache: DecoderCache) -> Tensor:
        """Write the batch to the cache. Return [tokens, hidden], which are its hidden states if it `needs_output`."""
        attention = self.kernels.begin_attention(batch.attention)
        rotation = self.mrope.rotation(batch.position_ids)
        context = ForwardContext(rotation, batch.slot_mapping, attention, batch.states, batch.adapters)
        x = vocab_parallel_embedding(self.kernels, self.ranks, self.embeddings.parts[0], batch.input_ids)
        deepstack: list[Tensor] = []
        if batch.image_embeddings is not None:
            embeddings, *deepstack = batch.image_embeddings.unbind(1)
            x[batch.image_tokens] = embeddings
        # DeepStack: features from inside the vision tower are added to the image tokens after each of the first layers.
        for index, features in enumerate(deepstack):
            x = self._run_layers(_Run(range(index, index + 1)), x, cache, context)
            x[batch.image_tokens] += features
        return self._run_layers(_Run(range(len(deepstack), len(self.layers)), batch.needs_output), x, cache, context)

    def logits(self, hidden: Tensor) -> Tensor:  # [rows, hidden] to [rows, vocabulary], float32
        logits = gather_columns(self.ranks, self.head.forward(self.kernels, hidden, norm=self.norm))
        if logits.shape[1] > self.config.vocab_size:  # the last rank's share is padded
            logits = logits[:, : self.config.vocab_size]
        return logits.float().contiguous()

    def _run_layers(self, run: _Run, x: Tensor, cache: DecoderCache, context: ForwardContext) -> Tensor:
        forward = partial(self._forward_layers, run, cache.layers)
        if self.ranks.count > 1:  # an all-reduce is no kernel, and cannot be fused
            return forward(self.kernels, x, context)
        if run not in cache.fused_runs:
            cache.fused_runs[run] = self.kernels.fuse(forward, self.config.hidden_size)
        return cache.fused_runs[run](x, context)

    def _forward_layers(
        self, run: _Run, caches: list[LayerCache], kernels: Kernels, x: Tensor, context: ForwardContext
    ) -> Tensor:
        for index in run.layers:
            layer = self.layers[index]
            if run.needs_output or index != run.layers[-1]:
                x = layer.forward(kernels, x, caches[index], context)
            else:
                layer.mixer.write_cache(kernels, x, caches[index], context)
        return x
