"""Hides users' text from the tokenizer's search for control tokens, but not from the template that it goes through."""

import re
from collections.abc import Collection
from typing import Any

from trifocal_router.text.thoughts import CLOSE_TAG, OPEN_TAG
from trifocal_router.text.tokenizer import Tokenizer, require_unicode

_TAG = re.compile(r"</?[\w|:-]+>")
_MASK = re.compile("([\ud800-\udfff])")
_THINKING_TAGS = [OPEN_TAG, CLOSE_TAG]
# These stay control tokens, since they are how a user points at a part of an image.
_GROUNDING_TOKENS = [
    *(f"<|{name}_{end}|>" for name in ("box", "quad", "object_ref") for end in ("start", "end")),
    *(f"<{slash}{name}>" for name in ("box", "quad", "ref") for slash in ("", "/")),
]


class MaskedText(str):
    """A string whose masks survive a template that prints the list or dict that it is in."""

    def __repr__(self) -> str:
        quoted = super().__repr__()
        for mask in set(_MASK.findall(self)):
            quoted = re.sub(rf"(?<!\\)((?:\\\\)*)\\u{ord(mask):x}", rf"\g<1>{mask}", quoted)
        return quoted


class Masker:
    """Masks every character that could begin a control token, however a template cuts and joins the text.

    The template's own tags, such as `</think>`, stay as they are, since it may look for them. None of them is a control
    token or one of `reserved`, except that an earlier answer keeps the tags around its thoughts in any case.
    """

    def __init__(self, tokenizer: Tokenizer, template_source: str, reserved: Collection[str]) -> None:
        self._tokenizer = tokenizer
        own_tags = set(_TAG.findall(template_source))
        controls = [*tokenizer.control_ids, *reserved]
        plain_tags = [tag for tag in own_tags if not any(tag in each or each in tag for each in controls)]
        self._tags = {tokenizer.mask(tag): tag for tag in [*_GROUNDING_TOKENS, *plain_tags]}
        self._answer_tags = self._tags | {tokenizer.mask(tag): tag for tag in _THINKING_TAGS if tag in own_tags}

    def mask(self, value: Any, is_answer: bool = False) -> Any:
        """Return a copy of nested lists and dicts with their strings masked."""
        match value:
            case str():
                return self._mask_text(value, self._answer_tags if is_answer else self._tags)
            case list():
                return [self.mask(item, is_answer) for item in value]
            case dict():
                return {self.mask(key): self.mask(item, is_answer) for key, item in value.items()}
        return value

    def _mask_text(self, text: str, tags: dict[str, str]) -> str:
        masked = self._tokenizer.mask(require_unicode(text))
        if masked == text:
            return text
        for masked_tag, tag in tags.items():
            masked = masked.replace(masked_tag, tag)
        return MaskedText(masked)
