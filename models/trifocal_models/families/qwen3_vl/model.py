import math
from dataclasses import replace
from itertools import product

from torch import Tensor

from trifocal_kernels.operands import Linear
from trifocal_models.families.qwen2_vl import model as qwen2_vl
from trifocal_models.layers.config import DecoderConfig, read_decoder_config
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.loading.weights import Weights
from trifocal_models.vision.tower import Merger, VisionBlock, VisionConfig

rename = qwen2_vl.rename


def decoder_config(checkpoint: Checkpoint) -> DecoderConfig:
    rotary = {"rope_theta": 5e5, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    return read_decoder_config(checkpoint, rotary | {"qk_norm": True, "head_dim": 128, "rms_norm_eps": 1e-6})


def vision_config(checkpoint: Checkpoint) -> VisionConfig:
    vision = checkpoint.config["vision_config"]
    return VisionConfig(
        width=vision["hidden_size"],
        mlp_size=vision["intermediate_size"],
        layers=vision["depth"],
        heads=vision.get("num_heads", 16),
        activation_name=vision.get("hidden_act", "gelu_pytorch_tanh"),
        patch_config=qwen2_vl.patch_config_of({"patch_size": 16} | vision),
    )


class Tower(qwen2_vl.Tower):
    def __init__(self, config: VisionConfig, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(config, checkpoint, weights)
        side = math.isqrt(self.settings.get("num_position_embeddings", 2304))
        self.learned = weights.plain("visual.pos_embed.weight", side * side, config.width).view(side, side, -1)

    def block(self, weights: Weights, index: int) -> VisionBlock:
        block, taps = super().block(weights, index), self.settings["deepstack_visual_indexes"]
        if index not in taps:
            return block
        name, joined = (
            f"visual.deepstack_merger_list.{taps.index(index)}",
            self.config.width * self.config.patch_config.merge_size**2,
        )
        return replace(block, tap=self._merger(weights, name, joined))

    def mlp(self, weights: Weights, name: str) -> tuple[Linear, Linear]:
        sizes = self.config.width, self.config.mlp_size
        return weights.mlp(f"{name}.linear_fc1", f"{name}.linear_fc2", *sizes, self.config.activation)

    def final_merger(self, weights: Weights) -> Merger:
        return self._merger(weights, "visual.merger", self.config.width)

    def _merger(self, weights: Weights, name: str, norm_width: int) -> Merger:
        norm = weights.layer_norm(f"{name}.norm", norm_width, qwen2_vl.EPSILON)
        return Merger(norm, self.merging(weights, f"{name}.linear_fc1", f"{name}.linear_fc2"))

    def embed(self, pixels: Tensor, positions: Tensor, grids: Tensor) -> Tensor:
        """The learned positions are a square, which is stretched over the frame bilinearly."""
        last = len(self.learned) - 1
        exact = positions[1:].float() * last / (grids - 1).clamp(min=1)  # [2, patches]
        low, fraction = exact.floor().long(), exact.frac()
        corners = (low, 1 - fraction), ((low + 1).clamp(max=last), fraction)
        learned = sum(
            self.learned[row[0], column[1]] * (down[0] * across[1])[:, None]
            for (row, down), (column, across) in product(corners, corners)
        )
        assert isinstance(learned, Tensor)
        return self.kernels.linear(pixels, self.patch_embedding, residual=learned.to(pixels.dtype))
