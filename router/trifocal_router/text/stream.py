"""Turns a growing run of bytes into text that is safe to send."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Never gives out part of a character, nor what may become a stop string that is to be left out."""

    def __init__(self, stops: Sequence[str], keep_stop_text: bool) -> None:
        self.stopped = False
        self._stops = [stop for stop in stops if stop]
        self._keep_stop_text = keep_stop_text
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._open = ""  # the end of the text, as far as it begins a stop string

    def add(self, data: bytes, may_stop: bool = True) -> str:
        new = self._decode(data)
        if not self._stops:
            return new
        text, sent = self._open + new, len(self._open) if self._keep_stop_text else 0
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found and may_stop:
            self.stopped, self._open = True, ""
            end, start = min(found)
            return text[sent:end] if self._keep_stop_text else text[:start]
        opening = next(start for start in range(len(text) + 1) if self._begins_a_stop(text[start:]))
        self._open = text[opening:]
        return new if self._keep_stop_text else text[:opening]

    def flush(self) -> str:
        """What was held back for a stop string that never came. An unfinished character is dropped."""
        return "" if self._keep_stop_text else self._open

    def _begins_a_stop(self, text: str) -> bool:
        return any(stop != text and stop.startswith(text) for stop in self._stops)
