"""Builds a family's model from a checkpoint."""

from dataclasses import dataclass, replace

import torch

from trifocal_kernels.check import AttentionShape
from trifocal_kernels.reference import Kernels
from trifocal_models.families import family_module
from trifocal_models.layers.config import DecoderConfig
from trifocal_models.layers.decoder import Decoder
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError
from trifocal_models.loading.weights import Weights
from trifocal_models.ranks import ONE_RANK, Ranks
from trifocal_models.vision import patches
from trifocal_models.vision.tower import VisionConfig, VisionTower


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    tower: VisionTower


class ModelConfig:
    """What is known of a model before its weights are read."""

    def __init__(self, checkpoint: Checkpoint, ranks: Ranks = ONE_RANK, int8: bool = False) -> None:
        self.checkpoint, self.ranks = checkpoint, ranks
        checkpoint.check_rank_count(ranks.count)
        self.family = family_module(checkpoint, "model")
        try:
            self.decoder: DecoderConfig = replace(self.family.decoder_config(checkpoint), int8=int8)
            self.vision: VisionConfig = self.family.vision_config(checkpoint)
        except KeyError as error:
            raise CheckpointError(f"config.json lacks {error}") from error

    @property
    def stored_dtype(self) -> torch.dtype:
        configs = self.checkpoint.config, self.checkpoint.text_config
        names = [config[key] for config in configs for key in ("dtype", "torch_dtype") if config.get(key)]
        return getattr(torch, names[0]) if names else torch.float32

    def attention_shapes(self, page_size: int) -> list[AttentionShape]:
        decoder, vision, ranks = self.decoder, self.vision, self.ranks.count
        return [
            AttentionShape(
                decoder.heads // ranks,
                decoder.kv_heads_per_rank(ranks),
                decoder.head_dim,
                page_size,
                True,
                decoder.qk_norm,
            ),
            AttentionShape(vision.heads, vision.heads, vision.head_dim, patches.PAGE_SIZE, causal=False),
        ]

    def load(self, kernels: Kernels) -> Model:
        weights = Weights(self.checkpoint, self.family.rename, kernels, self.ranks)
        model = Model(Decoder(self.decoder, weights), self.family.Tower(self.vision, self.checkpoint, weights))
        weights.finish()
        return model
