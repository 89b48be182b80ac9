"""Builds the tokens and positions of a prompt, with its images in place."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from trifocal_models.checkpoint import Checkpoint
from trifocal_models.families import family_module
from trifocal_models.processor import PreparedImage, Processor, UnusableImageError, text_positions
from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.chat_template import ChatTemplate, require_unicode
from trifocal_router.intake.images import ImagePreparer
from trifocal_router.request import ChatPrompt, ImageSource, RawPrompt
from trifocal_router.telemetry.timeline import Timeline
from trifocal_router.tokenizer import Tokenizer

Piece = np.ndarray | PreparedImage  # a run of token ids, or an image

_TRUNCATED_CHARACTERS = 8_000_000  # a few seconds of tokenizing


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

    def __init__(self, checkpoint: Checkpoint, max_pixels: int | None, on_cpu: bool, image_cache_bytes: int) -> None:
        self.tokenizer = Tokenizer(checkpoint)
        family: type[Processor] = family_module(checkpoint, "processor").Processor
        self.processor = family(
            checkpoint, self.tokenizer.encode, max_pixels or (family.cpu_max_pixels if on_cpu else None)
        )
        self._template = ChatTemplate(checkpoint.chat_template, self.tokenizer) if checkpoint.chat_template else None
        self._images = ImagePreparer(self.processor, image_cache_bytes)

    def build(self, source: RawPrompt | ChatPrompt, max_tokens: int, timeline: Timeline | None = None) -> Prompt:
        """Gives up early on a prompt that is far over `max_tokens`. The exact check is the caller's."""
        ids = self._tokenize(source, max_tokens)
        markers = np.flatnonzero(ids == self.processor.marker_id)
        if len(markers) != len(source.images):
            raise InvalidRequestError(
                f"the prompt has {len(markers)} image markers ({self.processor.marker}) but {len(source.images)} images"
            )
        keep_last = source.keep_last if isinstance(source, RawPrompt) else None
        first, *runs = np.split(ids, markers)
        pieces: list[Piece] = []
        image_tokens = 0
        for index in reversed(range(len(runs))):  # from the end, which is what truncation keeps
            if keep_last and image_tokens >= keep_last:
                break
            if image_tokens > max_tokens:
                raise InvalidRequestError(
                    f"{len(pieces) // 2} of the {len(runs)} images already take {image_tokens} tokens, and the limit "
                    f"is {max_tokens} (--max-total-tokens); send fewer, or lower --max-pixels"
                )
            with timeline.inside("image decoding") if timeline else nullcontext():
                prepared = self._prepare(index + 1, source.images[index])
            pieces[:0] = prepared, runs[index][1:]
            image_tokens += len(prepared.token_ids)
        prompt = join_pieces(_last_tokens([first, *pieces], keep_last) if keep_last else [first, *pieces])
        if not len(prompt):
            raise InvalidRequestError("the prompt has no tokens")
        template = self._template if isinstance(source, ChatPrompt) else None
        return replace(prompt, supplies_space=bool(template and template.supplies_space))

    def _tokenize(self, source: RawPrompt | ChatPrompt, max_tokens: int) -> np.ndarray:
        if isinstance(source, RawPrompt):
            text, opening = require_unicode(source.text), self.tokenizer.opening_ids
        elif self._template is None:
            raise InvalidRequestError("this checkpoint has no chat template; use a route that takes a raw prompt")
        else:
            text, opening = self._template.render(source.messages), []
        is_truncated = isinstance(source, RawPrompt) and source.keep_last
        if len(text) > max(max_tokens * self.tokenizer.longest_token, _TRUNCATED_CHARACTERS if is_truncated else 0):
            raise InvalidRequestError(
                f"the prompt's {len(text)} characters cannot fit in {max_tokens} tokens (--max-total-tokens)"
            )
        return np.array(opening + self.tokenizer.encode(text), np.int32)

    def _prepare(self, number: int, image: ImageSource) -> PreparedImage:
        try:
            return self._images.prepare(image)
        except UnusableImageError as error:
            raise InvalidRequestError(f"invalid image: image {number}: {error}") from error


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
