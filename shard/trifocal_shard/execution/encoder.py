"""Takes the images of waiting rows from pixels to embeddings, and remembers embeddings by digest."""

import math
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass

import torch
from cachetools import LRUCache
from torch import Tensor

from trifocal_kernels.transfer import mark
from trifocal_models.vision.budget import Budget
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_shard.rows import ImageSpan, Interval

MAX_PAUSED = 2  # large images in the tower at once: each can hold a gigabyte of activations
_PIXEL_BYTES = 64 << 20  # asked of the router ahead of the tower


@dataclass(eq=False)
class _Image:
    span: ImageSpan
    flops_left: float
    pixels: Tensor | None = None
    embeddings: Tensor | None = None
    encoding: "_Encoding | None" = None
    encoded_in: Interval | None = None


@dataclass(frozen=True)
class _Encoding:
    images: list[_Image]
    progress: Generator[None, None, list[Tensor]]
    began: Callable[[], float]


class ImageStore:
    """An image that a waiting row needs is held apart from the cache, so that the cache's size never fails it."""

    def __init__(self, tower: DataParallelEncoder, cache_bytes: int) -> None:
        self.budget = Budget()
        self.encoded = 0
        self._tower = tower
        self._needed: dict[bytes, _Image] = {}
        self._cache: LRUCache[bytes, Tensor] = LRUCache(cache_bytes, getsizeof=lambda tensor: tensor.nbytes)

    def retain(self, spans: Iterable[ImageSpan]) -> None:
        """Say which images are needed now. Work on any other is abandoned."""
        before, self._needed = self._needed, {}
        for span in spans:
            if span.digest not in self._needed:
                self._needed[span.digest] = before.pop(span.digest) if span.digest in before else self._look_up(span)
        for image in before.values():
            image.encoding = None  # the two refer to each other, and would wait for the garbage collector

    def receive(self, digest: bytes, data: bytes) -> None:
        if (image := self._needed.get(digest)) and image.embeddings is None:
            image.pixels = torch.frombuffer(bytearray(data), dtype=torch.uint8).view(image.span.shape)

    def wanted(self, spans: Iterable[ImageSpan]) -> list[bytes]:
        """Of these images, most urgent first, the ones whose pixels should come next."""
        digests, room = [], _PIXEL_BYTES
        for digest in dict.fromkeys(span.digest for span in spans):
            image = self._needed[digest]
            if image.embeddings is None and room > 0:
                room -= math.prod(image.span.shape)
                if image.pixels is None:
                    digests.append(digest)
        return digests

    def flops_left(self, span: ImageSpan) -> float:
        return self._needed[span.digest].flops_left

    def embeddings(self, span: ImageSpan) -> Tensor:  # [tokens, levels, hidden]
        embeddings = self._needed[span.digest].embeddings
        assert embeddings is not None
        return embeddings

    def take_intervals(self, spans: Iterable[ImageSpan]) -> dict[bytes, Interval]:
        """When these images were encoded. Only the first to ask is told, so that an encoding is counted once."""
        intervals = {}
        for span in spans:
            if when := (image := self._needed[span.digest]).encoded_in:
                intervals[span.digest], image.encoded_in = when, None
        return intervals

    def is_paused(self, span: ImageSpan) -> bool:
        return self._needed[span.digest].encoding is not None

    def encode(self, span: ImageSpan) -> bool:
        """Work on the image as far as the budget goes, and say whether its embeddings are ready."""
        image = self._needed[span.digest]
        if image.pixels is not None and not image.encoding and image.flops_left > self.budget.left:
            paused = {id(other.encoding) for other in self._needed.values() if other.encoding}
            if len(paused) >= MAX_PAUSED:
                return False
        while image.embeddings is None and image.pixels is not None and self.budget.left > 0:
            encoding, before = image.encoding or self._start(image), self.budget.left
            try:
                next(encoding.progress)
            except StopIteration as finished:
                for member, embeddings in zip(encoding.images, finished.value, strict=True):
                    member.encoded_in = encoding.began, mark(self._tower.device)
                    self._finish(member, embeddings)
            image.flops_left = max(0, image.flops_left - (before - self.budget.left))
        return image.embeddings is not None

    def _look_up(self, span: ImageSpan) -> _Image:
        embeddings = self._cache.get(span.digest)
        return _Image(span, self._tower.flops(span.shape) if embeddings is None else 0, embeddings=embeddings)

    def _start(self, first: _Image) -> _Encoding:
        """Small images join in while all fit in this slice. So do others, while a rank would stand idle."""
        members, room = [first], self.budget.left - first.flops_left
        idle_ranks = self._tower.ranks.count - first.span.shape[0]
        for other in self._needed.values():
            if other is first or other.pixels is None or other.encoding:
                continue
            if other.flops_left <= room or (idle_ranks > 0 and other.flops_left <= 2 * first.flops_left):
                members.append(other)
                room, idle_ranks = room - other.flops_left, idle_ranks - other.span.shape[0]
        pixels = [member.pixels for member in members if member.pixels is not None]
        encoding = _Encoding(members, self._tower.encode(pixels, self.budget), mark(self._tower.device))
        for member in members:
            member.encoding = encoding
        return encoding

    def _finish(self, image: _Image, embeddings: Tensor) -> None:
        image.embeddings, image.pixels, image.encoding, image.flops_left = embeddings, None, None, 0
        self.encoded += 1
        if embeddings.nbytes <= self._cache.maxsize:
            self._cache[image.span.digest] = embeddings
