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
    """From either layout to the original's names, but for the decoder's."""
    name = replace_prefix(name.removeprefix("model."), _PREFIXES)
    for theirs, original in _PARTS.items():
        name = name.replace(theirs, original)
    return name


def decoder_config(checkpoint: Checkpoint) -> DecoderConfig:
    is_qwen = checkpoint.text_config.get("model_type", "qwen2") == "qwen2"
    tied = checkpoint.config["model_type"] == "internvl"  # which a stored head overrules
    return read_decoder_config(checkpoint, {"qkv_bias": is_qwen, "rope_theta": 1e4, "tie_word_embeddings": tied})


def vision_config(checkpoint: Checkpoint) -> VisionConfig:
    vision, merge = checkpoint.config["vision_config"], round(1 / checkpoint.config.get("downsample_ratio", 0.5))
    return VisionConfig(
        width=vision.get("hidden_size", 1024),
        mlp_size=vision.get("intermediate_size", 4096),
        layers=vision.get("num_hidden_layers", 24),
        heads=vision.get("num_attention_heads", 16),
        activation_name=vision.get("hidden_act", "gelu"),
        patch_config=PatchConfig(square_side(vision.get("patch_size", 14)), merge, has_class_token=True),
    )


class Tower(VisionTower):
    def __init__(self, config: VisionConfig, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(config, checkpoint, weights)
        self.settings, width, patch = checkpoint.config["vision_config"], config.width, config.patch_config.patch_size
        self.epsilon = self.settings.get("layer_norm_eps", 1e-6)
        name, side = "vision_model.embeddings", square_side(self.settings.get("image_size", 448)) // patch
        self.patch_embedding = weights.convolution(f"{name}.patch_embedding", width, patch, patch)
        table = weights.plain(f"{name}.position_embedding", 1, 1 + side * side, width)[0]
        self.class_token = weights.plain(f"{name}.class_embedding", 1, 1, width)[0] + table[:1]
        self.position_embeddings = table[1:].view(side, side, width)
        self.blocks = [self._block(weights, f"vision_model.encoder.layers.{index}") for index in range(config.layers)]
        joined, hidden = width * config.patch_config.merge_size**2, checkpoint.text_config["hidden_size"]
        layers = weights.mlp("mlp1.1", "mlp1.3", joined, hidden, Activation.GELU, outputs=hidden)
        self.merger = Merger(weights.layer_norm("mlp1.0", joined, 1e-5), list(layers))

    def _block(self, weights: Weights, name: str) -> VisionBlock:
        width, mlp, settings = self.config.width, self.config.mlp_size, self.settings
        is_fused = f"{name}.attn.qkv.weight" in weights
        qkv = {f"{name}.attn.qkv": 3 * width} if is_fused else {f"{name}.attn.{part}_proj": width for part in "qkv"}
        normed = "qk" if settings.get("qk_normalization") or settings.get("use_qk_norm") else ""
        return VisionBlock(
            attention_norm=self._norm(weights, f"{name}.norm1"),
            qkv=weights.linear(qkv, width, bias=settings.get("qkv_bias") or settings.get("attention_bias", False)),
            output=weights.linear({f"{name}.attn.proj": width}, width, bias=True, scale=f"{name}.ls1"),
            mlp_norm=self._norm(weights, f"{name}.norm2"),
            up=weights.linear({f"{name}.mlp.fc1": mlp}, width, self.config.activation, bias=True),
            down=weights.linear({f"{name}.mlp.fc2": width}, mlp, bias=True, scale=f"{name}.ls2"),
            query_key_norms=tuple(weights.rms_norm(f"{name}.attn.{part}_norm", width, self.epsilon) for part in normed),
        )

    def _norm(self, weights: Weights, name: str) -> Norm:
        read = weights.layer_norm if f"{name}.bias" in weights else weights.rms_norm
        return read(name, self.config.width, self.epsilon)

    def embed(self, pixels: Tensor, positions: Tensor, grids: Tensor) -> Tensor:
        x = self.kernels.linear(
            pixels, self.patch_embedding, residual=self.position_embeddings[positions[1], positions[2]]
        )
        return torch.where(positions[0, :, None] > 0, self.class_token, x)
