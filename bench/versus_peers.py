"""SmolVLM here and in other servers, over HTTP, on the same work, in alternating rounds."""

import asyncio
import json
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median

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
from bench.sides import Side, write_model
from bench.workload import NO_DRAFTS
from trifocal.cli.load_generator import Answer, connect, new_question
from trifocal_kernels.reference import Kernels
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import ModelConfig
from trifocal_router.options import CPU_MODEL

OUTPUT = Path("build")

Figures = dict[Measure, dict[str, list[float]]]  # by measure, then by side's name, then by round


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
        for side in sides:
            if not started_before:
                with side.started(log):
                    pass  # which fills its caches of compiled code
            stack.enter_context(side.started(log))
            figures[READY][side.name].append(side.ready_seconds)

        bandwidth = limits.bandwidth()
        product_rate = limits.product_rate()
        for number in range(rounds):
            for workload in workloads or WORKLOADS:
                _take_turns(rotated(sides, number), workload, number, figures)
            bandwidth = max(bandwidth, limits.bandwidth())
            product_rate = max(product_rate, limits.product_rate())
        for side in sides:
            figures[MEMORY][side.name].append(side.resident_bytes() / 1e9)
        best_possible = _best_possible_figures(model, bandwidth, product_rate)

    print(f"Limits: {bandwidth / 1e9:.3g} GB/s read, {product_rate / 1e9:.3g} GFLOP/s in a large product")
    leads = []
    for measure, by_side in figures.items():
        lead = _summarize(measure, by_side, best_possible.get(measure))
        if lead:
            leads.append(lead)
    by_title = {measure.title: by_side for measure, by_side in figures.items()}
    (OUTPUT / "peers.json").write_text(json.dumps(by_title, indent=1))
    if leads:
        write_chart(OUTPUT / "peers.svg", leads)


def _sides(peers: Sequence[str], model: Path) -> list[Side]:
    ours = f"{sys.executable} -m trifocal serve --model-id {{model}} --port {{port}} {NO_DRAFTS}"
    commands = {OURS: ours, OURS_INT8: f"{ours} --quantize int8", OURS_INT4: f"{ours} --quantize int4"}
    for peer in peers:
        name, command = peer.split("=", 1)
        commands[name] = command
    return [Side(name, command, model) for name, command in commands.items()]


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


def _summarize(measure: Measure, by_side: dict[str, list[float]], best_possible: float | None) -> Lead | None:
    """Print a measure's figures, and return our lead over the best peer if there is a peer."""
    if measure.ours not in by_side:
        return None
    ours = by_side[measure.ours]
    print(measure.title)
    for name, values in by_side.items():
        report(f"  {name}", values, measure.unit)
    if best_possible:
        report("  share of the machine's limit", [100 * measure.lead(value, best_possible) for value in ours], "%")

    peers = [name for name in by_side if not name.startswith(OURS) and measure.peers in name.lower()]
    if not peers:
        return None
    ratios = {name: list(map(measure.lead, ours, by_side[name])) for name in peers}
    best = min(peers, key=lambda name: median(ratios[name]))
    report(f"  lead over {best} (target {measure.target})", ratios[best], "x")
    return Lead(measure.title, ratios[best], measure.target)


def _best_possible_figures(folder: Path, bandwidth: float, product_rate: float) -> dict[Measure, float]:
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
        CROWD: 128 / decoder_seconds(128, 128),
        FIRST_TOKEN: tower_seconds + decoder_seconds(350, 1),
        PHOTOS: 1 / (tower_seconds + decoder_seconds(350, 64)),
        DECODE: bandwidth / step_bytes,
        DECODE_INT8: bandwidth / (step_bytes / 2),
        DECODE_INT4: bandwidth / in_int4.decoder.bytes_read_per_step,
    }
