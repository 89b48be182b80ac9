"""Rewrites a prompt so that a part which stands for several pages becomes a part for each."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from trifocal_models.processor import Processor
from trifocal_router.errors import InvalidRequestError
from trifocal_router.request import ChatPrompt, InputPrompt, MediaItem


def expanded(prompt: InputPrompt, groups: Sequence[Sequence[MediaItem]], processor: Processor) -> InputPrompt:
    """Return the prompt with each item of its media replaced by a group of them."""
    media = [item for group in groups for item in group]
    if len(media) == len(groups):
        return replace(prompt, media=media)
    counts = [len(group) for group in groups if group[0].kind == "image"]
    if isinstance(prompt, ChatPrompt):
        counts_left = iter(counts)
        messages = [_with_repeated_parts(message, counts_left) for message in prompt.messages]
        return replace(prompt, messages=messages, media=media)
    return replace(prompt, text=_with_repeated_markers(prompt.text, counts, processor), media=media)


def _with_repeated_parts(message: dict[str, Any], counts: Iterator[int]) -> dict[str, Any]:
    if isinstance(message["content"], str):
        return message
    parts = []
    for part in message["content"]:
        parts += [part] * (next(counts) if part["type"] == "image" else 1)
    return message | {"content": parts}


def _with_repeated_markers(text: str, counts: list[int], processor: Processor) -> str:
    """Repeat each image marker, together with the tokens that frame it."""
    marker = re.compile(f"{re.escape(processor.inline_marker)}|{re.escape(processor.marker)}")
    counts_left = iter(counts)
    text, marker_count = marker.subn(lambda match: match[0] * next(counts_left, 1), text, count=len(counts) + 1)
    if marker_count != len(counts):
        found = marker_count if marker_count < len(counts) else f"more than {len(counts)}"
        raise InvalidRequestError(
            f"the prompt has {found} image markers ({processor.inline_marker}) but {len(counts)} images; one marker "
            "stands for all of a document's pages"
        )
    return text
