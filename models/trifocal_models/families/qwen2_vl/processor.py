"""Resizes an image or a video to a grid of Qwen2-VL's tokens, and gives each token its M-RoPE positions."""

import math
from collections.abc import Mapping
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from trifocal_models import processor
from trifocal_models.loading.checkpoint import Json
from trifocal_models.processor import (
    NO_PIXEL_LIMITS,
    Clip,
    PixelLimits,
    PreparedImage,
    Size,
    UnusableMediaError,
    check_min_pixels,
    with_area,
)

_MAX_ASPECT_RATIO = 200
_PAGE_PIXELS = 2 * 1024**2  # about 150 dpi on A4 or Letter. The checkpoints' own limit would be 15,000 tokens a page.


class Grid(NamedTuple):
    """The size of a frame, in tokens."""

    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    def within(self, tokens: int) -> "Grid":
        """Shorten the longer side, if need be, so that the grid has at most so many tokens."""
        short, long = sorted(self)
        short = min(short, tokens)
        long = min(long, tokens // short)
        return Grid(short, long) if self.rows <= self.columns else Grid(long, short)

    def positions(self, steps: int = 1) -> np.ndarray:
        """Return the time, the row and the column of each token of so many frames: [3, steps * tokens]."""
        return np.indices((steps, self.rows, self.columns)).reshape(3, -1)


class PixelRange(NamedTuple):
    least: float
    most: float


class VideoTokens(NamedTuple):
    ids: list[int]
    positions: np.ndarray  # [3, tokens]


class Processor(processor.Processor):
    """A video is cut into steps of `temporal_patch_size` frames, each of which the tower takes as one frame."""

    marker = "<|image_pad|>"
    video_marker = "<|video_pad|>"
    inline_marker = "<|vision_start|><|image_pad|><|vision_end|>"
    cpu_max_pixels = 1024**2  # the checkpoints' own limit turns a phone photo into 15,000 tokens
    tokens_between_steps = 0
    settable = processor.Processor.settable | {"size"}

    def overridden(self, config: Json, overrides: Mapping[str, Any]) -> Json:
        """Apply the overrides, with a `size` as pixel limits, since it would lose to the config's own `max_pixels`."""
        size = overrides.get("size", {})
        by_size = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
        limits = {name: value for name, value in by_size.items() if value}
        limits |= {name: value for name, value in overrides.items() if name != "size"}
        return super().overridden(config, limits)

    @property
    def token_side(self) -> int:  # in pixels
        return self.config.get("patch_size", 14) * self.config.get("merge_size", 2)

    @property
    def temporal_patch_size(self) -> int:
        return self.config.get("temporal_patch_size", 2)

    @property
    def checkpoint_max_pixels(self) -> float:
        return pixel_range(self.config).most

    def prepare(self, image: Image.Image, limits: PixelLimits = NO_PIXEL_LIMITS) -> PreparedImage:
        grid = self._image_grid(image.width, image.height, limits)
        return self._prepared_grid(self._resized(image, grid), grid)

    def page_size(self, width: float, height: float, limits: PixelLimits = NO_PIXEL_LIMITS) -> Size:
        size = with_area(width, height, max(_PAGE_PIXELS, limits.min_pixels or 0))
        return self._size_of(self._image_grid(size.width, size.height, limits))

    def prepare_resized(self, image: Image.Image) -> PreparedImage:
        side = self.token_side
        return self._prepared_grid(np.asarray(image), Grid(image.height // side, image.width // side))

    def prepared_bytes(self, width: int, height: int, limits: PixelLimits = NO_PIXEL_LIMITS) -> int:
        return 3 * self._image_grid(width, height, limits).tokens * self.token_side**2

    def prepare_video(self, clip: Clip, max_tokens: int, limits: PixelLimits = NO_PIXEL_LIMITS) -> PreparedImage:
        side = self.token_side
        steps = -(-len(clip.times) // self.temporal_patch_size)
        tokens_per_step = max(1, max_tokens // steps - self.tokens_between_steps)
        least, most = self.frame_pixel_range(steps)
        most = min(self._pixel_limit(most, limits), tokens_per_step * side**2)
        check_min_pixels(limits, most, "for each frame, `max_pixels`, --max-pixels or --max-video-tokens")
        frames = iter(clip.frames)
        first = next(frames)
        grid = self._smart_resize(first.height, first.width, limits.min_pixels or least, most)
        grid = grid.within(tokens_per_step)  # which rounding a side up can exceed

        pixels = np.empty((steps, grid.rows * side, grid.columns * side, self.temporal_patch_size, 3), np.uint8)
        frames = chain(iter([first]), frames)
        del first  # so that only one frame at a time is held at its full size
        for index, resized in enumerate(map(self._resized, frames, repeat(grid))):
            step, place = divmod(index, self.temporal_patch_size)
            # It also fills the rest of its step, where the last frame is to be repeated.
            pixels[step, :, :, place:] = resized[:, :, None]
        tokens = self.video_tokens(clip, steps, grid)
        return self._prepared(pixels.reshape(*pixels.shape[:3], -1), tokens.ids, tokens.positions, self._size_of(grid))

    def largest_image_shape(self) -> tuple[int, ...]:
        size = self._size_of(self._largest_grid(pixel_range(self.config).most))
        return 1, size.height, size.width, 3

    def largest_video_shape(self, max_tokens: int) -> tuple[int, ...]:
        """Return the largest frame, as often as makes up the tokens."""
        grid = self._largest_grid(self.frame_pixel_range(steps=1).most).within(max_tokens)
        steps = -(-max_tokens // grid.tokens)
        _, image_height, image_width, _ = self.largest_image_shape()
        if steps == 2 and grid.tokens * self.token_side**2 <= image_height * image_width:
            grid = grid.within(max_tokens // 2 + grid.rows)  # larger frames come alone, and then cost as an image does
        size = self._size_of(grid)
        return steps, size.height, size.width, 3 * self.temporal_patch_size

    def frame_pixel_range(self, steps: int) -> PixelRange:
        """Return the checkpoint's limits for each frame of a video of so many steps."""
        return pixel_range(self.video_config)

    def video_tokens(self, clip: Clip, steps: int, grid: Grid) -> VideoTokens:
        """Return what stands in the prompt for a video. A token's time is the index of its step."""
        return VideoTokens([self.video_marker_id] * (steps * grid.tokens), grid.positions(steps))

    def _prepared_grid(self, pixels: np.ndarray, grid: Grid) -> PreparedImage:  # [height, width, 3]
        return self._prepared(pixels[None], [self.marker_id] * grid.tokens, grid.positions(), self._size_of(grid))

    def _image_grid(self, width: int, height: int, limits: PixelLimits) -> Grid:
        least, most = pixel_range(self.config)
        most = self._pixel_limit(most, limits)
        check_min_pixels(limits, most, "`max_pixels` or --max-pixels")
        return self._smart_resize(height, width, limits.min_pixels or least, most)

    def _largest_grid(self, checkpoint_limit: float) -> Grid:
        """Return the most that a limit on pixels allows. `min_pixels` can reach it, and then both sides are rounded up.

        That adds most to a thin image: the thinnest of all, or the thinnest that has just over a whole number of rows.
        """
        tokens = self._pixel_limit(checkpoint_limit, NO_PIXEL_LIMITS) / self.token_side**2
        fewest_rows = math.sqrt(tokens / _MAX_ASPECT_RATIO)
        rows = math.ceil(fewest_rows)
        thinnest = Grid(rows, math.ceil(tokens / fewest_rows))
        return max(thinnest, Grid(rows + 1, math.ceil(tokens / rows)), key=lambda grid: grid.tokens)

    def _smart_resize(self, height: int, width: int, least: float, most: float) -> Grid:
        """Return a grid near the image's own size, with from `least` to `most` pixels."""
        if max(height, width) > _MAX_ASPECT_RATIO * min(height, width):
            raise UnusableMediaError(
                f"it is {width}x{height}, and this model takes aspect ratios up to {_MAX_ASPECT_RATIO}"
            )
        side = self.token_side
        is_below_least = most < least
        least = min(least, most)
        nearest = Grid(round(height / side), round(width / side))
        if nearest.tokens * side**2 > most:
            shrink = math.sqrt(height * width / most)
            return Grid(max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side)))
        if nearest.tokens * side**2 < least:
            grow = math.sqrt(least / (height * width))
            if is_below_least:  # a limit that is below the checkpoint's least must hold
                return Grid(max(1, math.floor(height * grow / side)), max(1, math.floor(width * grow / side)))
            return Grid(math.ceil(height * grow / side), math.ceil(width * grow / side))
        return nearest

    def _resized(self, image: Image.Image, grid: Grid) -> np.ndarray:
        return np.asarray(image.resize(self._size_of(grid), self.config.get("resample", Image.Resampling.BICUBIC)))

    def _size_of(self, grid: Grid) -> Size:
        return Size(grid.columns * self.token_side, grid.rows * self.token_side)


def pixel_range(config: Json) -> PixelRange:
    """Read a processor config's limits, under any of the names that they have had."""
    size = config.get("size") or {}
    return PixelRange(
        least=config.get("min_pixels") or size.get("min_pixels") or size.get("shortest_edge") or 56 * 56,
        most=config.get("max_pixels") or size.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280,
    )
