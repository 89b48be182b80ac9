"""Qwen2-VL's processor, with a video's M-RoPE time counted in seconds."""

import numpy as np

from trifocal_models.families.qwen2_vl import processor as qwen2_vl
from trifocal_models.families.qwen2_vl.processor import Grid, VideoTokens
from trifocal_models.processor import Clip


class Processor(qwen2_vl.Processor):
    def video_tokens(self, clip: Clip, steps: int, grid: Grid) -> VideoTokens:
        tokens = super().video_tokens(clip, steps, grid)
        # In float32 as in transformers, because the product is rounded down.
        per_second = np.float32(self.checkpoint.config["vision_config"].get("tokens_per_second", 4))
        seconds_per_step = np.float32(self.temporal_patch_size / clip.fps)
        times, _, _ = tokens.positions
        times[:] = times.astype(np.float32) * (per_second * seconds_per_step)
        return tokens
