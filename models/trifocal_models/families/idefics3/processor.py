import math
from collections.abc import Callable

import numpy as np
from PIL import Image

from trifocal_models import processor
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError
from trifocal_models.processor import PreparedImage, text_positions

_BORDER = "<fake_token_around_image>"
_MAX_EDGE = 4096

Size = tuple[int, int]  # width, height


class Processor(processor.Processor):
    marker = inline_marker = "<image>"

    def __init__(self, checkpoint: Checkpoint, encode: Callable[[str], list[int]], max_pixels: int | None) -> None:
        super().__init__(checkpoint, encode, max_pixels)
        self.tile = self.config["max_image_size"]["longest_edge"]
        patches = self.tile // checkpoint.config["vision_config"]["patch_size"]
        self.tile_text = self.marker * (patches // checkpoint.config.get("scale_factor", 2)) ** 2

    @staticmethod
    def check(checkpoint: Checkpoint) -> None:
        if (kind := checkpoint.text_config.get("model_type", "llama")) != "llama":
            raise CheckpointError(f"Idefics3 with a {kind!r} decoder is not supported, only with 'llama'")

    def prepare(self, image: Image.Image, max_pixels: int | None = None) -> PreparedImage:
        resample, tile = self.config.get("resample", Image.Resampling.LANCZOS), self.tile
        for size in self._resizes(image.size, self._limit(math.inf, max_pixels)):
            image = image.resize(size, resample)
        frames, text = [], ""
        if image.size != (tile, tile):
            for row in range(image.height // tile):
                for column in range(image.width // tile):
                    frames.append(image.crop((column * tile, row * tile, (column + 1) * tile, (row + 1) * tile)))
                    text += f"{_BORDER}<row_{row + 1}_col_{column + 1}>{self.tile_text}"
                text += "\n"
            text += "\n"
        frames.append(image.resize((tile, tile), resample))
        token_ids = self.encode(f"{text}{_BORDER}<global-img>{self.tile_text}{_BORDER}")
        return self._prepared(
            np.stack([np.asarray(frame) for frame in frames]), token_ids, text_positions(len(token_ids))
        )

    def _resizes(self, size: Size, max_pixels: float) -> tuple[Size, Size]:
        """An image is resized twice: to a longest edge, and then up to whole tiles."""
        tile, edge = self.tile, min(self.config["size"]["longest_edge"], _MAX_EDGE)
        while True:
            scaled = _with_longest_edge(size, edge, multiple=2, least=1)
            if not self.config.get("do_image_splitting", True):
                return scaled, (tile, tile)
            tiled = _with_longest_edge(scaled, -(-max(scaled) // tile) * tile, multiple=tile, least=tile)
            if tiled[0] * tiled[1] <= max_pixels or edge <= tile:
                return scaled, tiled
            edge = (edge - 1) // tile * tile


def _with_longest_edge(size: Size, edge: int, multiple: int, least: int) -> Size:
    """Scale to a longest edge, and round the other edge up to a multiple."""
    width, height = size
    aspect = width / height
    other = max(least, -(-int(edge / aspect if width >= height else edge * aspect) // multiple) * multiple)
    return (edge, other) if width >= height else (other, edge)
