import math

import numpy as np

from trifocal_models.families.qwen2_vl import processor as qwen2_vl
from trifocal_models.processor import Clip, text_positions


class Processor(qwen2_vl.Processor):
    respellings = {"<|vision_start|><|video_pad|><|vision_end|>": "<|video_pad|>"}  # noqa: RUF012
    tokens_between_frames = 12  # a timestamp of up to four digits of seconds, and the two that frame a step

    def frame_pixel_range(self, steps: int) -> tuple[float, float]:
        """Its limits are for the whole video."""
        least, most = qwen2_vl.pixel_range(self.checkpoint.video_config or self.config)
        return least / (steps * self.depth), most / (steps * self.depth)

    def video_tokens(self, clip: Clip, steps: int, grid: qwen2_vl.Grid) -> tuple[list[int], np.ndarray]:
        """Each step is an image after a timestamp."""
        ids: list[int] = []
        positions, start = [], 0
        for step in range(steps):
            times = clip.times[step * self.depth : (step + 1) * self.depth]
            opening = self.encode(f"<{(times[0] + times[-1]) / 2:.1f} seconds><|vision_start|>")
            ids += [*opening, *[self.video_marker_id] * math.prod(grid), *self.encode("<|vision_end|>")]
            for relative in text_positions(len(opening)), np.indices((1, *grid)).reshape(3, -1), text_positions(1):
                positions.append(relative + start)
                start += int(relative.max()) + 1
        return ids, np.concatenate(positions, axis=1)
