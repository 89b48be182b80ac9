"""Qwen2-VL's weights: a Qwen2 decoder with M-RoPE, and a tower with rotary positions in two axes."""

import torch
from torch import Tensor

from trifocal_kernels.operands import Activation, Norm, Rotation
from trifocal_models.layers.config import DecoderConfig, read_decoder_config
from trifocal_models.layers.mrope import MRope, rotary_frequencies
from trifocal_models.loading.checkpoint import Checkpoint, Json
from trifocal_models.loading.weights import Mlp, Weights, replace_prefix
from trifocal_models.vision.patches import PatchConfig
from trifocal_models.vision.tower import Merger, VisionBlock, VisionConfig, VisionTower

EPSILON = 1e-6


def rename(name: str) -> str:
    return replace_prefix(name, {"model.visual.": "visual.", "model.language_model.": "decoder.", "model.": "decoder."})


def decoder_config(checkpoint: Checkpoint) -> DecoderConfig:
    defaults = {
        "qkv_bias": True,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "mrope_section": [16, 24, 24],
        "max_position_embeddings": 32768,
    }
    return read_decoder_config(checkpoint, defaults)


def vision_config(checkpoint: Checkpoint) -> VisionConfig:
    vision = checkpoint.config.get("vision_config", {})
    width = vision.get("embed_dim", 1280)
    return VisionConfig(
        width=width,
        mlp_size=int(width * vision.get("mlp_ratio", 4)),
        layers=vision.get("depth", 32),
        heads=vision.get("num_heads", 16),
        activation_name=vision.get("hidden_act", "quick_gelu"),
        patch_config=read_patch_config(vision),
    )


def read_patch_config(vision: Json) -> PatchConfig:
    return PatchConfig(
        patch_size=vision.get("patch_size", 14),
        merge_size=vision.get("spatial_merge_size", 2),
        temporal_patch_size=vision.get("temporal_patch_size", 2),
    )


class Tower(VisionTower):
    """Qwen2-VL's tower. The later Qwen families change it by overriding the `load_*` methods."""

    def __init__(self, config: VisionConfig, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(config, checkpoint, weights)
        self.settings = checkpoint.config.get("vision_config", {})
        self.hidden_size = checkpoint.text_config["hidden_size"]
        side = config.patch_config.patch_size
        window = config.patch_config.temporal_patch_size, side, side
        self.patch_embedding = weights.convolution("visual.patch_embed.proj", config.width, *window)
        self.blocks = [self.load_block(weights, index) for index in range(config.layers)]
        self.merger = self.load_merger(weights)
        # Half of the frequencies follow a patch's row, and half its column.
        frequencies = rotary_frequencies(10000.0, config.head_dim // 2).repeat(2)
        axes = torch.tensor([1, 2], dtype=torch.int32).repeat_interleave(config.head_dim // 4)
        self.mrope = MRope(frequencies, axes).to(self.kernels.device)

    def load_block(self, weights: Weights, index: int) -> VisionBlock:
        name = f"visual.blocks.{index}"
        width = self.config.width
        attention_norm = self.load_norm(weights, f"{name}.norm1")
        qkv = weights.linear({f"{name}.attn.qkv": 3 * width}, width, bias=True)
        output = weights.linear({f"{name}.attn.proj": width}, width, bias=True)
        mlp_norm = self.load_norm(weights, f"{name}.norm2")
        mlp = self.load_mlp(weights, f"{name}.mlp")
        return VisionBlock(attention_norm, qkv, output, mlp_norm, mlp.up, mlp.down)

    def load_norm(self, weights: Weights, name: str) -> Norm:
        return weights.layer_norm(name, self.config.width, EPSILON)

    def load_mlp(self, weights: Weights, name: str) -> Mlp:
        config = self.config
        return weights.mlp(f"{name}.fc1", f"{name}.fc2", config.width, config.mlp_size, config.activation)

    def load_merger(self, weights: Weights) -> Merger:
        norm = self.load_norm(weights, "visual.merger.ln_q")
        return Merger(norm, self.load_merger_mlp(weights, "visual.merger.mlp.0", "visual.merger.mlp.2"))

    def load_merger_mlp(self, weights: Weights, up: str, down: str) -> Mlp:
        width = self.config.merged_width
        return weights.mlp(up, down, width, width, Activation.GELU, outputs=self.hidden_size)

    def embed(self, pixels: Tensor, positions: Tensor, grid_sizes: Tensor) -> Tensor:
        return self.project(pixels, self.patch_embedding)

    def rotation(self, positions: Tensor) -> Rotation:
        return self.mrope.rotation(positions)
