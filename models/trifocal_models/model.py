"""Builds a family's model from a checkpoint."""

from dataclasses import dataclass

import torch

from trifocal_kernels.check import AttentionShape, ExpertsShape, LayerShape, ProjectionStep
from trifocal_kernels.quantization import WeightFormat
from trifocal_kernels.reference import Kernels
from trifocal_models.families import family_module
from trifocal_models.layers.config import DecoderConfig
from trifocal_models.layers.decoder import Decoder
from trifocal_models.loading.adapters.config import naming_adapter
from trifocal_models.loading.adapters.file import AdapterFile
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError
from trifocal_models.loading.quantized.config import read_quantization
from trifocal_models.loading.quantized.readers import stored_formats
from trifocal_models.loading.quantized.rounding import rounded_formats, rounding_of
from trifocal_models.loading.tensors import tensor_sizes
from trifocal_models.loading.weights import Weights
from trifocal_models.ranks import ONE_RANK, Ranks
from trifocal_models.vision.patches import VISION_PAGE_SIZE
from trifocal_models.vision.tower import VisionConfig, VisionTower


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    tower: VisionTower


class ModelConfig:
    """What is known of a model before its weights are read, which is enough to choose and check the kernels."""

    def __init__(self, checkpoint: Checkpoint, ranks: Ranks = ONE_RANK, quantize: str | None = None) -> None:
        checkpoint.check_rank_count(ranks.count)
        self.checkpoint = checkpoint
        self.ranks = ranks
        self.family = family_module(checkpoint, "model")
        self.quantization = read_quantization(checkpoint, quantize)
        self._unused_weights: tuple[str, ...] = getattr(self.family, "UNUSED_WEIGHTS", ())
        try:
            self.decoder: DecoderConfig = self.family.decoder_config(checkpoint)
            self.vision: VisionConfig = self.family.vision_config(checkpoint)
        except KeyError as error:
            raise CheckpointError(f"config.json lacks {error}") from error

    @property
    def stored_dtype(self) -> torch.dtype:
        for config in self.checkpoint.config, self.checkpoint.text_config:
            name = config.get("dtype") or config.get("torch_dtype")
            if name in ("float16", "bfloat16", "float32"):
                return getattr(torch, name)
        return torch.float32

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """Return how much memory this rank's weights will take. Padding and scales add a little to it."""
        stored = tensor_sizes(self.checkpoint, self._unused_weights)
        sizes = {self.family.rename(name): size for name, size in stored.items()}
        if "lm_head.weight" not in sizes and self.quantization.rounding:  # the embeddings are rounded as the head
            sizes = {name.replace("decoder.embed_tokens.", "lm_head."): size for name, size in sizes.items()}
        total = 0.0
        for name, size in sizes.items():
            itemsize: float = dtype.itemsize
            if not size.is_float or "scale" in name:
                itemsize = size.itemsize
            elif rounding := rounding_of(self.quantization, name.removesuffix(".weight")):
                itemsize = 0.5 if rounding == WeightFormat.INT4 else 1
            total += size.values * itemsize * self._share_of(name)
        return int(total)

    def adapter_bytes(self, dtype: torch.dtype) -> int:
        """Return the least memory that `--lora-modules` take on this rank, which splits only one factor of a pair."""
        total = 0.0
        for adapter, folder in self.checkpoint.lora_modules.items():
            with naming_adapter(adapter):
                values = AdapterFile(folder, self.family.rename).values_by_weight()
            total += sum(count * dtype.itemsize * self._share_of(name) for name, count in values.items())
        return int(total)

    def _share_of(self, weight: str) -> float:
        """Return the part of a weight that this rank holds. Each has the whole vision tower."""
        return 1 / self.ranks.count if weight.startswith(("decoder.", "lm_head.")) else 1

    def layer_shapes(self, page_size: int) -> list[LayerShape]:
        """Return the shapes and formats of the layers that this rank will run, the vision tower's too."""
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
        stored = stored_formats(self.quantization)
        rounded = rounded_formats(self.quantization)
        shapes += [*stored, *rounded]
        if experts := self.decoder.experts:
            # A quantised checkpoint may have left its experts as they were.
            formats = [rounding_of(self.quantization, "decoder.layers.0.mlp.experts"), *stored]
            shapes += [ExpertsShape(experts.count, experts.active, format) for format in formats]
        if stored or len(rounded) > 1:
            shapes.append(ProjectionStep.CONCATENATE)
        if self.checkpoint.lora_modules:
            shapes.append(ProjectionStep.ADD_LORA)
        return shapes

    def load(self, kernels: Kernels) -> Model:
        """Read this rank's weights. One that is missing, misshapen or left over raises a `CheckpointError`."""
        weights = Weights(
            self.checkpoint, self.quantization, self.family.rename, kernels, self.ranks, self._unused_weights
        )
        decoder = Decoder(self.decoder, weights)
        tower = self.family.Tower(self.vision, self.checkpoint, weights)
        weights.finish()
        return Model(decoder, tower)
