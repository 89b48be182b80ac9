"""The work that every side of a comparison with peers does, and the measures that are taken of it."""

import asyncio
from dataclasses import dataclass
from random import Random

from bench.figures import decode_rate
from bench.sides import Side
from bench.workload import TEMPLATE_TOKENS
from trifocal.cli.load_generator import Answer, Client, elapsed_seconds, new_question

OURS = "Trifocal"
OURS_INT8 = "Trifocal int8"
OURS_INT4 = "Trifocal int4"
PHOTO_SIZE = (1024, 768)
PHOTO_TILES = 5
STREAMS = 4  # that run while a photo arrives


@dataclass(frozen=True)
class Measure:
    title: str
    unit: str
    target: float  # for our lead over the best peer
    peers: str = ""  # only those with this in their names are compared
    ours: str = OURS

    def lead(self, ours: float, theirs: float) -> float:
        """Return how many times better our figure is. More is better in a rate, and less in anything else."""
        return ours / theirs if "/s" in self.unit else theirs / ours


CROWD = Measure("16 clients, 128 tokens in and out", "tokens/s", 2)
FIRST_TOKEN = Measure("First token for a new photo", "s", 1.5)
PHOTOS = Measure("8 clients, a new photo each", "requests/s", 1.3)
DECODE = Measure("One client, 16-bit", "tokens/s", 1.15, peers="f16")
DECODE_INT8 = Measure("One client, 8-bit", "tokens/s", 1.25, peers="q8", ours=OURS_INT8)
DECODE_INT4 = Measure("One client, 4-bit", "tokens/s", 1, peers="q4", ours=OURS_INT4)
FOLLOW_UP = Measure("First token for a follow-up", "s", 1.2)
GAP = Measure("Longest gap while a photo arrives", "s", 5)
READY = Measure("Ready, second start", "s", 0.8)
MEMORY = Measure("Resident memory", "GB", 1, peers="f16")
MEASURES = [CROWD, FIRST_TOKEN, PHOTOS, DECODE, DECODE_INT8, DECODE_INT4, FOLLOW_UP, GAP, READY, MEMORY]
PAGE = Measure("A document's page, whole", "s", 1.8)  # taken apart, on another model


@dataclass(frozen=True)
class Result:
    figures: dict[Measure, float]
    answers: list[Answer]  # whose token counts must be the same on every side


async def decode(client: Client, rng: Random, side: Side) -> Result:
    answer = await client.ask([new_question(rng, 16)], 128)
    measure = {16: DECODE, 8: DECODE_INT8, 4: DECODE_INT4}[side.bits]
    return Result({measure: decode_rate(answer.arrivals, 128)}, [answer])


async def crowd(client: Client, rng: Random, side: Side) -> Result:
    answers = await client.ask_all([new_question(rng, 128 - TEMPLATE_TOKENS) for _ in range(16)], 128, 16)
    return Result({CROWD: 16 * 128 / elapsed_seconds(answers)}, answers)


async def photo(client: Client, rng: Random, side: Side) -> Result:
    question = new_question(rng, 8, PHOTO_SIZE)
    first = await client.ask([question], 16)
    turns = [question, {"role": "assistant", "content": first.text.strip() or "Yes."}, new_question(rng, 8)]
    second = await client.ask(turns, 1)
    assert second.first_token_seconds < first.first_token_seconds / 4, f"{side.name} has its caches off"
    return Result({FIRST_TOKEN: first.first_token_seconds, FOLLOW_UP: second.first_token_seconds}, [first])


async def photos(client: Client, rng: Random, side: Side) -> Result:
    answers = await client.ask_all([new_question(rng, 8, PHOTO_SIZE) for _ in range(8)], 64, 8)
    return Result({PHOTOS: 8 / elapsed_seconds(answers)}, answers)


async def gap(client: Client, rng: Random, side: Side) -> Result:
    running: dict[int, Answer] = {}  # by id, each from its first token on

    def note(answer: Answer) -> None:
        running[id(answer)] = answer

    async def wait_for_more_tokens(more: int) -> None:
        before = {key: len(answer.arrivals) for key, answer in running.items()}
        while True:
            gains = [len(answer.arrivals) - before.get(key, 0) for key, answer in running.items()]
            if len(gains) == STREAMS and min(gains) >= more:
                return
            assert not any(stream.done() for stream in streams), "a stream ended before the photo did"
            await asyncio.sleep(0.05)

    streams = [asyncio.create_task(client.ask([new_question(rng, 16)], 2000, note)) for _ in range(STREAMS)]
    question = new_question(rng, 8, PHOTO_SIZE)
    await wait_for_more_tokens(10)
    photo_answer = await client.ask([question], 1)
    await wait_for_more_tokens(2)
    for stream in streams:
        stream.cancel()
    await asyncio.wait(streams)
    longest_gap = max(max(answer.gaps[8:]) for answer in running.values())  # the first gaps precede the photo
    return Result({GAP: longest_gap}, [photo_answer])


WORKLOADS = {workload.__name__: workload for workload in (decode, crowd, photo, gap, photos)}
TEXT_WORKLOADS = {"decode", "crowd"}  # the only ones that a quantised side gets
