"""Builds a family's model from a checkpoint."""

from dataclasses import dataclass, replace

import torch

from trifocal_kernels.check import AttentionShape, ExpertsShape, LayerShape
from trifocal_kernels.reference import Kernels
from trifocal_models.families import family_module
from trifocal_models.layers.config import DecoderConfig
from trifocal_models.layers.decoder import Decoder
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError
from trifocal_models.loading.weights import Weights, count_values
from trifocal_models.ranks import ONE_RANK, Ranks
from trifocal_models.vision.patches import VISION_PAGE_SIZE
from trifocal_models.vision.tower import VisionConfig, VisionTower


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    tower: VisionTower


class ModelConfig:
    """What is known of a model before its weights are read, which is enough to choose and check the kernels."""

    def __init__(self, checkpoint: Checkpoint, ranks: Ranks = ONE_RANK, int8: bool = False) -> None:
        checkpoint.check_rank_count(ranks.count)
        self.checkpoint = checkpoint
        self.ranks = ranks
        self.family = family_module(checkpoint, "model")
        self._unused_weights: tuple[str, ...] = getattr(self.family, "UNUSED_WEIGHTS", ())
        try:
            self.decoder: DecoderConfig = replace(self.family.decoder_config(checkpoint), int8=int8)
            self.vision: VisionConfig = self.family.vision_config(checkpoint)
        except KeyError as error:
            raise CheckpointError(f"config.json lacks {error}") from error

    @property
    def stored_dtype(self) -> torch.dtype:
        for config in self.checkpoint.config, self.checkpoint.text_config:
            name = config.get("dtype") or config.get("torch_dtype")
            if name:
                return getattr(torch, name)
        return torch.float32

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """Return how much memory this rank's weights will take. Padding and int8's scales add a little to it."""
        stored = count_values(self.checkpoint).items()
        counts = {
            self.family.rename(name): count for name, count in stored if not name.startswith(self._unused_weights)
        }
        total = 0
        for name, count in counts.items():
            if not name.startswith(("decoder.", "lm_head.")):  # the vision tower, which each rank has whole
                total += count * dtype.itemsize
                continue
            is_only_looked_up = name.startswith("decoder.embed_tokens.") and "lm_head.weight" in counts
            itemsize = 1 if self.decoder.int8 and not is_only_looked_up else dtype.itemsize
            total += count * itemsize // self.ranks.count
        return total

    def layer_shapes(self, page_size: int) -> list[LayerShape]:
        """Return the shapes of the layers that this rank will run, in the decoder and in the vision tower."""
        decoder = AttentionShape(
            heads=self.decoder.heads // self.ranks.count,
            kv_heads=self.decoder.kv_heads_per_rank(self.ranks.count),
            head_dim=self.decoder.head_dim,
            page_size=page_size,
            causal=True,
            is_normed=self.decoder.qk_norm,
            rotary_dim=2 * len(self.decoder.mrope.frequencies),
        )
        vision = AttentionShape(
            heads=self.vision.heads,
            kv_heads=self.vision.heads,
            head_dim=self.vision.head_dim,
            page_size=VISION_PAGE_SIZE,
            causal=False,
        )
        shapes: list[LayerShape] = [decoder, vision]
        if deltanet := self.decoder.deltanet:
            shapes.append(deltanet.shape_per_rank(self.ranks.count))
        if experts := self.decoder.experts:
            shapes.append(ExpertsShape(experts.count, experts.active))
        return shapes

    def load(self, kernels: Kernels) -> Model:
        """Read this rank's weights. One that is missing, misshapen or left over raises a `CheckpointError`."""
        weights = Weights(self.checkpoint, self.family.rename, kernels, self.ranks, self._unused_weights)
        decoder = Decoder(self.decoder, weights)
        tower = self.family.Tower(self.vision, self.checkpoint, weights)
        weights.finish()
        return Model(decoder, tower)
