"""Renders and tokenizes a prompt, and finds the places of its images and videos."""

import re
from collections import Counter
from typing import Any

import numpy as np

from trifocal_models.families import family_module
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.processor import Processor
from trifocal_router.errors import FarTooLongError, InvalidRequestError
from trifocal_router.intake.chat.template import ChatTemplate
from trifocal_router.intake.media.clock import Subject
from trifocal_router.intake.media.prepare import MediaPreparer
from trifocal_router.intake.pieces import Marker, PartialPrompt
from trifocal_router.options import Options
from trifocal_router.request import ChatPrompt, InputPrompt, RawPrompt
from trifocal_router.structured.tool_formats import DEFAULT_FORMAT
from trifocal_router.text.tokenizer import Tokenizer, require_unicode

_MAX_CHARACTERS_TO_TRUNCATE = 8_000_000
_SLICE_CHARACTERS = 1 << 16  # in which a longer text's tokens are counted, before it is tokenized whole

_Media = dict[tuple[str, int], Subject]  # by kind, and number among the request's of that kind


class PromptBuilder:
    """Does the slow part of intake. It owns the tokenizer, the chat template and the model family's processor.

    It is safe to call from several threads.
    """

    def __init__(self, checkpoint: Checkpoint, options: Options | None = None, on_cpu: bool = False) -> None:
        options = options or Options()
        self.tokenizer = Tokenizer(checkpoint)
        processor_class: type[Processor] = family_module(checkpoint, "processor").Processor
        self.processor = processor_class(checkpoint, self.tokenizer.encode, options.max_pixels, on_cpu)
        template_source = self.processor.chat_template
        self._template = ChatTemplate(template_source, self.tokenizer, self.processor) if template_source else None
        self.thought_tokens = self._template.thought_tokens if self._template else None
        self.tool_format = (self._template.tool_format if self._template else None) or DEFAULT_FORMAT
        self.media = MediaPreparer(self.processor, options, on_cpu)

    def begin(self, given: InputPrompt, max_tokens: int) -> PartialPrompt:
        """Render and tokenize a prompt whose URLs are fetched.

        This gives up early on a prompt that is far over `max_tokens`; the exact check is the caller's.
        """
        if not self.processor.video_marker and any(item.kind == "video" for item in given.media):
            raise InvalidRequestError("this model does not take video; send some of its frames as images")
        media = _numbered_media(given)
        if isinstance(given, RawPrompt) and given.token_ids is not None:
            token_ids = np.array(given.token_ids, np.int32)
        else:
            self._check_characters(given, max_tokens)
            text, media = self._render(given, media)
            token_ids = self._tokenize(text, given, max_tokens)
        markers = self._find_markers(token_ids, media, given)
        starts_answer = isinstance(given, ChatPrompt) and given.starts_answer
        supplies_space = bool(starts_answer and self._template and self._template.supplies_space)
        return PartialPrompt(token_ids, markers, max_tokens, given.keep_last, supplies_space, given.cache_salt)

    def text(self, given: InputPrompt) -> str:
        """Return the prompt's text for `Tokenizer.encode`: a raw prompt's own, or a chat's after the template."""
        text, _ = self._render(given, _numbered_media(given))
        return text

    def _render(self, given: InputPrompt, media: _Media) -> tuple[str, _Media]:
        """Return the prompt's text, and its media in the order of that text."""
        if isinstance(given, RawPrompt):
            return require_unicode(given.text), media
        if self._template is None:
            raise InvalidRequestError("this checkpoint has no chat template; use a route that takes a raw prompt")
        text, parts = self._template.apply(given)
        return text, {(part.kind, part.number): media[part.kind, part.number] for part in parts}

    def _tokenize(self, text: str, given: InputPrompt, max_tokens: int) -> np.ndarray:
        """Return the prompt's token ids, in which each image or video is still one marker."""
        for spelling, marker in self.processor.respellings.items():
            text = text.replace(spelling, marker)
        if len(text) > _SLICE_CHARACTERS:
            text = self._bounded(text, max_tokens, given.keep_last)
        opening_ids = self.tokenizer.opening_ids if given.add_special_tokens else []
        return np.array(opening_ids + self.tokenizer.encode(text), np.int32)

    def _bounded(self, text: str, max_tokens: int, keep_last: int | None) -> str:
        """Refuse a text that has far too many tokens, or if it is to be truncated, return only its end.

        Tokenizing takes hundreds of bytes a token and cannot be stopped, so slices are counted from the end until the
        answer is clear. A cut changes only the tokens beside it, and half of those that are counted are to spare.
        """
        enough = 2 * min(keep_last or max_tokens, max_tokens)
        tokens = 0
        start = len(text)
        while tokens <= enough:
            if start == 0:
                return text
            stop = start
            start = max(0, stop - _SLICE_CHARACTERS)
            tokens += len(self.tokenizer.encode(text[start:stop]))
        if start == 0:
            return text
        if not keep_last or keep_last > max_tokens:
            raise FarTooLongError(enough, max_tokens)

        # The markers before the cut stay, since each must find its image.
        spellings = [marker for marker in (self.processor.marker, self.processor.video_marker) if marker]
        markers = [each for each in re.finditer("|".join(map(re.escape, spellings)), text) if each.start() < start]
        if markers:
            start = max(start, markers[-1].end())
        return "".join(marker[0] for marker in markers) + text[start:]

    def _check_characters(self, given: InputPrompt, max_tokens: int) -> None:
        """Refuse text that cannot fit whatever its tokens are, before the template holds the GIL to render it."""
        limit = max_tokens * self.tokenizer.longest_token
        if given.keep_last:
            limit = max(limit, _MAX_CHARACTERS_TO_TRUNCATE)
        characters = len(given.text) if isinstance(given, RawPrompt) else _count_characters(given.texts)
        if characters > limit:
            raise InvalidRequestError(
                f"the prompt's {characters} characters cannot fit in {max_tokens} tokens (--max-total-tokens)"
            )

    def _find_markers(self, token_ids: np.ndarray, media: _Media, given: InputPrompt) -> list[Marker]:
        """Return the markers in the prompt's order. Each takes the next item of its kind."""
        markers = []
        for kind, marker_id in ("image", self.processor.marker_id), ("video", self.processor.video_marker_id):
            items = [(number, subject) for (_, number), subject in media.items() if subject.item.kind == kind]
            indexes = np.flatnonzero(token_ids == marker_id).tolist()
            if len(indexes) < len(items) and isinstance(given, ChatPrompt):
                raise InvalidRequestError(
                    f"`messages` has {len(items)} {kind}s, but this model's chat template has a place for only "
                    f"{len(indexes)} of them; put each in a user message"
                )
            if len(indexes) != len(items):
                spelling = self._spelling_of(marker_id)
                raise InvalidRequestError(
                    f"the prompt has {len(indexes)} {kind} markers ({spelling}) but {len(items)} {kind}s"
                )
            for index, (number, subject) in zip(indexes, items, strict=True):
                markers.append(Marker(index, subject, number))
        return sorted(markers, key=lambda marker: marker.token_index)

    def _spelling_of(self, marker_id: int) -> str:
        """Return a marker as users write it, which in some families is not the token's own text."""
        token_text = self.tokenizer.token_text(marker_id)
        for spelling, marker in self.processor.respellings.items():
            if marker == token_text:
                return spelling
        return token_text


def _numbered_media(given: InputPrompt) -> _Media:
    counts: Counter[str] = Counter()
    media = {}
    for subject in Subject.of_each(given.media):
        kind = subject.item.kind
        counts[kind] += 1
        media[kind, counts[kind]] = subject
    return media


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
