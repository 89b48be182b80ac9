import torch
from torch import Tensor

from trifocal_kernels.operands import Activation, Rotation
from trifocal_models.checkpoint import Checkpoint
from trifocal_models.decoder_config import DecoderConfig, read_decoder_config, rotary_frequencies
from trifocal_models.vision import VisionBlock, VisionConfig, VisionTower
from trifocal_models.weights import Weights, replace_prefix

_EPSILON = 1e-6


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
        patch_size=vision.get("patch_size", 14),
        merge_size=vision.get("spatial_merge_size", 2),
        activation_name=vision.get("hidden_act", "quick_gelu"),
    )


class Tower(VisionTower):
    def __init__(self, config: VisionConfig, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(config, checkpoint, weights)
        width, patch, device = config.width, config.patch_size, self.kernels.device
        self.frames_per_patch = checkpoint.config.get("vision_config", {}).get("temporal_patch_size", 2)
        convolution = weights.tensor("visual.patch_embed.proj.weight", width, 3, self.frames_per_patch, patch, patch)
        self.patch_embedding = self.kernels.pack(convolution.movedim(1, -1).flatten(1))
        self.blocks = [self._block(weights, f"visual.blocks.{index}") for index in range(config.layers)]
        joined = width * config.merge_size**2
        self.merger_norm = weights.layer_norm("visual.merger.ln_q", width, _EPSILON)
        self.merger = [
            weights.linear({"visual.merger.mlp.0": joined}, joined, Activation.GELU, bias=True),
            weights.linear({"visual.merger.mlp.2": checkpoint.text_config["hidden_size"]}, joined, bias=True),
        ]
        # Half of the frequencies follow a patch's row, and half its column.
        self.frequencies = rotary_frequencies(10000.0, config.head_dim // 2).repeat(2).to(device)
        self.axes = torch.tensor([1, 2], dtype=torch.int32).repeat_interleave(config.head_dim // 4).to(device)

    def _block(self, weights: Weights, name: str) -> VisionBlock:
        width, mlp = self.config.width, self.config.mlp_size
        return VisionBlock(
            attention_norm=weights.layer_norm(f"{name}.norm1", width, _EPSILON),
            qkv=weights.linear({f"{name}.attn.qkv": 3 * width}, width, bias=True),
            output=weights.linear({f"{name}.attn.proj": width}, width, bias=True),
            mlp_norm=weights.layer_norm(f"{name}.norm2", width, _EPSILON),
            up=weights.linear({f"{name}.mlp.fc1": mlp}, width, self.config.activation, bias=True),
            down=weights.linear({f"{name}.mlp.fc2": width}, mlp, bias=True),
        )

    def embed(self, pixels: Tensor, positions: Tensor) -> Tensor:
        # A still image counts as a clip of identical frames.
        return self.kernels.linear(pixels.repeat(1, self.frames_per_patch), self.patch_embedding)

    def rotation(self, positions: Tensor) -> Rotation:
        return Rotation(positions, self.frequencies, self.axes)
