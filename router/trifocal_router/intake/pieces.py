"""Joins a prompt's text and images into the tokens and M-RoPE positions that the shard needs."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from trifocal_models.processor import PreparedImage, Size, text_positions
from trifocal_proto import generate_pb2 as pb
from trifocal_router.document import Page
from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.media.clock import Subject

Piece = np.ndarray | PreparedImage  # a run of token ids, or an image


class PlacedImage(NamedTuple):
    start: int  # the index in the prompt of the image's first token
    image: PreparedImage


@dataclass(frozen=True)
class Prompt:
    """A prompt as the shard needs it. From here on, a video is an image of several frames."""

    token_ids: np.ndarray  # [tokens], int32
    position_ids: np.ndarray  # [3, tokens], int32: M-RoPE's time, height and width
    images: list[PlacedImage]
    supplies_space: bool = False  # a space that begins the answer is the chat template's
    cache_salt: bytes = b""
    adapter: int | None = None  # its number, or None for the base model
    tower_adapter: int | None = None  # the same, but None unless it changes the vision tower
    # By kind, and in the request's order: the size at which the model sees each, or None if truncation dropped it.
    media_sizes: dict[str, list[Size | None]] = field(default_factory=dict)
    # Of the documents' pages among its images, in order, until they become `draft_sources`.
    text_layers: Sequence[str] = ()
    draft_sources: pb.DraftSources = field(default_factory=pb.DraftSources)

    def __len__(self) -> int:
        return len(self.token_ids)


class Marker(NamedTuple):
    """The one token that stands for an image or a video until that is prepared."""

    token_index: int
    subject: Subject
    number: int  # of its item among the prompt's of that kind, counted from 1. Each page has its own.


class PartialPrompt:
    """A tokenized prompt whose markers are replaced by their images, one by one.

    It works from the end, which is what truncation keeps, so that media before the cut are never decoded.
    """

    def __init__(
        self,
        token_ids: np.ndarray,
        markers: list[Marker],
        max_tokens: int,
        keep_last: int | None,
        supplies_space: bool,
        cache_salt: bytes,
    ) -> None:
        self._token_ids = token_ids  # up to the last marker that has been replaced
        self._all_markers = markers
        self._markers = list(markers)  # that are left
        self._marker_count = len(markers)
        self._max_tokens = max_tokens
        self._keep_last = keep_last
        self._supplies_space = supplies_space
        self._cache_salt = cache_salt
        self._reversed_pieces: list[Piece] = []
        self._image_tokens = 0

    def next_marker(self) -> Marker | None:
        """Return the marker whose image `add` needs next, if any. Give up on a prompt that is too long already."""
        if not self._markers or (self._keep_last and self._image_tokens >= self._keep_last):
            return None
        if self._image_tokens > self._max_tokens:
            has_pages = any(isinstance(marker.subject.item.source, Page) for marker in self._all_markers)
            pages = " and pages" if has_pages else ""
            raise InvalidRequestError(
                f"{self._marker_count - len(self._markers)} of the {self._marker_count} images{pages} already take "
                f"{self._image_tokens} tokens, and the limit is {self._max_tokens} (--max-total-tokens); send fewer, "
                "or lower --max-pixels"
            )
        return self._markers[-1]

    def add(self, image: PreparedImage) -> None:
        if self._cache_salt:  # the shard's caches know an image by its digest
            image = replace(image, digest=hashlib.sha256(self._cache_salt + image.digest).digest())
        marker = self._markers.pop()
        self._reversed_pieces += [self._token_ids[marker.token_index + 1 :], image]
        self._token_ids = self._token_ids[: marker.token_index]
        self._image_tokens += len(image.token_ids)

    def finish(self) -> Prompt:
        pieces = self._reversed_pieces[::-1]
        if not self._markers:
            pieces.insert(0, self._token_ids)
        if self._keep_last:
            pieces = _truncate(pieces, self._keep_last)
        prompt = join_pieces(pieces)
        if not len(prompt):
            raise InvalidRequestError("the prompt has no tokens")
        return replace(
            prompt,
            supplies_space=self._supplies_space,
            cache_salt=self._cache_salt,
            media_sizes=self._media_sizes(prompt.images),
            text_layers=[placed.image.text_layer for placed in prompt.images if placed.image.text_layer],
        )

    def _media_sizes(self, kept: list[PlacedImage]) -> dict[str, list[Size | None]]:
        counts = Counter(marker.subject.item.kind for marker in self._all_markers)
        sizes: dict[str, list[Size | None]] = {kind: [None] * count for kind, count in counts.items()}
        for marker, placed in zip(reversed(self._all_markers), reversed(kept), strict=False):
            sizes[marker.subject.item.kind][marker.number - 1] = placed.image.size
        return sizes


def _truncate(pieces: list[Piece], keep_last: int) -> list[Piece]:
    """Return the pieces that hold the last `keep_last` tokens. An image that the cut falls in is dropped whole."""
    reversed_pieces: list[Piece] = []
    room = keep_last
    for piece in reversed(pieces):
        length = len(piece.token_ids) if isinstance(piece, PreparedImage) else len(piece)
        if length > room:
            if not isinstance(piece, PreparedImage):
                reversed_pieces.append(piece[length - room :])
            break
        reversed_pieces.append(piece)
        room -= length
    return reversed_pieces[::-1]


def join_pieces(pieces: list[Piece]) -> Prompt:
    """Join runs of text and images. The M-RoPE positions of each start after the highest of the one before."""
    token_ids = []
    position_ids = []
    images = []
    length = 0
    next_position = 0
    for piece in pieces:
        if isinstance(piece, PreparedImage):
            images.append(PlacedImage(length, piece))
            piece_ids = piece.token_ids
            relative_positions = piece.positions  # [3, piece's tokens]
        else:
            piece_ids = piece
            relative_positions = text_positions(len(piece))
        token_ids.append(piece_ids)
        position_ids.append(relative_positions + next_position)
        length += len(piece_ids)
        next_position += int(relative_positions.max(initial=-1)) + 1
    return Prompt(np.concatenate(token_ids), np.concatenate(position_ids, axis=1), images)
