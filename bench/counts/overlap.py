"""The share of steps that are launched before the last is read, with a real router and shard set up as for a GPU."""

import asyncio
import random
import tempfile
from pathlib import Path

from tests.support import twins
from tests.support.engines import chat, finished, running
from tests.support.pictures import picture
from trifocal_router.params import Params
from trifocal_router.request import Request
from trifocal_router.structured.formats import Format

CLIENTS = 16
REQUESTS_PER_CLIENT = 12
KINDS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    {"temperature": 0.7, "repetition_penalty": 1.05, "n": 2},
    {"format": Format(regex="[a-z ]{80}")},
    {"temperature": 0, "beam_width": 2},
]


async def client(engine, number):
    """Send one request after another, each with a new image."""
    rng = random.Random(number)
    for _ in range(REQUESTS_PER_CLIENT):
        prompt = chat(picture(rng.randrange(1 << 30), 280, 280), "What is in the picture?")
        await finished(engine, Request(prompt, Params(max_tokens=rng.randint(20, 80), **rng.choice(KINDS))))


async def measure(folder):
    async with running(folder, as_on_a_gpu=True, speculate=0) as engine:
        await asyncio.gather(*(client(engine, number) for number in range(CLIENTS)))
        health = await engine.health()
    print(f"Steps launched before the last is read: {health.overlapped_steps / health.steps:.1%} of {health.steps}")


def main():
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(twins.write_qwen2_vl(Path(folder))))


if __name__ == "__main__":
    main()
