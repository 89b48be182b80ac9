"""SmolVLM here and in other servers, over HTTP, on the same work, in alternating rounds."""

import asyncio
import json
import random
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch

from bench import limits
from bench.chart import write_chart
from bench.figures import report, report_ratio
from bench.sides import Side, write_model
from trifocal.cli.load_generator import connect, new_question, seconds_for
from trifocal_kernels.cpu.target import FEATURES
from trifocal_kernels.reference import Kernels
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import ModelConfig

OURS, OURS_INT8 = "Trifocal", "Trifocal int8"
PHOTO, TILES = (1024, 768), 5
TEMPLATE_TOKENS = 9  # that the chat template adds to a question


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    target: float
    rivals: str = ""  # a part of their names
    ours: str = OURS

    def lead(self, ours, theirs):
        return ours / theirs if "/s" in self.unit else theirs / ours


CROWD = Row("16 clients, 128 tokens in and out", "tokens/s", 1.7)
FIRST = Row("First token for a new photo", "s", 2 if FEATURES & {"avx512bf16", "bf16"} else 1.3)
PHOTOS = Row("8 clients, a new photo each", "requests/s", 1.4)
DECODE = Row("One client, 16-bit", "tokens/s", 1.1, "f16")
DECODE_INT8 = Row("One client, 8-bit", "tokens/s", 1.1, "q8", OURS_INT8)
FOLLOW_UP = Row("First token for a follow-up", "s", 1.2)
GAP = Row("Longest gap while a photo arrives", "s", 5)
READY = Row("Ready, second start", "s", 5, "vllm")
MEMORY = Row("Resident memory", "GB", 1, "f16")
ROWS = [CROWD, FIRST, PHOTOS, DECODE, DECODE_INT8, FOLLOW_UP, GAP, READY, MEMORY]


async def decode(client, rng, side):
    answer = await client.ask([new_question(rng, 16)], 128)
    return {DECODE_INT8 if side.is_8_bit else DECODE: 127 / (answer.arrivals[-1] - answer.arrivals[0])}, [answer]


async def crowd(client, rng, side):
    answers = await client.ask_all([new_question(rng, 128 - TEMPLATE_TOKENS) for _ in range(16)], 128, 16)
    return {CROWD: 16 * 128 / seconds_for(answers)}, answers


async def photo(client, rng, side):
    first = await client.ask([question := new_question(rng, 8, PHOTO)], 16)
    turns = [question, {"role": "assistant", "content": first.text.strip() or "Yes."}, new_question(rng, 8)]
    second = await client.ask(turns, 1)
    assert second.first_token_seconds < first.first_token_seconds / 4, f"{side.name} has its caches off"
    return {FIRST: first.first_token_seconds, FOLLOW_UP: second.first_token_seconds}, [first]


async def photos(client, rng, side):
    answers = await client.ask_all([new_question(rng, 8, PHOTO) for _ in range(8)], 64, 8)
    return {PHOTOS: 8 / seconds_for(answers)}, answers


async def gap(client, rng, side):
    running = {}
    note = lambda answer: running.setdefault(id(answer), answer)  # noqa: E731
    streams = [asyncio.create_task(client.ask([new_question(rng, 16)], 2000, note)) for _ in range(4)]
    question = new_question(rng, 8, PHOTO)

    async def until_each_has(more):
        marks = {key: len(each.arrivals) for key, each in running.items()}
        while len(running) < 4 or any(len(each.arrivals) < marks.get(key, 0) + more for key, each in running.items()):
            assert not any(stream.done() for stream in streams), "a stream ended before the photo did"
            await asyncio.sleep(0.05)

    await until_each_has(10)
    answer = await client.ask([question], 1)
    await until_each_has(2)
    for stream in streams:
        stream.cancel()
    await asyncio.wait(streams)
    return {GAP: max(max(each.gaps[8:]) for each in running.values())}, [answer]


WORKS = {work.__name__: work for work in (decode, crowd, photo, gap, photos)}


async def play(side, work, seed):
    async with connect(side.url) as client:
        await client.ask([new_question(random.Random(), 4)], 4)
        return await work(client, random.Random(seed), side)


def check_same_work(work, answers):
    """A tile more or less would be 66 tokens. A template's first tokens may come from a cache."""
    for name, theirs in answers.items():
        for own, other in zip(answers[OURS], theirs, strict=True):
            is_same = abs(own.prompt_tokens - other.prompt_tokens) <= 2 and own.output_tokens == other.output_tokens
            assert is_same and other.cached_tokens < 8, f"{name} did other work in {work.__name__}: {other}, not {own}"


def run(rounds, peers=(), started_before=False, works=(), output=Path("build")):
    output.mkdir(exist_ok=True)
    figures = {row: defaultdict(list) for row in ROWS}
    with ExitStack() as stack:
        model = write_model(Path(stack.enter_context(tempfile.TemporaryDirectory()), "SmolVLM"))
        command = f"{sys.executable} -m trifocal serve --model-id {{model}} --port {{port}}"
        commands = {OURS: command, OURS_INT8: f"{command} --quantize int8"} | dict(peer.split("=", 1) for peer in peers)
        sides, log = (
            [Side(*pair, model) for pair in commands.items()],
            stack.enter_context(open(output / "peers.log", "w")),
        )
        for side in sides:
            if not started_before:
                with side.started(log):
                    pass
            stack.enter_context(side.started(log))
            figures[READY][side.name].append(side.ready_seconds)

        bandwidth, rate = limits.bandwidth(), limits.product_rate()
        for number in range(rounds):
            order = sides[number % len(sides) :] + sides[: number % len(sides)]
            for work in [WORKS[name] for name in works or WORKS]:
                answers, seed = {}, random.random()
                for side in (side for side in order if work in (decode, crowd) or not side.is_8_bit):
                    with side.turn():
                        results, answers[side.name] = asyncio.run(play(side, work, seed))
                    for row, value in results.items():
                        figures[row][side.name].append(value)
                        print(f"round {number + 1}, {row.title}: {side.name} {value:.3g} {row.unit}", file=sys.stderr)
                check_same_work(work, answers)
            bandwidth, rate = max(bandwidth, limits.bandwidth()), max(rate, limits.product_rate())
        for side in sides:
            figures[MEMORY][side.name].append(side.resident_bytes() / 1e9)
        best_possible = best_figures(model, bandwidth, rate)

    print(f"Limits: {bandwidth / 1e9:.3g} GB/s read, {rate / 1e9:.3g} GFLOP/s in a large product")
    leads = {
        row.title: (lead, row.target) for row in ROWS if (lead := summarize(row, figures[row], best_possible.get(row)))
    }
    (output / "peers.json").write_text(json.dumps({row.title: values for row, values in figures.items()}, indent=1))
    if leads:
        write_chart(output / "peers.svg", leads)


def summarize(row, figures, best_possible):
    """Returns our lead over the best rival, round by round."""
    if row.ours not in figures:
        return None
    print(row.title)
    for name, values in figures.items():
        report(f"  {name}", values, row.unit)
    if best_possible:
        report(
            "  share of the machine's limit", [100 * row.lead(value, best_possible) for value in figures[row.ours]], "%"
        )
    if rivals := [name for name in figures if not name.startswith(OURS) and row.rivals in name.lower()]:
        leads = {name: list(map(row.lead, figures[row.ours], figures[name])) for name in rivals}
        best = min(leads, key=lambda name: median(leads[name]))
        report_ratio(f"  lead over {best} (target {row.target})", leads[best], [1] * len(leads[best]))
        return leads[best]


def best_figures(folder, bandwidth, rate):
    """If all the time went into reading each weight once for a step, or into the arithmetic."""
    model = ModelConfig(Checkpoint(folder)).load(Kernels(torch.device("meta"), torch.bfloat16))
    decoder = model.decoder
    step_flops = decoder.flops_per_token + decoder.head.flops_per_row  # and, in 16 bits, its bytes

    def seconds(prompt, answer):
        keys = (prompt + answer) ** 2 / 2 * decoder.flops_per_key
        return (prompt * decoder.flops_per_token + answer * step_flops + keys) / rate

    tower = model.tower.flops([TILES, 512, 512, 3]) / rate
    return {
        CROWD: 128 / seconds(128, 128),
        FIRST: tower + seconds(350, 1),
        PHOTOS: 1 / (tower + seconds(350, 64)),
        DECODE: bandwidth / step_flops,
        DECODE_INT8: bandwidth / (step_flops / 2),
    }
