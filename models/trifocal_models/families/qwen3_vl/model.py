"""Qwen3-VL's weights. Its tower has learned positions too, and DeepStack mergers after some of its blocks."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from trifocal_models.families.qwen2_vl import model as qwen2_vl
from trifocal_models.layers.config import DecoderConfig, read_decoder_config
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.loading.weights import Mlp, Weights
from trifocal_models.vision.tower import Merger, VisionBlock, VisionConfig

rename = qwen2_vl.rename


def decoder_config(checkpoint: Checkpoint) -> DecoderConfig:
    defaults = {
        "rope_theta": 5e5,
        "mrope_section": [24, 20, 20],
        "mrope_interleaved": True,
        "qk_norm": True,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
    }
    return read_decoder_config(checkpoint, defaults)


def vision_config(checkpoint: Checkpoint) -> VisionConfig:
    vision = checkpoint.config["vision_config"]
    return VisionConfig(
        width=vision["hidden_size"],
        mlp_size=vision["intermediate_size"],
        layers=vision["depth"],
        heads=vision.get("num_heads", 16),
        activation_name=vision.get("hidden_act", "gelu_pytorch_tanh"),
        patch_config=qwen2_vl.read_patch_config({"patch_size": 16} | vision),
    )


class Tower(qwen2_vl.Tower):
    def __init__(self, config: VisionConfig, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(config, checkpoint, weights)
        side = math.isqrt(self.settings.get("num_position_embeddings", 2304))
        table = weights.activation_tensor("visual.pos_embed.weight", side * side, config.width)
        self.position_embeddings = table.view(side, side, config.width)

    def load_block(self, weights: Weights, index: int) -> VisionBlock:
        block = super().load_block(weights, index)
        deepstack_blocks = self.settings.get("deepstack_visual_indexes", [])
        if index not in deepstack_blocks:
            return block
        name = f"visual.deepstack_merger_list.{deepstack_blocks.index(index)}"
        return replace(block, deepstack_merger=self._load_any_merger(weights, name, self.config.merged_width))

    def load_mlp(self, weights: Weights, name: str) -> Mlp:
        config = self.config
        return weights.mlp(f"{name}.linear_fc1", f"{name}.linear_fc2", config.width, config.mlp_size, config.activation)

    def load_merger(self, weights: Weights) -> Merger:
        return self._load_any_merger(weights, "visual.merger", self.config.width)

    def _load_any_merger(self, weights: Weights, name: str, norm_width: int) -> Merger:
        norm = weights.layer_norm(f"{name}.norm", norm_width, qwen2_vl.EPSILON)
        return Merger(norm, self.load_merger_mlp(weights, f"{name}.linear_fc1", f"{name}.linear_fc2"))

    def embed(self, pixels: Tensor, positions: Tensor, grid_sizes: Tensor) -> Tensor:
        """Embed the patches, and add the square of learned positions, stretched over the frame bilinearly."""
        _, row, column = positions
        rows, columns = grid_sizes
        column_neighbours = self._neighbours(column, columns)
        learned = torch.zeros(len(pixels), self.config.width, device=pixels.device)
        for learned_row, row_weight in self._neighbours(row, rows):
            for learned_column, column_weight in column_neighbours:
                learned += self.position_embeddings[learned_row, learned_column] * (row_weight * column_weight)[:, None]
        return self.project(pixels, self.patch_embedding, residual=learned.to(pixels.dtype))

    def _neighbours(self, position: Tensor, size: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return the two learned positions around each patch along one axis, each with its weight. All: [patches]."""
        last = len(self.position_embeddings) - 1
        exact = position.float() * last / (size - 1).clamp(min=1)
        before = exact.floor().long()
        after = (before + 1).clamp(max=last)
        fraction = exact.frac()
        return [(before, 1 - fraction), (after, fraction)]
