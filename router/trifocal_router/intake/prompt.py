"""Builds the tokens and M-RoPE positions of a prompt, with its images and videos in place."""

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from trifocal_models.families import family_module
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.processor import PreparedImage, Processor, UnusableMediaError, text_positions
from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.chat_template import ChatTemplate, require_unicode
from trifocal_router.intake.media.prepare import MediaPreparer
from trifocal_router.options import Options
from trifocal_router.request import ChatPrompt, InputPrompt, MediaItem, RawPrompt
from trifocal_router.telemetry.timeline import Timeline
from trifocal_router.text.tokenizer import Tokenizer

Piece = np.ndarray | PreparedImage  # a run of token ids, or an image

_MAX_CHARACTERS_TO_TRUNCATE = 8_000_000  # a few seconds of tokenizing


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

    def __len__(self) -> int:
        return len(self.token_ids)


class _Marker(NamedTuple):
    """The one token that stands for an image or a video until that is prepared."""

    token_index: int
    item: MediaItem
    number: int  # of the item among those of its kind, counted from 1, as error messages give it


class PromptBuilder:
    """Does the slow part of intake. It owns the tokenizer, the chat template and the model family's processor.

    It is safe to call from several threads.
    """

    def __init__(self, checkpoint: Checkpoint, options: Options | None = None, on_cpu: bool = False) -> None:
        options = options or Options()
        self.tokenizer = Tokenizer(checkpoint)
        processor_class: type[Processor] = family_module(checkpoint, "processor").Processor
        max_pixels = options.max_pixels or (processor_class.cpu_max_pixels if on_cpu else None)
        self.processor = processor_class(checkpoint, self.tokenizer.encode, max_pixels)
        template_source = self.processor.chat_template
        self._template = ChatTemplate(template_source, self.tokenizer) if template_source else None
        self._preparer = MediaPreparer(self.processor, options, on_cpu)
        self._decode_timeout = options.decode_timeout

    def build(
        self,
        given: InputPrompt,
        max_tokens: int,
        timeline: Timeline | None = None,
        abandoned: threading.Event | None = None,
    ) -> Prompt:
        """Render and tokenize a prompt whose URLs are fetched, and put its prepared media in place of their markers.

        This gives up early on a prompt that is far over `max_tokens`; the exact check is the caller's. It stops
        decoding once `abandoned` is set.
        """
        if not self.processor.video_marker and any(item.kind == "video" for item in given.media):
            raise InvalidRequestError("this model does not take video; send some of its frames as images")
        deadline = time.monotonic() + self._decode_timeout

        def check_time() -> None:
            if time.monotonic() > deadline or (abandoned and abandoned.is_set()):
                raise UnusableMediaError(f"decoding took more than {self._decode_timeout} s (--decode-timeout)")

        def prepare(marker: _Marker) -> PreparedImage:
            return self._prepare(marker, given.max_pixels, timeline, check_time)

        token_ids = self._tokenize(given, max_tokens)
        markers = self._find_markers(token_ids, given)
        keep_last = given.keep_last if isinstance(given, RawPrompt) else None
        pieces = _expand_markers(token_ids, markers, prepare, max_tokens, keep_last)
        if keep_last:
            pieces = _truncate(pieces, keep_last)
        prompt = join_pieces(pieces)
        if not len(prompt):
            raise InvalidRequestError("the prompt has no tokens")
        if self._template and isinstance(given, ChatPrompt) and not given.continue_final_message:
            return replace(prompt, supplies_space=self._template.supplies_space)
        return prompt

    def text(self, given: InputPrompt) -> str:
        """Return the prompt's text for `Tokenizer.encode`: a raw prompt's own, or a chat's after the template."""
        if isinstance(given, RawPrompt):
            return require_unicode(given.text)
        if self._template is None:
            raise InvalidRequestError("this checkpoint has no chat template; use a route that takes a raw prompt")
        return self._template.apply(given)

    def _tokenize(self, given: InputPrompt, max_tokens: int) -> np.ndarray:
        """Return the prompt's token ids, in which each image or video is still one marker."""
        if isinstance(given, RawPrompt) and given.token_ids is not None:
            return np.array(given.token_ids, np.int32)
        self._check_characters(given, max_tokens)
        text = self.text(given)
        for spelling, marker in self.processor.respellings.items():
            text = text.replace(spelling, marker)
        opening_ids = self.tokenizer.opening_ids if isinstance(given, RawPrompt) else []
        return np.array(opening_ids + self.tokenizer.encode(text), np.int32)

    def _check_characters(self, given: InputPrompt, max_tokens: int) -> None:
        """Refuse text that cannot fit whatever its tokens are, before the template holds the GIL to render it."""
        limit = max_tokens * self.tokenizer.longest_token
        if isinstance(given, RawPrompt):
            characters = len(given.text)
            if given.keep_last:
                limit = max(limit, _MAX_CHARACTERS_TO_TRUNCATE)
        else:
            characters = _count_characters([given.messages, given.tools.offered if given.tools else None])
        if characters > limit:
            raise InvalidRequestError(
                f"the prompt's {characters} characters cannot fit in {max_tokens} tokens (--max-total-tokens)"
            )

    def _find_markers(self, token_ids: np.ndarray, given: InputPrompt) -> list[_Marker]:
        """Return the markers in the prompt's order. Each takes the next item of its kind."""
        markers = []
        for kind, marker_id in ("image", self.processor.marker_id), ("video", self.processor.video_marker_id):
            items = [item for item in given.media if item.kind == kind]
            indexes = np.flatnonzero(token_ids == marker_id).tolist()
            if len(indexes) != len(items):
                spelling = self._spelling_of(marker_id)
                raise InvalidRequestError(
                    f"the prompt has {len(indexes)} {kind} markers ({spelling}) but {len(items)} {kind}s"
                )
            for number, (index, item) in enumerate(zip(indexes, items, strict=True), start=1):
                markers.append(_Marker(index, item, number))
        return sorted(markers, key=lambda marker: marker.token_index)

    def _spelling_of(self, marker_id: int) -> str:
        """Return a marker as users write it, which in some families is not the token's own text."""
        token_text = self.tokenizer.token_text(marker_id)
        for spelling, marker in self.processor.respellings.items():
            if marker == token_text:
                return spelling
        return token_text

    def _prepare(
        self, marker: _Marker, max_pixels: int | None, timeline: Timeline | None, check_time: Callable[[], None]
    ) -> PreparedImage:
        """Decode and resize a marker's image or video. A refusal says which one it was."""
        kind = marker.item.kind
        try:
            check_time()
            with timeline.inside(f"{kind} decoding") if timeline else nullcontext():
                return self._preparer.prepare(marker.item, max_pixels, check_time)
        except UnusableMediaError as error:
            raise InvalidRequestError(f"invalid {kind}: {kind} {marker.number}: {error}") from error


def _count_characters(value: Any) -> int:
    """Return the length of all the strings in nested lists and dicts, however deeply they nest."""
    count = 0
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, str):
            count += len(item)
        elif isinstance(item, list):
            stack += item
        elif isinstance(item, dict):
            stack += item.keys()
            stack += item.values()
    return count


def _expand_markers(
    token_ids: np.ndarray,
    markers: list[_Marker],
    prepare: Callable[[_Marker], PreparedImage],
    max_tokens: int,
    keep_last: int | None,
) -> list[Piece]:
    """Return the runs of text between the markers, and the prepared image of each marker between those.

    It works from the end, which is what truncation keeps, so that media before the cut are never decoded.
    """
    reversed_pieces: list[Piece] = []
    image_tokens = 0
    text_end = len(token_ids)
    for prepared_count, marker in enumerate(reversed(markers)):
        if keep_last and image_tokens >= keep_last:
            return reversed_pieces[::-1]
        if image_tokens > max_tokens:
            raise InvalidRequestError(
                f"{prepared_count} of the {len(markers)} images already take {image_tokens} tokens, and the limit "
                f"is {max_tokens} (--max-total-tokens); send fewer, or lower --max-pixels"
            )
        image = prepare(marker)
        reversed_pieces.append(token_ids[marker.token_index + 1 : text_end])
        reversed_pieces.append(image)
        image_tokens += len(image.token_ids)
        text_end = marker.token_index
    reversed_pieces.append(token_ids[:text_end])
    return reversed_pieces[::-1]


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
