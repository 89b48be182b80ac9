"""Qwen2.5-VL's weights. Its tower has window attention, RMSNorm and a gated MLP."""

from dataclasses import replace

from trifocal_kernels.operands import Activation, Norm
from trifocal_models.families.qwen2_vl import model as qwen2_vl
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError
from trifocal_models.loading.weights import Mlp, Weights
from trifocal_models.vision.tower import VisionBlock, VisionConfig

rename = qwen2_vl.rename
decoder_config = qwen2_vl.decoder_config


def vision_config(checkpoint: Checkpoint) -> VisionConfig:
    vision = checkpoint.config["vision_config"]
    activation = vision.get("hidden_act", "silu")
    if activation != "silu":
        raise CheckpointError(f"the vision tower's activation {activation!r} is not supported")
    patch_config = qwen2_vl.read_patch_config(vision)
    window_size = vision.get("window_size", 112) // patch_config.merge_size // patch_config.patch_size
    return VisionConfig(
        width=vision["hidden_size"],
        mlp_size=vision.get("intermediate_size", 3420),
        layers=vision.get("depth", 32),
        heads=vision.get("num_heads", 16),
        activation_name=activation,
        patch_config=replace(patch_config, window_size=window_size),
    )


class Tower(qwen2_vl.Tower):
    def load_block(self, weights: Weights, index: int) -> VisionBlock:
        has_full_attention = index in self.settings.get("fullatt_block_indexes", [7, 15, 23, 31])
        return replace(super().load_block(weights, index), is_windowed=not has_full_attention)

    def load_norm(self, weights: Weights, name: str) -> Norm:
        return weights.rms_norm(name, self.config.width, qwen2_vl.EPSILON)

    def load_mlp(self, weights: Weights, name: str) -> Mlp:
        width = self.config.width
        size = self.config.mlp_size
        padded = slice(0, -(-size // 8) * 8)  # cuBLAS is much slower on rows that are no multiple of 16 bytes
        gate_up = {f"{name}.gate_proj": size, f"{name}.up_proj": size}
        return Mlp(
            up=weights.linear(gate_up, width, Activation.GATED_SILU, bias=True, rows=padded),
            down=weights.linear({f"{name}.down_proj": width}, size, bias=True, columns=padded),
        )
