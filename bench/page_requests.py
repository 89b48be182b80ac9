"""The request that has granite-docling read a page, on any OpenAI-style server, and its timed answer."""

import json
import re
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import httpx

from bench.workload import CHAT_ROUTE, Json

DOCLING = "ibm-granite/granite-docling-258M"
_PAGE_TOKENS = 2500  # at most; with a page's 17 tiles they fit in a context of 4,096


class Timed(NamedTuple):
    text: str
    finish_reason: str
    prompt_tokens: int
    tokens: int
    first_token_seconds: float
    decode_seconds: float

    @property
    def seconds(self) -> float:
        return self.first_token_seconds + self.decode_seconds

    @property
    def has_loop(self) -> bool:
        """Return whether the answer was cut off, or repeats a long line, which with new places no pattern shows."""
        lines = Counter(re.sub(r"<loc_\d+>", "", line) for line in self.text.splitlines())
        return self.finish_reason != "stop" or any(len(line) > 60 and count > 3 for line, count in lines.items())


def page_body(page_part: Json) -> Json:
    content = [page_part, {"type": "text", "text": "Convert this page to docling."}]
    return {
        "messages": [{"role": "user", "content": content}],
        "temperature": 0,
        "max_tokens": _PAGE_TOKENS,
        "repetition_detection": {"max_pattern_size": 256, "min_pattern_size": 32, "min_count": 4},
        "skip_special_tokens": False,  # or vLLM would leave the markup out, and its first tokens would have no text
    }


def ask(http: httpx.Client, body: Json) -> Timed:
    """Stream an answer. Its events are parsed only afterwards, to leave the cores free."""
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    sent = time.perf_counter()
    with http.stream("POST", CHAT_ROUTE, json=streamed) as response:
        assert response.is_success, f"{response.url} answered {response.status_code}: {response.read()!r}"
        lines = [(time.perf_counter(), line) for line in _lines(response) if line.startswith(b"data: {")]

    events = [(arrival, json.loads(line.removeprefix(b"data: "))) for arrival, line in lines]
    _, last_event = events[-1]
    usage = last_event.get("usage")
    assert usage, f"the stream from {response.url} ended with {last_event}"
    choices = [(arrival, choice) for arrival, event in events for choice in event["choices"]]
    first = next(arrival for arrival, choice in choices if choice["delta"].get("content"))
    last, last_choice = choices[-1]
    return Timed(
        text="".join(choice["delta"].get("content") or "" for _, choice in choices),
        finish_reason=last_choice["finish_reason"],
        prompt_tokens=usage["prompt_tokens"],
        tokens=usage["completion_tokens"],
        first_token_seconds=first - sent,
        decode_seconds=last - first,
    )


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Yield a stream's lines as they arrive. `iter_lines` would also split at a line separator in the page's text."""
    rest = b""
    for piece in response.iter_bytes():
        *lines, rest = (rest + piece).split(b"\n")
        yield from lines
