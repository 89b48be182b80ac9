"""Timed requests to any OpenAI-style server."""

import asyncio
import base64
import io
import json
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp
import numpy as np
from PIL import Image

Json = dict[str, Any]

# Each is one token after a space, in the usual vocabularies.
_WORDS = (
    "the of and to in is that for it with as was on be by at this from or an are not but all can one new time day way"
)


class LoadError(Exception):
    """The message is one line, fit to show to the user."""


@dataclass
class Answer:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the chunks that had a token
    text: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def decode_rate(self) -> float:
        """Tokens a second, after the first."""
        return (len(self.arrivals) - 1) / (self.arrivals[-1] - self.arrivals[0])

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


def new_question(rng: random.Random, words: int, image_size: tuple[int, int] | None = None) -> Json:
    """Random words, so that no cache has more than their first few."""
    content: list[Json] = [{"type": "text", "text": " ".join(rng.choices(_WORDS.split(), k=words))}]
    if image_size:
        colours = np.frombuffer(rng.randbytes(12 * 16 * 3), np.uint8).reshape(12, 16, 3)
        Image.fromarray(colours).resize(image_size).save(file := io.BytesIO(), "JPEG", quality=90)
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        content.insert(0, {"type": "image_url", "image_url": {"url": url}})
    return {"role": "user", "content": content}


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    root: str  # ends in /v1
    model: str

    async def ask(self, messages: Sequence[Json], tokens: int, on_token: Callable[[Answer], object] = id) -> Answer:
        """A greedy answer of exactly so many tokens, if the server knows `ignore_eos`."""
        body = {"model": self.model, "messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        content = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
        answer = Answer(time.perf_counter())
        async with self.session.post(f"{self.root}/chat/completions", data=io.BytesIO(content)) as response:
            await _check(response)
            async for line in response.content:
                if line.startswith(b"data:") and b"[DONE]" not in line[:13] and _note(json.loads(line[5:]), answer):
                    on_token(answer)
        if not answer.arrivals or not answer.output_tokens:
            raise LoadError("a stream ended without tokens, or without `usage`")
        return answer

    async def ask_all(self, questions: Sequence[Json], tokens: int, clients: int) -> list[Answer]:
        """Each client sends its next question as soon as it has an answer."""

        async def in_turn(question: Json) -> Answer:
            async with turns:
                return await self.ask([question], tokens)

        turns = asyncio.Semaphore(clients)
        return await asyncio.gather(*map(in_turn, questions))


@asynccontextmanager
async def connect(url: str, model: str | None = None, api_key: str | None = None) -> AsyncIterator[Client]:
    """Without `model`, the server's first is taken."""
    root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/chat/completions").removesuffix(
        "/v1"
    ) + "/v1"
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    # A connection for each request, since servers differ in when they close an idle one.
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(sock_connect=30)
    try:
        async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as session:
            if model is None:
                async with session.get(f"{root}/models") as response:
                    await _check(response)
                    match await response.json():
                        case {"data": [{"id": str(first)}, *_]}:
                            model = first
                        case _:
                            raise LoadError(f"{root}/models lists no model; give --model")
            yield Client(session, root, model)
    except aiohttp.ClientError as error:
        raise LoadError(f"cannot use {root}: {error}") from error


def seconds_for(answers: Sequence[Answer]) -> float:
    return max(answer.arrivals[-1] for answer in answers) - min(answer.sent for answer in answers)


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise LoadError(f"{response.url} answered {response.status}: {(await response.text(errors='replace'))[:300]!r}")


def _note(chunk: Json, answer: Answer) -> bool:
    """Returns whether the chunk had a token. Some servers send one with only the role before the prompt is read."""
    if error := chunk.get("error"):
        raise LoadError(f"a stream failed: {str(error)[:300]}")
    if usage := chunk.get("usage"):
        answer.prompt_tokens, answer.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
        answer.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    choice = (chunk.get("choices") or [{}])[0]
    delta = choice.get("delta") or {}
    text = delta.get("reasoning_content") or delta.get("content")
    if not (text or (text == "" and "role" not in delta) or (choice.get("finish_reason") and not answer.arrivals)):
        return False
    answer.arrivals.append(time.perf_counter())
    answer.text += text or ""
    return True
