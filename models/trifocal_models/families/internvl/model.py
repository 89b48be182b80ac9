"""InternVL's weights: a Qwen2 or Llama decoder, and an InternViT tower with a class token and layer scales."""

import torch
from torch import Tensor

from trifocal_kernels.operands import Activation, Norm
from trifocal_models.families.internvl.processor import square_side
from trifocal_models.layers.config import DecoderConfig, read_decoder_config
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.loading.weights import Weights, replace_prefix
from trifocal_models.vision.patches import PatchConfig
from trifocal_models.vision.tower import Merger, VisionBlock, VisionConfig, VisionTower

_PREFIXES = {
    "language_model.lm_head.": "lm_head.",
    "language_model.model.": "decoder.",
    "language_model.": "decoder.",
    "vision_tower.": "vision_model.",
    "multi_modal_projector.layer_norm.": "mlp1.0.",
    "multi_modal_projector.linear_1.": "mlp1.1.",
    "multi_modal_projector.linear_2.": "mlp1.3.",
}
_PARTS = {
    ".encoder.layer.": ".encoder.layers.",
    ".cls_token": ".class_embedding",
    ".position_embeddings": ".position_embedding",
    ".patch_embeddings.projection": ".patch_embedding",
    ".lambda_": ".ls",
    ".layernorm_before": ".norm1",
    ".layernorm_after": ".norm2",
    ".attention.projection_layer": ".attn.proj",
    ".attention.": ".attn.",
}


def rename(name: str) -> str:
    """Give a weight of either layout its name in the original layout, except that the decoder's are `decoder.*`."""
    name = replace_prefix(name.removeprefix("model."), _PREFIXES)
    for theirs, original in _PARTS.items():
        name = name.replace(theirs, original)
    return name


def decoder_config(checkpoint: Checkpoint) -> DecoderConfig:
    is_qwen = checkpoint.text_config.get("model_type", "qwen2") == "qwen2"
    tied = checkpoint.config["model_type"] == "internvl"  # which a stored head overrules
    return read_decoder_config(checkpoint, {"qkv_bias": is_qwen, "rope_theta": 1e4, "tie_word_embeddings": tied})


def vision_config(checkpoint: Checkpoint) -> VisionConfig:
    vision = checkpoint.config["vision_config"]
    merge_size = round(1 / checkpoint.config.get("downsample_ratio", 0.5))
    return VisionConfig(
        width=vision.get("hidden_size", 1024),
        mlp_size=vision.get("intermediate_size", 4096),
        layers=vision.get("num_hidden_layers", 24),
        heads=vision.get("num_attention_heads", 16),
        activation_name=vision.get("hidden_act", "gelu"),
        patch_config=PatchConfig(square_side(vision.get("patch_size", 14)), merge_size, has_class_token=True),
    )


class Tower(VisionTower):
    def __init__(self, config: VisionConfig, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(config, checkpoint, weights)
        self.settings = checkpoint.config["vision_config"]
        self.epsilon = self.settings.get("layer_norm_eps", 1e-6)
        width = config.width
        patch = config.patch_config.patch_size

        name = "vision_model.embeddings"
        side = square_side(self.settings.get("image_size", 448)) // patch  # of a tile, in patches
        self.patch_embedding = weights.convolution(f"{name}.patch_embedding", width, patch, patch)
        table = weights.activation_tensor(f"{name}.position_embedding", 1, 1 + side * side, width)[0]
        self.class_token = weights.activation_tensor(f"{name}.class_embedding", 1, 1, width)[0] + table[:1]
        self.position_embeddings = table[1:].view(side, side, width)

        self.blocks = [self._block(weights, f"vision_model.encoder.layers.{index}") for index in range(config.layers)]
        hidden = checkpoint.text_config["hidden_size"]
        mlp = weights.mlp("mlp1.1", "mlp1.3", config.merged_width, hidden, Activation.GELU, outputs=hidden)
        self.merger = Merger(weights.layer_norm("mlp1.0", config.merged_width, 1e-5), mlp)

    def _block(self, weights: Weights, name: str) -> VisionBlock:
        width = self.config.width
        mlp_size = self.config.mlp_size
        if weights.has_layer(f"{name}.attn.qkv"):
            qkv = {f"{name}.attn.qkv": 3 * width}
        else:
            qkv = {f"{name}.attn.{part}_proj": width for part in "qkv"}
        has_qkv_bias = self.settings.get("qkv_bias") or self.settings.get("attention_bias", False)
        has_qk_norms = self.settings.get("qk_normalization") or self.settings.get("use_qk_norm")
        qk_norms = [f"{name}.attn.q_norm", f"{name}.attn.k_norm"] if has_qk_norms else []
        return VisionBlock(
            attention_norm=self._norm(weights, f"{name}.norm1"),
            qkv=weights.linear(qkv, width, bias=has_qkv_bias),
            output=weights.linear({f"{name}.attn.proj": width}, width, bias=True, layer_scale=f"{name}.ls1"),
            mlp_norm=self._norm(weights, f"{name}.norm2"),
            up=weights.linear({f"{name}.mlp.fc1": mlp_size}, width, self.config.activation, bias=True),
            down=weights.linear({f"{name}.mlp.fc2": width}, mlp_size, bias=True, layer_scale=f"{name}.ls2"),
            qk_norms=tuple(weights.rms_norm(norm, width, self.epsilon) for norm in qk_norms),
        )

    def _norm(self, weights: Weights, name: str) -> Norm:
        read = weights.layer_norm if f"{name}.bias" in weights else weights.rms_norm
        return read(name, self.config.width, self.epsilon)

    def embed(self, pixels: Tensor, positions: Tensor, grid_sizes: Tensor) -> Tensor:
        is_class_token, row, column = positions
        x = self.project(pixels, self.patch_embedding, residual=self.position_embeddings[row, column])
        return torch.where(is_class_token[:, None] > 0, self.class_token, x)
