"""The client that must not be disturbed: it keeps sending small requests, and times them."""

import threading
import time
from collections.abc import Callable
from itertools import count, cycle
from typing import NamedTuple, Self

import httpx

from bench.workload import CHAT_ROUTE, Json, chat_body, message, new_photo

TOKENS = 8
_PAUSE_SECONDS = 0.05
_grammar_numbers = count()

# A function that sends one message, waits for its answer, and returns the status or what happened instead.
Ask = Callable[[Json], str]


class Exchange(NamedTuple):
    """One of the bystander's requests. Its times are those of `time.monotonic`."""

    start: float
    end: float
    status: str


class Bystander:
    """For the length of a `with`, asks on a thread of its own, alternately with and without a new image."""

    def __init__(self, ask: Ask) -> None:
        self.exchanges: list[Exchange] = []
        self._ask = ask
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep_asking)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()

    def _keep_asking(self) -> None:
        for has_image in cycle([False, True]):
            question = _question(has_image)
            start = time.monotonic()
            try:
                status = self._ask(question)
            except Exception as error:  # which must fail the case, not end this thread unnoticed
                status = type(error).__name__
            self.exchanges.append(Exchange(start, time.monotonic(), status))
            if self._stop.wait(_PAUSE_SECONDS):
                return


def warm_up(ask: Ask) -> None:
    """Ask once in each way, so that no case is charged with what only a first request costs."""
    for has_image in False, True:
        status = ask(_question(has_image))
        assert status == "200", f"an undisturbed request got {status}"


def ask_over_http(http: httpx.Client, question: Json, has_grammar: bool = False) -> str:
    body = chat_body([question], TOKENS)
    if has_grammar:
        body["ignore_eos"] = False
        body["response_format"] = {"type": "regex", "value": f"[a-z ]{{40}}{next(_grammar_numbers)}"}  # a new one
    return str(http.post(CHAT_ROUTE, json=body).status_code)


def _question(has_image: bool) -> Json:
    if has_image:
        return message(new_photo(160, 120), "What is this?")
    return message("Name three colours.")
