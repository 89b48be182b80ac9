"""SmolVLM here and in other servers, over HTTP, on the same work, in alternating rounds."""

import asyncio
import json
import random
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import IO, NamedTuple

import torch

from bench import limits
from bench.chart import Lead, write_chart
from bench.figures import report, rotated
from bench.peer_workloads import (
    CROWD,
    DECODE,
    DECODE_INT4,
    DECODE_INT8,
    FIRST_TOKEN,
    MEASURES,
    MEMORY,
    OURS,
    OURS_INT4,
    OURS_INT8,
    PHOTO_TILES,
    PHOTOS,
    READY,
    TEXT_WORKLOADS,
    WORKLOADS,
    Measure,
    Result,
)
from bench.sides import OUTPUT, SERVE, Side, peer_sides, write_model
from bench.workload import NO_DRAFTS
from trifocal.cli.load_generator import Answer, connect, new_question
from trifocal_kernels.reference import Kernels
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import ModelConfig
from trifocal_router.options import CPU_MODEL

STARTS = 3  # of a side whose start is quick
QUICK_START_SECONDS = 30
EXIT_SECONDS = 0.5  # in which a killed server's processes give up their memory
BANDWIDTH = "the memory's bandwidth"
BLAS_RATE = "the float32/bfloat16 BLAS rate"  # which our fixed-point products can pass

Figures = dict[Measure, dict[str, list[float]]]  # by measure, then by side's name, then by round


class Yardstick(NamedTuple):
    """What a measure's figure would be if all the time went into one thing, at the rate that this machine showed."""

    name: str
    figure: float


def run(
    rounds: int,
    peers: Sequence[str] = (),
    started_before: bool = False,
    workloads: Sequence[str] | None = None,
    model_id: str = CPU_MODEL,
) -> None:
    """Compare with the peers, each given as NAME=COMMAND, and write the figures and their chart to `OUTPUT`."""
    OUTPUT.mkdir(exist_ok=True)
    figures: Figures = {measure: defaultdict(list) for measure in MEASURES}
    with tempfile.TemporaryDirectory() as folder, open(OUTPUT / "peers.log", "w") as log, ExitStack() as stack:
        model = write_model(Path(folder, "SmolVLM"), model_id)
        sides = _sides(peers, model)
        if not started_before:
            for side in sides:
                with side.started(log):
                    pass  # which fills its caches of compiled code
        figures[READY] = _time_starts(sides, log, stack)

        bandwidth = limits.bandwidth()
        product_rate = limits.product_rate()
        for number in range(rounds):
            for workload in workloads or WORKLOADS:
                _take_turns(rotated(sides, number), workload, number, figures)
            bandwidth = max(bandwidth, limits.bandwidth())
            product_rate = max(product_rate, limits.product_rate())
        for side in sides:
            figures[MEMORY][side.name].append(side.resident_bytes() / 1e9)
        yardsticks = _yardsticks(model, bandwidth, product_rate)

    print(f"Memory is read at {bandwidth / 1e9:.3g} GB/s, and {BLAS_RATE} is {product_rate / 1e9:.3g} GFLOP/s")
    leads = []
    for measure, by_side in figures.items():
        lead = _summarize(measure, by_side, yardsticks.get(measure))
        if lead:
            leads.append(lead)
    by_title = {measure.title: by_side for measure, by_side in figures.items()}
    (OUTPUT / "peers.json").write_text(json.dumps(by_title, indent=1))
    if leads:
        write_chart(OUTPUT / "peers.svg", leads)


def _sides(peers: Sequence[str], model: Path) -> list[Side]:
    theirs = peer_sides(peers, model)
    command = f"{SERVE} {NO_DRAFTS}"
    ours = [Side(OURS, command, model), Side(OURS_INT8, f"{command} --quantize int8", model)]
    if any(side.bits == 4 for side in theirs):
        ours.append(Side(OURS_INT4, f"{command} --quantize int4", model))
    return ours + theirs


def _time_starts(sides: list[Side], log: IO[str], stack: ExitStack) -> dict[str, list[float]]:
    """Start the sides in turn, and the quick ones twice more. Return the times, and leave all loaded on `stack`."""
    times: dict[str, list[float]] = {side.name: [] for side in sides}
    running = {side.name: stack.enter_context(ExitStack()) for side in sides}
    for number in range(STARTS):
        for side in sides:
            # Our own start is slow only when it compiles, which the next does not.
            is_slow = side.ready_seconds >= QUICK_START_SECONDS and not side.name.startswith(OURS)
            if number == 0 or not is_slow:
                running[side.name].close()
                time.sleep(EXIT_SECONDS)
                running[side.name].enter_context(side.started(log))
                times[side.name].append(side.ready_seconds)
    return times


def _take_turns(sides: list[Side], workload: str, round_index: int, figures: Figures) -> None:
    """Give each side the same requests, and add what is measured to `figures`."""
    seed = random.random()
    answers = {}
    for side in sides:
        if side.bits < 16 and workload not in TEXT_WORKLOADS:
            continue
        with side.turn():
            result = asyncio.run(_warm_up_and_run(side, workload, seed))
        answers[side.name] = result.answers
        for measure, value in result.figures.items():
            figures[measure][side.name].append(value)
            print(f"round {round_index + 1}, {measure.title}: {side.name} {value:.3g} {measure.unit}", file=sys.stderr)
    _check_same_work(workload, answers)


async def _warm_up_and_run(side: Side, workload: str, seed: float) -> Result:
    async with connect(side.url) as client:
        await client.ask([new_question(random.Random(), 4)], 4)
        return await WORKLOADS[workload](client, random.Random(seed), side)


def _check_same_work(workload: str, answers: dict[str, list[Answer]]) -> None:
    """A tile more or less would be 66 tokens. A template's first tokens may come from a cache."""
    for name, theirs in answers.items():
        for own, other in zip(answers[OURS], theirs, strict=True):
            is_same = abs(own.prompt_tokens - other.prompt_tokens) <= 2 and own.output_tokens == other.output_tokens
            assert is_same and other.cached_tokens < 8, f"{name} did other work in {workload}: {other}, not {own}"


def _summarize(measure: Measure, by_side: dict[str, list[float]], yardstick: Yardstick | None) -> Lead | None:
    """Print a measure's figures, and return our lead over the best peer if there is a peer."""
    if measure.ours not in by_side:
        return None
    ours = by_side[measure.ours]
    print(measure.title)
    for name, values in by_side.items():
        report(f"  {name}", values, measure.unit)
    if yardstick:
        report(f"  share of {yardstick.name}", [100 * measure.lead(value, yardstick.figure) for value in ours], "%")

    peers = [name for name in by_side if not name.startswith(OURS) and measure.peers in name.lower()]
    if not peers:
        return None
    ratios = {name: list(map(measure.lead, ours, by_side[name])) for name in peers}
    best = min(peers, key=lambda name: median(ratios[name]))
    report(f"  lead over {best} (target {measure.target})", ratios[best], "x")
    return Lead(measure.title, ratios[best], measure.target)


def _yardsticks(folder: Path, bandwidth: float, product_rate: float) -> dict[Measure, Yardstick]:
    """Return the figures if all the time went into reading each weight once for a step, or into the arithmetic."""
    kernels = Kernels(torch.device("meta"), torch.bfloat16)
    model = ModelConfig(Checkpoint(folder)).load(kernels)
    in_int4 = ModelConfig(Checkpoint(folder), quantize="int4").load(kernels)
    decoder = model.decoder
    step_flops = decoder.flops_per_token + decoder.head.flops_per_row
    step_bytes = step_flops  # a 16-bit weight has two bytes, and takes two operations

    def decoder_seconds(prompt_tokens: int, answer_tokens: int) -> float:
        attention_flops = (prompt_tokens + answer_tokens) ** 2 / 2 * decoder.flops_per_key
        return (prompt_tokens * decoder.flops_per_token + answer_tokens * step_flops + attention_flops) / product_rate

    tower_seconds = model.tower.flops([PHOTO_TILES, 512, 512, 3]) / product_rate
    return {
        CROWD: Yardstick(BLAS_RATE, 128 / decoder_seconds(128, 128)),
        FIRST_TOKEN: Yardstick(BLAS_RATE, tower_seconds + decoder_seconds(350, 1)),
        PHOTOS: Yardstick(BLAS_RATE, 1 / (tower_seconds + decoder_seconds(350, 64))),
        DECODE: Yardstick(BANDWIDTH, bandwidth / step_bytes),
        DECODE_INT8: Yardstick(BANDWIDTH, bandwidth / (step_bytes / 2)),
        DECODE_INT4: Yardstick(BANDWIDTH, bandwidth / in_int4.decoder.bytes_read_per_step),
    }
