import numpy as np

from trifocal_models.families.qwen2_vl import processor as qwen2_vl
from trifocal_models.processor import Clip


class Processor(qwen2_vl.Processor):
    def video_tokens(self, clip: Clip, steps: int, grid: qwen2_vl.Grid) -> tuple[list[int], np.ndarray]:
        ids, positions = super().video_tokens(clip, steps, grid)
        per_second = self.checkpoint.config["vision_config"].get("tokens_per_second", 4)
        # In float32 as in transformers, because the product is rounded down.
        positions[0] = positions[0].astype(np.float32) * (np.float32(per_second) * np.float32(self.depth / clip.fps))
        return ids, positions
