"""Builds the tokens and positions of a prompt, with its images in place."""

import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trifocal_models.families import family_module
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.processor import PreparedImage, Processor, UnusableMediaError, text_positions
from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.chat_template import ChatTemplate, require_unicode
from trifocal_router.intake.media.prepare import MediaPreparer
from trifocal_router.options import Options
from trifocal_router.request import ChatPrompt, ImageItem, RawPrompt
from trifocal_router.telemetry.timeline import Timeline
from trifocal_router.text.tokenizer import Tokenizer

Piece = np.ndarray | PreparedImage  # a run of token ids, or an image

_TRUNCATED_CHARACTERS = 8_000_000  # a few seconds of tokenizing
_LOW_DETAIL_PIXELS = 512**2


@dataclass(frozen=True)
class Prompt:
    token_ids: np.ndarray  # [n], int32
    position_ids: np.ndarray  # [3, n], int32
    images: list[tuple[int, PreparedImage]]  # each with the index of its first token
    supplies_space: bool = False  # a space that begins the answer is the chat template's

    def __len__(self) -> int:
        return len(self.token_ids)


class PromptBuilder:
    """Does the slow part of intake. Safe to call from several threads."""

    def __init__(self, checkpoint: Checkpoint, options: Options | None = None, on_cpu: bool = False) -> None:
        options, self.tokenizer = options or Options(), Tokenizer(checkpoint)
        family: type[Processor] = family_module(checkpoint, "processor").Processor
        max_pixels = options.max_pixels or (family.cpu_max_pixels if on_cpu else None)
        self.processor = processor = family(checkpoint, self.tokenizer.encode, max_pixels)
        self._template = ChatTemplate(processor.chat_template, self.tokenizer) if processor.chat_template else None
        self._media, self._decode_timeout = MediaPreparer(processor, options, on_cpu), options.decode_timeout

    def build(
        self,
        source: RawPrompt | ChatPrompt,
        max_tokens: int,
        timeline: Timeline | None = None,
        abandoned: threading.Event | None = None,
    ) -> Prompt:
        """Gives up early on a prompt that is far over `max_tokens`. The exact check is the caller's."""
        if any(item.kind == "video" for item in source.media) and not self.processor.video_marker:
            raise InvalidRequestError("this model does not take video; send some of its frames as images")
        deadline = time.monotonic() + self._decode_timeout

        def check_time() -> None:
            if time.monotonic() > deadline or (abandoned and abandoned.is_set()):
                raise UnusableMediaError(f"decoding took more than {self._decode_timeout} s (--decode-timeout)")

        ids = self._tokenize(source, max_tokens)
        media = self._media_at_markers(ids, source)
        keep_last = source.keep_last if isinstance(source, RawPrompt) else None
        first, *runs = np.split(ids, [place for place, *_ in media])
        pieces: list[Piece] = []
        image_tokens = 0
        for (_, kind, number, item), run in zip(media[::-1], runs[::-1], strict=True):  # truncation keeps the end
            if keep_last and image_tokens >= keep_last:
                break
            if image_tokens > max_tokens:
                raise InvalidRequestError(
                    f"{len(pieces) // 2} of the {len(runs)} images already take {image_tokens} tokens, and the limit "
                    f"is {max_tokens} (--max-total-tokens); send fewer, or lower --max-pixels"
                )
            try:
                check_time()
                with timeline.inside(f"{kind} decoding") if timeline else nullcontext():
                    if isinstance(item, ImageItem):
                        prepared = self._media.image(item.source, _pixel_limit(source, item))
                    else:
                        prepared = self._media.video(item, source.max_pixels, check_time)
            except UnusableMediaError as error:
                raise InvalidRequestError(f"invalid {kind}: {kind} {number}: {error}") from error
            pieces[:0] = prepared, run[1:]
            image_tokens += len(prepared.token_ids)
        prompt = join_pieces(_last_tokens([first, *pieces], keep_last) if keep_last else [first, *pieces])
        if not len(prompt):
            raise InvalidRequestError("the prompt has no tokens")
        is_new_answer = isinstance(source, ChatPrompt) and not source.continue_final_message
        template = self._template if is_new_answer else None
        return replace(prompt, supplies_space=bool(template and template.supplies_space))

    def text(self, source: RawPrompt | ChatPrompt) -> str:
        """For `Tokenizer.encode`."""
        if isinstance(source, RawPrompt):
            return require_unicode(source.text)
        if self._template is None:
            raise InvalidRequestError("this checkpoint has no chat template; use a route that takes a raw prompt")
        return self._template.text_of(source)

    def _tokenize(self, source: RawPrompt | ChatPrompt, max_tokens: int) -> np.ndarray:
        if isinstance(source, RawPrompt) and source.token_ids is not None:
            return np.array(source.token_ids, np.int32)
        if isinstance(source, RawPrompt):
            opening, characters, is_truncated = self.tokenizer.opening_ids, len(source.text), source.keep_last
        else:  # counted before the template is rendered, which holds the GIL
            opening, characters, is_truncated = (
                [],
                _characters([source.messages, source.tools and source.tools.offered]),
                None,
            )
        if characters > max(max_tokens * self.tokenizer.longest_token, _TRUNCATED_CHARACTERS if is_truncated else 0):
            raise InvalidRequestError(
                f"the prompt's {characters} characters cannot fit in {max_tokens} tokens (--max-total-tokens)"
            )
        text = self.text(source)
        for spelling, marker in self.processor.respellings.items():
            text = text.replace(spelling, marker)
        return np.array(opening + self.tokenizer.encode(text), np.int32)

    def _media_at_markers(self, ids: np.ndarray, source: RawPrompt | ChatPrompt) -> list[tuple[int, str, int, Any]]:
        """In the prompt's order: the marker's index, the kind, the number among that kind, and the image or video."""
        processor, media = self.processor, []
        kinds: list[tuple[str, int, Sequence]] = [
            ("image", processor.marker_id, [item for item in source.media if item.kind == "image"]),
            ("video", processor.video_marker_id, [item for item in source.media if item.kind == "video"]),
        ]
        for kind, marker_id, given in kinds:
            if len(places := np.flatnonzero(ids == marker_id).tolist()) != len(given):
                marker = self.tokenizer.token_text(marker_id)
                spelled = next((old for old, new in processor.respellings.items() if new == marker), marker)
                raise InvalidRequestError(
                    f"the prompt has {len(places)} {kind} markers ({spelled}) but {len(given)} {kind}s"
                )
            media += [(place, kind, index + 1, given[index]) for index, place in enumerate(places)]
        return sorted(media)


def _characters(value: Any) -> int:
    count, unseen = 0, [value]
    while unseen:
        if isinstance(item := unseen.pop(), str):
            count += len(item)
        elif isinstance(item, list | dict):
            unseen += [*item, *item.values()] if isinstance(item, dict) else item
    return count


def _pixel_limit(source: RawPrompt | ChatPrompt, image: ImageItem) -> int | None:
    if image.low_detail:
        return min(source.max_pixels or _LOW_DETAIL_PIXELS, _LOW_DETAIL_PIXELS)
    return source.max_pixels


def _last_tokens(pieces: list[Piece], count: int) -> list[Piece]:
    """An image that the cut would fall in is dropped whole."""
    kept: list[Piece] = []
    for piece in reversed(pieces):
        length = len(piece.token_ids if isinstance(piece, PreparedImage) else piece)
        if length > count:
            return kept if isinstance(piece, PreparedImage) else [piece[length - count :], *kept]
        kept.insert(0, piece)
        count -= length
    return kept


def join_pieces(pieces: list[Piece]) -> Prompt:
    ids, positions, images = [], [], []
    length = next_position = 0
    for piece in pieces:
        if isinstance(piece, PreparedImage):
            images.append((length, piece))
            piece_ids, relative = piece.token_ids, piece.positions
        else:
            piece_ids, relative = piece, text_positions(len(piece))
        ids.append(piece_ids)
        positions.append(relative + next_position)
        length += len(piece_ids)
        next_position += int(relative.max(initial=-1)) + 1
    return Prompt(np.concatenate(ids), np.concatenate(positions, axis=1), images)
