import math
from itertools import chain

import numpy as np
from PIL import Image

from trifocal_models import processor
from trifocal_models.loading.checkpoint import Json
from trifocal_models.processor import Clip, PreparedImage, UnusableMediaError

_MAX_ASPECT_RATIO = 200

Grid = tuple[int, int]  # rows and columns of tokens


class Processor(processor.Processor):
    marker, video_marker = "<|image_pad|>", "<|video_pad|>"
    inline_marker = "<|vision_start|><|image_pad|><|vision_end|>"
    cpu_max_pixels = 1024**2  # the checkpoints' own limit turns a phone photo into 15,000 tokens
    tokens_between_frames = 0

    @property
    def side(self) -> int:
        """Of a token, in pixels."""
        return self.config.get("patch_size", 14) * self.config.get("merge_size", 2)

    @property
    def depth(self) -> int:
        return self.config.get("temporal_patch_size", 2)

    def prepare(self, image: Image.Image, max_pixels: int | None = None) -> PreparedImage:
        least, most = pixel_range(self.config)
        grid = self.grid(image.height, image.width, least, self._limit(most, max_pixels))
        positions = np.indices((1, *grid)).reshape(3, -1)
        return self._prepared(self._resized(image, grid)[None], [self.marker_id] * math.prod(grid), positions)

    def prepare_video(self, clip: Clip, max_tokens: int, max_pixels: int | None = None) -> PreparedImage:
        first = next(frames := iter(clip.frames))
        steps = -(-len(clip.times) // self.depth)
        tokens_per_step = max(1, max_tokens // steps - self.tokens_between_frames)
        least, most = self.frame_pixel_range(steps)
        most = min(self._limit(most, max_pixels), tokens_per_step * self.side**2)
        rows, columns = self.grid(first.height, first.width, least, most)
        pixels = np.empty((steps, rows * self.side, columns * self.side, self.depth, 3), np.uint8)
        for index, frame in enumerate(chain([first], frames)):
            # It also fills the rest of its step, where the last frame is to be repeated.
            pixels[index // self.depth, :, :, index % self.depth :] = self._resized(frame, (rows, columns))[:, :, None]
        return self._prepared(pixels.reshape(*pixels.shape[:3], -1), *self.video_tokens(clip, steps, (rows, columns)))

    def frame_pixel_range(self, steps: int) -> tuple[float, float]:
        return pixel_range(self.checkpoint.video_config or self.config)

    def video_tokens(self, clip: Clip, steps: int, grid: Grid) -> tuple[list[int], np.ndarray]:
        """Their ids and positions. Time is the step's index."""
        return [self.video_marker_id] * (steps * math.prod(grid)), np.indices((steps, *grid)).reshape(3, -1)

    def grid(self, height: int, width: int, least: float, most: float) -> Grid:
        """Near the image's own size, with from `least` to `most` pixels."""
        if max(height, width) > _MAX_ASPECT_RATIO * min(height, width):
            raise UnusableMediaError(
                f"it is {width}x{height}, and this model takes aspect ratios up to {_MAX_ASPECT_RATIO}"
            )
        side, least = self.side, min(least, most)
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > most:
            shrink = math.sqrt(height * width / most)
            return max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side))
        if rows * columns * side**2 < least:
            grow = math.sqrt(least / (height * width))
            rows, columns = math.ceil(height * grow / side), math.ceil(width * grow / side)
            if least == most:  # a limit that is below the checkpoint's least must hold
                return max(1, math.floor(height * grow / side)), max(1, math.floor(width * grow / side))
        return rows, columns

    def _resized(self, image: Image.Image, grid: Grid) -> np.ndarray:
        size = grid[1] * self.side, grid[0] * self.side
        return np.asarray(image.resize(size, self.config.get("resample", Image.Resampling.BICUBIC)))


def pixel_range(config: Json) -> tuple[float, float]:
    size = config.get("size") or {}
    least = config.get("min_pixels") or size.get("min_pixels") or size.get("shortest_edge") or 56 * 56
    return least, config.get("max_pixels") or size.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280
