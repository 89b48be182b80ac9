"""Guesses how long a job on a worker thread will take, from what is cheap to see. Only its magnitude matters."""

from typing import Any

from trifocal_router.request import ChatPrompt, InputPrompt, MediaItem

SECONDS_PER_BYTE = 5e-9  # of a body to parse, or of a file to decode from base64 and to hash
SECONDS_PER_ITEM = 5e-6  # of JSON: to parse, to walk or to write
_SECONDS_PER_CHARACTER = 1e-6  # to tokenize
_SECONDS_PER_ESCAPE = 5e-7  # in a data URI
_MAX_COUNTED_ITEMS = 20_000  # on the event loop
_LONG_SECONDS = 1.0
_SAMPLE_CHARACTERS = 1024


def text_seconds(value: Any) -> float:
    """Return the time to render and tokenize the strings in nested lists and dicts."""
    seconds = 0.0
    items = 0
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, str):
            seconds += len(item) * _SECONDS_PER_CHARACTER
        elif isinstance(item, list | tuple | dict):
            items += len(item)
            if items > _MAX_COUNTED_ITEMS:
                return _LONG_SECONDS
            stack += item.values() if isinstance(item, dict) else item
    return seconds + items * SECONDS_PER_ITEM


def prompt_seconds(prompt: InputPrompt) -> float:
    if isinstance(prompt, ChatPrompt):
        return text_seconds(prompt.texts)
    return text_seconds(prompt.text)


def inspect_seconds(item: MediaItem) -> float:
    """Return the time to read an item's file, up to its header."""
    source = item.source
    if isinstance(source, bytes):
        return len(source) * SECONDS_PER_BYTE
    if isinstance(source, str):
        sample = source[len(source) // 2 : len(source) // 2 + _SAMPLE_CHARACTERS]
        escapes = len(source) * sample.count("%") / max(1, len(sample))
        return len(source) * SECONDS_PER_BYTE + escapes * _SECONDS_PER_ESCAPE
    return 0
