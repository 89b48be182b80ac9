"""The pixel cache: what the model's processor has lately made of files."""

import threading
from collections.abc import Callable

from cachetools import LRUCache

from trifocal_models.processor import PreparedImage
from trifocal_router.intake.media.files import PixelKey
from trifocal_router.telemetry import metrics


class PixelCache:
    """Keeps the most recently used, up to a size. It is safe to call from several threads."""

    def __init__(self, size_bytes: int) -> None:
        self._images: LRUCache[PixelKey, PreparedImage] = LRUCache(size_bytes, lambda image: image.nbytes)
        self._lock = threading.Lock()

    def get(self, key: PixelKey) -> PreparedImage | None:
        """Return the image if it is here. A miss is counted only by `put`, since a key may be asked for again."""
        with self._lock:
            image = self._images.get(key)
        if image is not None:
            metrics.PIXEL_CACHE["hit"].inc()
        return image

    def put(self, key: PixelKey, image: PreparedImage) -> None:
        metrics.PIXEL_CACHE["miss"].inc()
        if image.nbytes <= self._images.maxsize:
            with self._lock:
                self._images[key] = image

    def get_or_make(self, key: PixelKey, make: Callable[[], PreparedImage]) -> PreparedImage:
        image = self.get(key)
        if image is None:
            image = make()
            self.put(key, image)
        return image
