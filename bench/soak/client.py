"""The soak's two kinds of client: one that reads its answer, and one that disconnects."""

import asyncio
import json
import sys
from dataclasses import dataclass
from itertools import zip_longest
from random import Random

import httpx

from bench.soak.traffic import Case
from bench.workload import Json

TIMEOUT_SECONDS = 300  # after which a request is lost


@dataclass(frozen=True)
class Answer:
    """Every token, log-probability and finish, without what differs from run to run: ids, times and cache hits."""

    status: int
    parts: list[Json]

    @property
    def error(self) -> Json | None:
        return next((part for part in self.parts if "error" in part), None)

    def first_difference(self, expected: "Answer") -> str:
        for got, wanted in zip_longest([self.status, *self.parts], [expected.status, *expected.parts]):
            if got != wanted:
                return f"{str(got)[:300]} instead of {str(wanted)[:300]}"
        return ""


async def ask(http: httpx.AsyncClient, case: Case) -> Answer:
    async with asyncio.timeout(TIMEOUT_SECONDS):
        response = await http.post(case.route, content=case.body)
    if response.headers["content-type"].startswith("text/event-stream"):
        lines = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
        events = [{"done": True} if line == "[DONE]" else json.loads(line) for line in lines]
    else:
        events = [response.json()]
    parts = [part for event in events for part in event.get("choices", [event])]
    parts.sort(key=lambda part: part.get("index", sys.maxsize))  # choices may interleave differently
    return Answer(response.status_code, parts)


async def send_and_disconnect(url: httpx.URL, case: Case, rng: Random) -> None:
    """Disconnect in the middle of the body, or at any time after it."""
    head = f"POST {case.route} HTTP/1.1\r\nHost: {url.host}\r\nContent-Length: {len(case.body)}\r\n\r\n"
    _, writer = await asyncio.open_connection(url.host, url.port)
    try:
        body = case.body[:-10] if rng.random() < 0.1 else case.body
        writer.write(head.encode() + body)
        await asyncio.sleep(rng.choice([0.002, 0.05, 0.5]) * rng.random())
    finally:
        writer.close()
