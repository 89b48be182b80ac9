"""The GPU benchmark's clients. They call the engine directly, since a GPU machine may have no HTTP server."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, cycle
from typing import Any, NamedTuple

from bench.gpu_model import DEFAULT_SAMPLING
from tests.support.engines import chat, until
from tests.support.pictures import encoded, picture
from trifocal_router.engine import Engine
from trifocal_router.generation import Generation
from trifocal_router.params import Params
from trifocal_router.request import ChatPrompt, InputPrompt, RawPrompt, Request, salt_digest

_LEAST_STEPS = 4  # in a measurement, however slow they are
_numbers = count()


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


def new_text(tokens: int) -> RawPrompt:
    return RawPrompt(f"{next(_numbers):06}".ljust(tokens, "1"))  # a digit is a token; the first six defeat the cache


def new_photo(size: Size) -> ChatPrompt:
    """Return a question about a JPEG file. Its salt hides it from every cache, and costs less than a new picture."""
    return replace(chat(_jpeg(size), "Describe this picture."), cache_salt=salt_digest(str(next(_numbers))))


@cache
def _jpeg(size: Size) -> bytes:
    return encoded(picture(0, *size), "JPEG", quality=90)


@dataclass(frozen=True)
class ShardWork:
    """What a shard has done: since its start, or between two readings."""

    seconds: float
    steps: int
    overlapped_steps: int
    preemptions: int
    images_encoded: int

    @classmethod
    async def read(cls, engine: Engine) -> "ShardWork":
        health = await engine.health()
        now = time.perf_counter()
        return cls(now, health.steps, health.overlapped_steps, health.preemptions, health.images_encoded)

    async def until_now(self, engine: Engine) -> "ShardWork":
        later = await ShardWork.read(engine)
        return ShardWork(**{name: value - getattr(self, name) for name, value in vars(later).items()})

    @property
    def overlapped_share(self) -> float:
        return self.overlapped_steps / self.steps


async def watch(engine: Engine, seconds: float) -> ShardWork:
    """Let the shard work for a while, and return what it did."""
    before = await ShardWork.read(engine)
    while True:
        await asyncio.sleep(seconds)
        work = await before.until_now(engine)
        if work.steps >= _LEAST_STEPS:
            return work
        if not engine.scheduler.running and not engine.scheduler.waiting:
            raise RuntimeError("the clients' answers ended before they could be measured")


# Clients that only decode.


@asynccontextmanager
async def decoding(
    engine: Engine,
    prompt_lengths: Sequence[int],
    sampling: dict[str, Any] = DEFAULT_SAMPLING,
    models: Sequence[str | None] = (None,),
) -> AsyncIterator[list[Generation]]:
    """Keep a client reading an endless answer to each prompt. All are past their prompts when the block begins.

    The clients ask for the models in turn.
    """
    params = Params(ignore_eos="format" not in sampling, **sampling)  # a grammar decides the end itself
    requests = [Request(new_text(length), params, model=model) for length, model in zip(prompt_lengths, cycle(models))]
    generations = await asyncio.gather(*map(engine.start, requests))
    readers = [asyncio.create_task(generation.result()) for generation in generations]
    try:
        await until(lambda: all(each.generated_tokens or each.ended for each in generations))
        yield generations
        if any(generation.ended for generation in generations):
            raise RuntimeError("an answer ended while it was being measured")
    finally:
        for generation in generations:
            generation.end()
        await asyncio.gather(*readers)  # which raises the error of any that failed


class Decoded(NamedTuple):
    """What clients received while all of them were decoding."""

    seconds: float
    tokens: int
    steps: int  # the fewest in which those tokens can be computed
    keys: int  # that those tokens attended to
    shard: ShardWork

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


async def measure_decoding(engine: Engine, generations: list[Generation], seconds: float) -> Decoded:
    def lengths() -> list[int]:
        return [len(generation.prompt) + generation.generated_tokens for generation in generations]

    await watch(engine, seconds / 10)  # the steps after the last prompt's are not yet steady
    started = time.perf_counter()
    before = lengths()
    shard = await watch(engine, seconds)
    elapsed = time.perf_counter() - started
    grown = [range(start, stop) for start, stop in zip(before, lengths(), strict=True)]
    if shard.preemptions:
        raise RuntimeError("the KV cache could not hold all the clients' answers")
    return Decoded(elapsed, sum(map(len, grown)), max(map(len, grown)), sum(map(sum, grown)), shard)


# Clients that ask one question after another.


class Answer(NamedTuple):
    asked: float
    arrivals: list[float]  # of its tokens
    prompt_tokens: int
    image_shapes: list[tuple[int, ...]]  # after resizing: frames, height, width and colours

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.asked


async def ask(engine: Engine, prompt: InputPrompt, tokens: int, model: str | None) -> Answer:
    asked = time.perf_counter()
    params = Params(max_tokens=tokens, ignore_eos=True, **DEFAULT_SAMPLING)
    generation = await engine.start(Request(prompt, params, model=model))
    image_shapes = [image.pixels.shape for _, image in generation.prompt.images]
    try:
        arrivals = [time.perf_counter() async for _ in generation]
    finally:
        generation.end()
    return Answer(asked, arrivals, len(generation.prompt), image_shapes)


async def ask_all(
    engine: Engine, prompts: Iterable[InputPrompt], clients: int, tokens: int, model: str | None = None
) -> tuple[list[Answer], ShardWork]:
    """Have each client take the next prompt as soon as it has its answer to the last."""
    remaining = iter(prompts)
    answers = []

    async def client() -> None:
        for prompt in remaining:
            answers.append(await ask(engine, prompt, tokens, model))

    before = await ShardWork.read(engine)
    async with asyncio.TaskGroup() as group:
        for _ in range(clients):
            group.create_task(client())
    work = await before.until_now(engine)
    if work.images_encoded < sum(len(answer.image_shapes) for answer in answers):
        raise RuntimeError("a cache spared the server some of the work that is counted")
    return answers, work


@asynccontextmanager
async def sending_photos(engine: Engine, size: Size, clients: int) -> AsyncIterator[None]:
    """Keep photos waiting for their first token, so that every step has prompt work."""
    is_wanted = True

    def prompts() -> Iterable[ChatPrompt]:
        while is_wanted:
            yield new_photo(size)

    asking = asyncio.create_task(ask_all(engine, prompts(), clients, tokens=1))
    try:
        yield
    finally:
        is_wanted = False
        await asking
