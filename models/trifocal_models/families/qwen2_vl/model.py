import torch
from torch import Tensor

from trifocal_kernels.operands import Activation, Linear, Norm, Rotation
from trifocal_models.layers.config import DecoderConfig, read_decoder_config, rotary_frequencies
from trifocal_models.loading.checkpoint import Checkpoint, Json
from trifocal_models.loading.weights import Weights, replace_prefix
from trifocal_models.vision.patches import PatchConfig
from trifocal_models.vision.tower import Merger, VisionBlock, VisionConfig, VisionTower

EPSILON = 1e-6


def rename(name: str) -> str:
    return replace_prefix(name, {"model.visual.": "visual.", "model.language_model.": "decoder.", "model.": "decoder."})


def decoder_config(checkpoint: Checkpoint) -> DecoderConfig:
    defaults = {"qkv_bias": True, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    return read_decoder_config(checkpoint, defaults | {"max_position_embeddings": 32768})


def vision_config(checkpoint: Checkpoint) -> VisionConfig:
    vision = checkpoint.config.get("vision_config", {})
    width = vision.get("embed_dim", 1280)
    return VisionConfig(
        width=width,
        mlp_size=int(width * vision.get("mlp_ratio", 4)),
        layers=vision.get("depth", 32),
        heads=vision.get("num_heads", 16),
        activation_name=vision.get("hidden_act", "quick_gelu"),
        patch_config=patch_config_of(vision),
    )


def patch_config_of(vision: Json) -> PatchConfig:
    return PatchConfig(
        vision.get("patch_size", 14), vision.get("spatial_merge_size", 2), vision.get("temporal_patch_size", 2)
    )


class Tower(VisionTower):
    """The later Qwen families change it by overriding these methods."""

    def __init__(self, config: VisionConfig, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(config, checkpoint, weights)
        self.settings, self.hidden_size = (
            checkpoint.config.get("vision_config", {}),
            checkpoint.text_config["hidden_size"],
        )
        patch_config, device = config.patch_config, self.kernels.device
        self.patch_embedding = weights.convolution(
            "visual.patch_embed.proj", config.width, patch_config.depth, *[patch_config.patch_size] * 2
        )
        self.blocks = [self.block(weights, index) for index in range(config.layers)]
        self.merger = self.final_merger(weights)
        # Half of the frequencies follow a patch's row, and half its column.
        self.frequencies = rotary_frequencies(10000.0, config.head_dim // 2).repeat(2).to(device)
        self.axes = torch.tensor([1, 2], dtype=torch.int32).repeat_interleave(config.head_dim // 4).to(device)

    def block(self, weights: Weights, index: int) -> VisionBlock:
        name, width = f"visual.blocks.{index}", self.config.width
        return VisionBlock(
            self.norm(weights, f"{name}.norm1"),
            weights.linear({f"{name}.attn.qkv": 3 * width}, width, bias=True),
            weights.linear({f"{name}.attn.proj": width}, width, bias=True),
            self.norm(weights, f"{name}.norm2"),
            *self.mlp(weights, f"{name}.mlp"),
        )

    def norm(self, weights: Weights, name: str) -> Norm:
        return weights.layer_norm(name, self.config.width, EPSILON)

    def mlp(self, weights: Weights, name: str) -> tuple[Linear, Linear]:
        return weights.mlp(
            f"{name}.fc1", f"{name}.fc2", self.config.width, self.config.mlp_size, self.config.activation
        )

    def final_merger(self, weights: Weights) -> Merger:
        return Merger(
            self.norm(weights, "visual.merger.ln_q"),
            self.merging(weights, "visual.merger.mlp.0", "visual.merger.mlp.2"),
        )

    def merging(self, weights: Weights, first: str, second: str) -> list[Linear]:
        joined = self.config.width * self.config.patch_config.merge_size**2
        return list(weights.mlp(first, second, joined, joined, Activation.GELU, outputs=self.hidden_size))

    def embed(self, pixels: Tensor, positions: Tensor, grids: Tensor) -> Tensor:
        return self.kernels.linear(pixels, self.patch_embedding)

    def rotation(self, positions: Tensor) -> Rotation:
        return Rotation(positions, self.frequencies, self.axes)
