"""Idefics3's weights: a Llama decoder, and a SigLIP tower whose patches are merged by a pixel shuffle."""

import torch
from torch import Tensor

from trifocal_models.layers.config import DecoderConfig, read_decoder_config
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.loading.weights import Weights, replace_prefix
from trifocal_models.vision.patches import PatchConfig
from trifocal_models.vision.tower import Merger, VisionBlock, VisionConfig, VisionTower


def rename(name: str) -> str:
    return replace_prefix(name, {"model.text_model.": "decoder.", "model.vision_model.": "vision.", "model.": ""})


def decoder_config(checkpoint: Checkpoint) -> DecoderConfig:
    # Some checkpoints leave out every size that equals Llama's default.
    defaults = {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "vocab_size": 32000,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
    }
    return read_decoder_config(checkpoint, defaults)


def vision_config(checkpoint: Checkpoint) -> VisionConfig:
    vision = checkpoint.config["vision_config"]
    return VisionConfig(
        width=vision.get("hidden_size", 1152),
        mlp_size=vision.get("intermediate_size", 3072),
        layers=vision.get("num_hidden_layers", 12),
        heads=vision.get("num_attention_heads", 16),
        activation_name=vision.get("hidden_act", "gelu_pytorch_tanh"),
        patch_config=PatchConfig(vision["patch_size"], checkpoint.config.get("scale_factor", 2)),
    )


class Tower(VisionTower):
    def __init__(self, config: VisionConfig, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(config, checkpoint, weights)
        vision = checkpoint.config["vision_config"]
        width = config.width
        patch = config.patch_config.patch_size
        self.epsilon = vision.get("layer_norm_eps", 1e-6)
        self.patch_embedding = weights.convolution("vision.embeddings.patch_embedding", width, patch, patch)

        side = vision["image_size"] // patch  # of the square of learned positions
        tile_side = checkpoint.image_config["max_image_size"]["longest_edge"] // patch
        table = weights.activation_tensor("vision.embeddings.position_embedding.weight", side * side, width)
        nearest = _position_buckets(tile_side, side).to(table.device)
        self.position_embeddings = table.view(side, side, width)[nearest][:, nearest]  # [rows, columns, width]

        self.blocks = [self._block(weights, f"vision.encoder.layers.{index}") for index in range(config.layers)]
        norm = weights.layer_norm("vision.post_layernorm", width, self.epsilon)
        projection = {"connector.modality_projection.proj": decoder_config(checkpoint).hidden_size}
        self.merger = Merger(norm, [weights.linear(projection, config.merged_width, bias=False)])

    def _block(self, weights: Weights, name: str) -> VisionBlock:
        width = self.config.width
        mlp_size = self.config.mlp_size
        return VisionBlock(
            attention_norm=weights.layer_norm(f"{name}.layer_norm1", width, self.epsilon),
            qkv=weights.linear({f"{name}.self_attn.{part}_proj": width for part in "qkv"}, width, bias=True),
            output=weights.linear({f"{name}.self_attn.out_proj": width}, width, bias=True),
            mlp_norm=weights.layer_norm(f"{name}.layer_norm2", width, self.epsilon),
            up=weights.linear({f"{name}.mlp.fc1": mlp_size}, width, self.config.activation, bias=True),
            down=weights.linear({f"{name}.mlp.fc2": width}, mlp_size, bias=True),
        )

    def embed(self, pixels: Tensor, positions: Tensor, grid_sizes: Tensor) -> Tensor:
        _, row, column = positions
        return self.project(pixels, self.patch_embedding, residual=self.position_embeddings[row, column])


def _position_buckets(patches: int, learned: int) -> Tensor:
    """Return the learned position of each patch along a tile's side.

    transformers finds it by comparing float32 fractions, which for some sizes is not the obvious one.
    """
    fractions = torch.arange(patches, dtype=torch.float32) * (1.0 / torch.tensor(patches))
    return torch.bucketize(fractions, torch.arange(1 / learned, 1.0, 1 / learned), right=True)
