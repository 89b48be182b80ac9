"""The torch-free half of a family: how an image becomes pixels and placeholder tokens."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from trifocal_models.checkpoint import Checkpoint


class UnusableImageError(ValueError):
    """The image was decoded, but this model cannot take it."""


@dataclass(frozen=True)
class PreparedImage:
    pixels: np.ndarray  # [frames, height, width, 3], uint8. Attention stays within a frame.
    token_ids: np.ndarray  # [n], what stands in the prompt for the image
    embedded: np.ndarray  # [n], bool: the tokens that take the vision tower's output
    positions: np.ndarray  # [3, n], counted from the image's first token
    digest: bytes


def text_positions(count: int) -> np.ndarray:  # [3, count]
    return np.broadcast_to(np.arange(count, dtype=np.int32), (3, count))


class Processor(ABC):
    marker: str  # the token that `prepare` expands
    inline_marker: str  # how a prompt refers to an image: the marker, and any tokens that frame it
    cpu_max_pixels: int | None = None  # replaces the checkpoint's own limit where a CPU could not keep up with it

    def __init__(self, checkpoint: Checkpoint, encode: Callable[[str], list[int]], max_pixels: int | None) -> None:
        self.config = checkpoint.image_config
        self.encode = encode
        self.max_pixels = max_pixels
        (self.marker_id,) = encode(self.marker)

    @abstractmethod
    def prepare(self, image: Image.Image) -> PreparedImage:
        """Resize an RGB image exactly as transformers does. This is the only place that counts image tokens."""

    def _prepared(self, pixels: np.ndarray, token_ids: list[int], positions: np.ndarray) -> PreparedImage:
        digest = hashlib.sha256(repr((sorted(self.config.items()), pixels.shape, token_ids)).encode())
        digest.update(np.ascontiguousarray(pixels).data)
        ids = np.array(token_ids, np.int32)
        return PreparedImage(pixels, ids, ids == self.marker_id, positions.astype(np.int32), digest.digest())
