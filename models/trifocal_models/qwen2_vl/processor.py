import math

import numpy as np
from PIL import Image

from trifocal_models import processor
from trifocal_models.processor import PreparedImage, UnusableImageError

_MAX_ASPECT_RATIO = 200


class Processor(processor.Processor):
    marker = "<|image_pad|>"
    inline_marker = "<|vision_start|><|image_pad|><|vision_end|>"
    cpu_max_pixels = 1024**2  # the checkpoints' own limit turns a phone photo into 15,000 tokens

    def prepare(self, image: Image.Image) -> PreparedImage:
        side = self.config.get("patch_size", 14) * self.config.get("merge_size", 2)
        rows, columns = self._grid(image.height, image.width, side)
        resized = image.resize((columns * side, rows * side), self.config.get("resample", Image.Resampling.BICUBIC))
        positions = np.indices((1, rows, columns)).reshape(3, -1)
        return self._prepared(np.asarray(resized)[None], [self.marker_id] * (rows * columns), positions)

    def _grid(self, height: int, width: int, side: int) -> tuple[int, int]:
        """Rows and columns of tokens, each `side` pixels square: near the image's own size, within the limits."""
        if max(height, width) > _MAX_ASPECT_RATIO * min(height, width):
            raise UnusableImageError(
                f"it is {width}x{height}, and this model takes aspect ratios up to {_MAX_ASPECT_RATIO}"
            )
        size = self.config.get("size") or {}
        most = self.max_pixels or self.config.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280
        least = min(most, self.config.get("min_pixels") or size.get("shortest_edge") or 56 * 56)
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > most:
            shrink = math.sqrt(height * width / most)
            return max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side))
        if rows * columns * side**2 < least:
            grow = math.sqrt(least / (height * width))
            return math.ceil(height * grow / side), math.ceil(width * grow / side)
        return rows, columns
