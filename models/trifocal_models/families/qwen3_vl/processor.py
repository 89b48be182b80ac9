"""Qwen2-VL's processor, with a video written as timestamps and images in turn."""

import numpy as np

from trifocal_models.families.qwen2_vl import processor as qwen2_vl
from trifocal_models.families.qwen2_vl.processor import Grid, PixelRange, VideoTokens
from trifocal_models.processor import Clip, text_positions


class Processor(qwen2_vl.Processor):
    respellings = {"<|vision_start|><|video_pad|><|vision_end|>": "<|video_pad|>"}  # noqa: RUF012
    tokens_between_steps = 12  # a timestamp of up to four digits of seconds, and the two that frame a step

    def frame_pixel_range(self, steps: int) -> PixelRange:
        """Share the checkpoint's limits, which are for the whole video, among its frames."""
        whole = super().frame_pixel_range(steps)
        frames = steps * self.temporal_patch_size
        return PixelRange(whole.least / frames, whole.most / frames)

    def video_tokens(self, clip: Clip, steps: int, grid: Grid) -> VideoTokens:
        """Return what stands in the prompt for a video: for each step, a timestamp and then an image."""
        ids: list[int] = []
        positions = []
        start = 0
        for step in range(steps):
            times = clip.times[step * self.temporal_patch_size : (step + 1) * self.temporal_patch_size]
            opening = self.encode(f"<{(times[0] + times[-1]) / 2:.1f} seconds><|vision_start|>")
            ids += opening
            ids += [self.video_marker_id] * grid.tokens
            ids += self.encode("<|vision_end|>")
            for relative in text_positions(len(opening)), grid.positions(), text_positions(1):
                positions.append(relative + start)
                start += int(relative.max()) + 1
        return VideoTokens(ids, np.concatenate(positions, axis=1))
