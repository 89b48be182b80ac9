"""The encoder cache: the images of prefilling rows on their way from pixels to embeddings, and earlier ones."""

import math
from collections.abc import Generator, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from trifocal_kernels.timestamp import Timestamp
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.state.group import EncodingTime, ImageSpan

_PIXEL_BYTES_AHEAD = 64 << 20  # asked of the router before the vision tower needs them


@dataclass(eq=False)
class EncoderJob:
    """Images that go through the vision tower together, with one adapter. The work may pause and go on later."""

    images: list["NeededImage"]
    flops_left: float
    is_end_planned: bool = False
    progress: Generator[None, None, list[Tensor]] | None = None  # from its first launch on
    started: Timestamp | None = None


@dataclass(eq=False)
class NeededImage:
    """An image that a row needs. It has its pixels first, then also a job, and at last only embeddings."""

    span: ImageSpan
    flops: float | None = None  # of encoding it alone, once a plan has needed that
    pixels: Tensor | None = None
    job: EncoderJob | None = None
    embeddings: Tensor | None = None  # [image tokens, 1 + DeepStack layers, hidden]
    encoding_time: EncodingTime | None = None  # until a request has reported it


class EncoderCache:
    """Holds the images that rows need apart from those that it only remembers, so its size fails no request."""

    def __init__(self, max_bytes: int) -> None:
        self.needed: dict[bytes, NeededImage] = {}  # by digest
        self.uploads: dict[int, np.ndarray] = {}  # by id. The service adds them, and drops them once they are named.
        self.images_encoded = 0
        self._embeddings: LRUCache[bytes, Tensor] = LRUCache(max_bytes, getsizeof=lambda tensor: tensor.nbytes)

    def retain(self, spans: Iterable[ImageSpan]) -> None:
        """Say which images are needed now. Work on any other is abandoned."""
        before = self.needed
        self.needed = {}
        for span in spans:
            if span.digest in before:
                self.needed[span.digest] = before.pop(span.digest)
            elif span.digest not in self.needed:
                self.needed[span.digest] = NeededImage(span, embeddings=self._embeddings.get(span.digest))
        for image in before.values():
            image.job = None  # the two refer to each other, and would wait for the garbage collector

    def wanted_pixels(self, spans: Iterable[ImageSpan]) -> list[bytes]:
        """Given images with the most urgent first, return the digests of those whose pixels should come next."""
        digests = []
        room = _PIXEL_BYTES_AHEAD
        for digest in dict.fromkeys(span.digest for span in spans):
            image = self.needed[digest]
            if image.embeddings is None and room > 0:
                room -= math.prod(image.span.shape)
                if image.pixels is None:
                    digests.append(digest)
        return digests

    def receive_pixels(self, message: pb.Pixels) -> None:
        """Take an image's pixels, if they are needed. Those of an upload are not copied."""
        image = self.needed.get(message.digest)
        if image and image.embeddings is None and image.pixels is None:
            data = self.uploads[message.upload_id] if message.upload_id else bytearray(message.data)
            image.pixels = torch.frombuffer(data, dtype=torch.uint8).view(image.span.shape)

    def store(self, image: NeededImage, embeddings: Tensor, time: EncodingTime) -> None:
        image.embeddings = embeddings
        image.encoding_time = time
        image.pixels = None
        image.job = None
        self.images_encoded += 1
        if embeddings.nbytes <= self._embeddings.maxsize:
            self._embeddings[image.span.digest] = embeddings

    def embeddings(self, span: ImageSpan) -> Tensor:
        embeddings = self.needed[span.digest].embeddings
        assert embeddings is not None
        return embeddings

    def take_encoding_times(self, spans: Iterable[ImageSpan]) -> list[EncodingTime]:
        """Return when these images were encoded. Only the first to ask is told, so that an encoding counts once."""
        times = []
        for span in spans:
            image = self.needed[span.digest]
            if image.encoding_time:
                times.append(image.encoding_time)
                image.encoding_time = None
        return times
