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

from trifocal.cli.errors import CommandError

Json = dict[str, Any]

# Each is one token after a space, in the usual vocabularies.
_WORDS = (
    "the of and to in is that for it with as was on be by at this from or an are not but all can one new time day way"
)
_QUOTED_CHARACTERS = 300  # of a server's error


@dataclass
class Answer:
    """One streamed reply. Its times are `time.perf_counter`'s, and its counts are the server's."""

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
        """Return the tokens a second, after the first."""
        return (len(self.arrivals) - 1) / (self.arrivals[-1] - self.arrivals[0])

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]

    def add_chunk(self, chunk: Json) -> bool:
        """Take in a chunk of the stream, and return whether it had a token."""
        if chunk.get("error"):
            raise CommandError(f"a stream failed: {str(chunk['error'])[:_QUOTED_CHARACTERS]}")
        if usage := chunk.get("usage"):
            self.prompt_tokens = usage["prompt_tokens"]
            self.output_tokens = usage["completion_tokens"]
            details = usage.get("prompt_tokens_details") or {}
            self.cached_tokens = details.get("cached_tokens") or 0

        choice = chunk["choices"][0] if chunk.get("choices") else {}
        delta = choice.get("delta") or {}
        text = delta.get("reasoning_content") or delta.get("content")
        # A token may have no text. But some servers send a chunk with only the role before the prompt is read.
        is_empty_token = text == "" and "role" not in delta
        is_only_token = choice.get("finish_reason") and not self.arrivals
        if not (text or is_empty_token or is_only_token):
            return False
        self.arrivals.append(time.perf_counter())
        self.text += text or ""
        return True


def elapsed_seconds(answers: Sequence[Answer]) -> float:
    """Return the time from the first request to the last token."""
    return max(answer.arrivals[-1] for answer in answers) - min(answer.sent for answer in answers)


def new_question(rng: random.Random, words: int, image_size: tuple[int, int] | None = None) -> Json:
    """Return a user's message of random words, so that no cache has more than their first few."""
    content: list[Json] = []
    text = " ".join(rng.choices(_WORDS.split(), k=words))
    if image_size:
        content.append({"type": "image_url", "image_url": {"url": _random_jpeg_uri(rng, image_size)}})
    content.append({"type": "text", "text": text})
    return {"role": "user", "content": content}


def _random_jpeg_uri(rng: random.Random, size: tuple[int, int]) -> str:
    colours = np.frombuffer(rng.randbytes(12 * 16 * 3), np.uint8).reshape(12, 16, 3)  # [height, width, RGB]
    file = io.BytesIO()
    Image.fromarray(colours).resize(size).save(file, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    base_url: str  # ends in /v1
    model: str

    async def ask(
        self, messages: Sequence[Json], tokens: int, on_token: Callable[[Answer], object] | None = None
    ) -> Answer:
        """Stream a greedy answer. It has exactly `tokens` tokens if the server knows `ignore_eos`."""
        body = {
            "model": self.model,
            "messages": messages,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        content = io.BytesIO(json.dumps(body).encode())
        answer = Answer(sent=time.perf_counter())
        async with self.session.post(f"{self.base_url}/chat/completions", data=content) as response:
            await _check_status(response)
            async for line in response.content:
                if not line.startswith(b"data:"):
                    continue
                data = line.removeprefix(b"data:").lstrip()
                if data.startswith(b"[DONE]"):
                    continue
                had_token = answer.add_chunk(json.loads(data))
                if had_token and on_token:
                    on_token(answer)
        if not answer.arrivals or not answer.output_tokens:
            raise CommandError("a stream ended without tokens, or without `usage`")
        return answer

    async def ask_all(self, questions: Sequence[Json], tokens: int, clients: int) -> list[Answer]:
        """Ask with so many clients, each of which sends its next question as soon as it has an answer."""
        idle_clients = asyncio.Semaphore(clients)

        async def ask_when_idle(question: Json) -> Answer:
            async with idle_clients:
                return await self.ask([question], tokens)

        return await asyncio.gather(*map(ask_when_idle, questions))


@asynccontextmanager
async def connect(url: str, model: str | None = None, api_key: str | None = None) -> AsyncIterator[Client]:
    """Open a client for a server. Without `model`, it asks for the first that the server lists."""
    base_url = _base_url(url)
    headers = {"Content-Type": "application/json"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    # A connection for each request, since servers differ in when they close an idle one.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(sock_connect=30)
    try:
        async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as session:
            if model is None:
                model = await _first_model(session, base_url)
            yield Client(session, base_url, model)
    except aiohttp.ClientError as error:
        raise CommandError(f"cannot use {base_url}: {error}") from error


def _base_url(url: str) -> str:
    """Return the URL that ends in /v1, given the server's address, that URL or the chat route's."""
    if "://" not in url:
        url = f"http://{url}"
    return url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1"


async def _first_model(session: aiohttp.ClientSession, base_url: str) -> str:
    async with session.get(f"{base_url}/models") as response:
        await _check_status(response)
        match await response.json():
            case {"data": [{"id": str(model)}, *_]}:
                return model
    raise CommandError(f"{base_url}/models lists no model; give --model")


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = await response.text(errors="replace")
        raise CommandError(f"{response.url} answered {response.status}: {text[:_QUOTED_CHARACTERS]!r}")
