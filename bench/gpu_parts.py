"""The parts of `make gpu-bench`. `gpu_check.py` runs them as `python -m bench.gpu_parts DEVICE FOLDER PART...`.

A part imports torch or transformers only if it needs them, since they take seconds.
"""

import asyncio
import json
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from bench import gpu_profile
from bench.figures import TokenClock, decode_rate
from bench.gpu_clients import (
    Answer,
    Size,
    ask_all,
    decoding,
    measure_decoding,
    new_photo,
    new_text,
    sending_photos,
)
from bench.gpu_model import DEFAULT_SAMPLING, QWEN3_VL_8B, TOY_MODEL, Architecture, write_model
from tests.support.engines import chat, running
from tests.support.pictures import picture
from trifocal_router.engine import Engine
from trifocal_router.options import Options
from trifocal_router.request import InputPrompt
from trifocal_router.structured.formats import Format

BANDWIDTH_TARGET = 0.70
PRODUCT_RATE_TARGET = 0.55
ADAPTER_RANKS = 8, 16, 32, 64
ROUNDS = 3  # after one that warms up
LONG_LIST = Format({"type": "array", "items": {"type": "string"}, "minItems": 99})  # which no answer gets to the end of
OTHER_SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "a repetition penalty": {"temperature": 0, "repetition_penalty": 1.05},  # Qwen2.5-VL's default
    "top-p alone": {"temperature": 1, "top_p": 0.95},
    "a JSON schema": DEFAULT_SAMPLING | {"format": LONG_LIST},
}


@dataclass(frozen=True)
class Sizes:
    model: Architecture
    matrix_side: int
    clients: tuple[int, int, int]  # one, some and many
    context_tokens: int  # of each client that only decodes
    long_context_tokens: int
    prompt_tokens: int
    answer_tokens: int
    photo: Size
    large_photo: Size
    photos_at_once: int
    seconds: float  # for which decoding is measured


FULL = Sizes(
    QWEN3_VL_8B,
    matrix_side=8192,
    clients=(1, 64, 256),
    context_tokens=512,
    long_context_tokens=32_768,
    prompt_tokens=4096,
    answer_tokens=128,
    photo=Size(1920, 1080),
    large_photo=Size(4032, 3024),
    photos_at_once=32,
    seconds=2,
)
TOY = Sizes(
    TOY_MODEL,
    matrix_side=512,
    clients=(1, 4, 16),
    context_tokens=32,
    long_context_tokens=512,
    prompt_tokens=256,
    answer_tokens=8,
    photo=Size(320, 240),
    large_photo=Size(640, 480),
    photos_at_once=4,
    seconds=0.05,
)


@dataclass(frozen=True)
class Run:
    """Where the parts run, and the folder in which they find the model and leave figures for those after them."""

    device: str
    folder: Path
    shards: list[subprocess.Popen] = field(default_factory=list)  # those that this process has started

    @property
    def sizes(self) -> Sizes:
        return FULL if self.device == "cuda" else TOY

    def figures(self) -> dict[str, float]:
        file = self.folder / "figures.json"
        return json.loads(file.read_text()) if file.exists() else {}

    def keep(self, name: str, value: float) -> None:
        (self.folder / "figures.json").write_text(json.dumps(self.figures() | {name: value}))

    def compare_speed(self, name: str, speed: float, is_default: bool) -> str:
        """Keep a speed of the default settings, or say how another compares with it, if that has been measured."""
        if is_default:
            self.keep(name, speed)
            return ""
        default = self.figures().get(name)
        return f"; {speed / default:.2f}x Trifocal's usual speed" if default else ""


# The measurements.


def measure_limits(run: Run) -> None:
    import torch

    from bench.limits import fastest

    is_gpu = run.device == "cuda"
    side = run.sizes.matrix_side
    # Random values, since a GPU is faster on zeros. Reading one back waits for the device.
    memory = torch.rand(16 * side * side, device=run.device)
    copy = torch.empty_like(memory)
    matrix = torch.randn(side, side, dtype=torch.bfloat16 if is_gpu else torch.float32, device=run.device)
    reading = memory.nbytes / fastest(lambda: memory.sum().item(), tries=10)
    copying = 2 * memory.nbytes / fastest(lambda: copy.copy_(memory)[0].item(), tries=10)
    bandwidth = max(reading, copying)
    product_rate = 2 * side**3 / fastest(lambda: (matrix @ matrix)[0, 0].item(), tries=10)
    run.keep("bandwidth", bandwidth)
    run.keep("product rate", product_rate)
    print(f"{torch.cuda.get_device_name() if is_gpu else 'CPU, toy size'}; torch {torch.__version__}")
    print(f"Limits: {bandwidth / 1e9:.0f} GB/s of bandwidth, {product_rate / 1e12:.3g} TFLOP/s in a large product")


def has_room(engine: Engine, title: str, prompt_lengths: list[int]) -> bool:
    """Return whether the KV cache holds these prompts with answers of 512 tokens. A small card's may not."""
    needed = sum(length + 512 for length in prompt_lengths)
    room = engine.info.pages * engine.info.page_size
    if needed > room:
        print(f"{title}: skipped, since it needs {needed} tokens and the KV cache holds {room}")
    return needed <= room


async def report_decoding(
    run: Run,
    engine: Engine,
    clients: int,
    variant: str = "",
    sampling: dict[str, Any] = DEFAULT_SAMPLING,
    has_long_row: bool = False,
    models: Sequence[str | None] = (None,),
) -> None:
    sizes = run.sizes
    name = f"Decode, {clients} at once"
    title = f"{name}, {variant}" if variant else name
    prompt_lengths = [sizes.context_tokens] * clients
    if has_long_row:
        prompt_lengths[0] = sizes.long_context_tokens
    if not has_room(engine, title, prompt_lengths):
        return
    async with decoding(engine, prompt_lengths, sampling, models) as generations:
        decoded = await measure_decoding(engine, generations, sizes.seconds)
    read = sizes.model.decode_bytes(decoded.steps, decoded.keys, engine.options.quantize)
    share = read / decoded.seconds / run.figures()["bandwidth"]
    print(
        f"{title}: {decoded.rate:.0f} tokens/s, {share:.0%} of the bandwidth, "
        f"{decoded.shard.overlapped_share:.0%} of steps overlapped"
        + run.compare_speed(name, decoded.rate, is_default=not variant)
    )


def flops_of(model: Architecture, answer: Answer) -> int:
    tower = sum(model.tower_flops(height, width) for _, height, width, _ in answer.image_shapes)
    return tower + model.prompt_flops(answer.prompt_tokens)


async def report_prefill(
    run: Run,
    engine: Engine,
    what: str,
    new_prompt: Callable[[], InputPrompt],
    clients: int = 1,
    variant: str = "",
    model: str | None = None,
) -> None:
    """Time prompts from their arrival to the last one's first token: with the JPEG files' decoding and all copies."""
    times = []
    for _ in range(1 + ROUNDS):
        prompts = [new_prompt() for _ in range(clients)]
        answers, _ = await ask_all(engine, prompts, clients, tokens=1, model=model)
        times.append(max(answer.arrivals[0] for answer in answers) - min(answer.asked for answer in answers))
    seconds = median(times[1:])
    share = sum(flops_of(run.sizes.model, answer) for answer in answers) / seconds / run.figures()["product rate"]
    name = f"Prefill, {what}"
    title = f"{name}, {variant}" if variant else name
    comparison = run.compare_speed(name, 1 / seconds, is_default=not variant)
    print(f"{title}: {1e3 * seconds:.0f} ms, {share:.0%} of the product rate{comparison}")


async def report_text_prefill(run: Run, engine: Engine, variant: str = "", model: str | None = None) -> None:
    tokens = run.sizes.prompt_tokens
    await report_prefill(run, engine, f"{tokens} tokens", lambda: new_text(tokens), variant=variant, model=model)


# The parts.


def setup(run: Run) -> None:
    measure_limits(run)
    write_model(run.folder, run.sizes.model, run.device)


async def decode(run: Run, engine: Engine) -> None:
    sizes = run.sizes
    print(
        f"Decoding after {sizes.context_tokens} tokens each, with the model's default sampling. The weights and the "
        f"KV cache count as read; the target is {BANDWIDTH_TARGET:.0%} of the bandwidth."
    )
    for clients in sizes.clients:
        await report_decoding(run, engine, clients)
    variant = f"one of them after {sizes.long_context_tokens} tokens"
    await report_decoding(run, engine, sizes.clients[1], variant, has_long_row=True)


async def prefill(run: Run, engine: Engine) -> None:
    sizes = run.sizes
    print(f"The target for many photos is {PRODUCT_RATE_TARGET:.0%} of the product rate.")
    many = f"{sizes.photos_at_once} photos of {sizes.photo}"
    await report_prefill(run, engine, many, lambda: new_photo(sizes.photo), sizes.photos_at_once)
    await report_prefill(run, engine, f"a photo of {sizes.photo}", lambda: new_photo(sizes.photo))
    await report_prefill(run, engine, f"a photo of {sizes.large_photo}", lambda: new_photo(sizes.large_photo))
    await report_text_prefill(run, engine)


async def traffic(run: Run, engine: Engine) -> None:
    sizes = run.sizes
    print(f"Each request of the traffic has a new photo of {sizes.photo}, and gets {sizes.answer_tokens} tokens.")
    one, some, many = sizes.clients
    for clients, requests in (one, 4), (some, 2 * some), (many, many):
        prompts = [new_photo(sizes.photo) for _ in range(requests)]
        answers, work = await ask_all(engine, prompts, clients, sizes.answer_tokens)
        first_token = median(answer.first_token_seconds for answer in answers)
        gaps = [later - earlier for answer in answers for earlier, later in pairwise(answer.arrivals)]
        long_gap = quantiles(gaps, n=100, method="inclusive")[-1]
        print(
            f"Traffic, {clients} at once: {requests / work.seconds:.2f} requests/s, "
            f"first token after {1e3 * first_token:.0f} ms (median), gaps of {1e3 * median(gaps):.1f} ms (median) and "
            f"{1e3 * long_gap:.1f} ms (99%), {work.overlapped_share:.0%} of steps overlapped, "
            f"{work.preemptions} preemptions"
        )


async def sampling(run: Run, engine: Engine) -> None:
    for clients in run.sizes.clients[1:]:
        for name, settings in OTHER_SAMPLINGS.items():
            await report_decoding(run, engine, clients, name, settings)


async def profile(run: Run, engine: Engine) -> None:
    sizes = run.sizes
    clients = sizes.clients[1]
    prompt_lengths = [sizes.context_tokens] * clients
    if not has_room(engine, "Profile", prompt_lengths):
        return
    async with decoding(engine, prompt_lengths):
        measured = await gpu_profile.profile(engine, run.shards[-1], sizes.seconds / 2)
    gpu_profile.print_profile(f"{clients} clients decoding", *measured)
    async with decoding(engine, prompt_lengths), sending_photos(engine, sizes.photo, clients=8):
        measured = await gpu_profile.profile(engine, run.shards[-1], sizes.seconds)
    gpu_profile.print_profile(f"{clients} clients decoding beside photos", *measured)


async def quantized(run: Run, engine: Engine) -> None:
    for clients in run.sizes.clients:
        await report_decoding(run, engine, clients, str(engine.options.quantize))
    await report_text_prefill(run, engine, str(engine.options.quantize))


async def adapters(run: Run, engine: Engine) -> None:
    names = [adapter.name for adapter in engine.options.adapters]
    print(f"The adapters change every linear layer of the int4 decoder, and have the ranks {ADAPTER_RANKS}.")
    one_adapter = f"int4 with the adapter of rank {ADAPTER_RANKS[1]}"
    await report_decoding(run, engine, 1, one_adapter, models=[names[1]])
    await report_decoding(run, engine, 16, "int4 with no adapter")
    for clients in 16, run.sizes.clients[1]:
        await report_decoding(run, engine, clients, f"int4 with {len(names)} adapters", models=names)
    await report_text_prefill(run, engine, one_adapter, names[1])


def write_adapters(run: Run) -> list[str]:
    """Return what `--lora-modules` takes."""
    from tests.support.random_adapters import write_random_adapter

    modules = []
    for rank in ADAPTER_RANKS:
        folder = write_random_adapter(run.folder / f"rank{rank}", run.folder, rank, deviation=0.01, has_tower=False)
        modules.append(f"{folder.name}={folder}")
    return modules


async def eager(run: Run, engine: Engine) -> None:
    for clients in run.sizes.clients[:2]:
        await report_decoding(run, engine, clients, "without CUDA graphs")


async def drafts(run: Run, engine: Engine) -> None:
    """Time the two ends of speculation: sampled answers that repeat nothing, and answers that repeat one token."""
    one_token = DEFAULT_SAMPLING | {"logit_bias": {70: 100}}
    for clients in run.sizes.clients[:2]:
        name = f"Decode, {clients} at once"
        prompt_lengths = [run.sizes.context_tokens] * clients
        if not has_room(engine, name, prompt_lengths):
            continue
        for variant, settings in ("nothing to draft", {"temperature": 2}), ("every draft right", one_token):
            async with decoding(engine, prompt_lengths, settings) as generations:
                decoded = await measure_decoding(engine, generations, run.sizes.seconds / 4)
            print(
                f"{name}, {variant}: {decoded.rate:.0f} tokens/s, {decoded.shard.overlapped_share:.0%} of steps "
                f"overlapped{run.compare_speed(name, decoded.rate, is_default=False)}"
            )


def kernels(run: Run) -> None:
    from bench.gpu_kernels import time_kernels

    figures = run.figures()
    for timing in time_kernels(run.device, run.sizes.clients, run.sizes.prompt_tokens):
        bandwidth = timing.bytes_moved / timing.seconds / figures["bandwidth"]
        product_rate = timing.flops / timing.seconds / figures["product rate"]
        print(
            f"{timing.name}: {1e6 * timing.seconds:.0f} µs a layer, {bandwidth:.0%} of the bandwidth, "
            f"{product_rate:.0%} of the product rate"
        )


def transformers(run: Run) -> None:
    import torch
    from transformers import logging

    from tests.support.oracle import Oracle

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    sizes = run.sizes
    oracle = Oracle(run.folder, torch.bfloat16)
    their_model = oracle.model.to(run.device)

    def token_times(prompt: InputPrompt, tokens: int) -> list[float]:
        started = time.perf_counter()
        clock = TokenClock()
        inputs = {name: value.to(run.device) for name, value in oracle.inputs(prompt).items()}
        lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        their_model.generate(**inputs, **lengths, **DEFAULT_SAMPLING, do_sample=True, streamer=clock)
        return [moment - started for moment in clock.times]

    def rounds(prompt: InputPrompt, tokens: int) -> list[list[float]]:
        token_times(prompt, min(tokens, 2))  # which warms up
        return [token_times(prompt, tokens) for _ in range(ROUNDS)]

    runs = rounds(new_text(sizes.context_tokens), sizes.answer_tokens)
    rate = median(decode_rate(times, sizes.answer_tokens) for times in runs)
    comparison = run.compare_speed("Decode, 1 at once", rate, is_default=False)
    print(f"Decode, 1 at once, transformers: {rate:.0f} tokens/s{comparison}")
    prompts = {
        f"Prefill, a photo of {sizes.photo}": chat(picture(0, *sizes.photo), "Describe this picture."),
        f"Prefill, {sizes.prompt_tokens} tokens": new_text(sizes.prompt_tokens),
    }
    for name, prompt in prompts.items():
        seconds = median(times[0] for times in rounds(prompt, 1))
        print(f"{name}, transformers: {1e3 * seconds:.0f} ms{run.compare_speed(name, 1 / seconds, is_default=False)}")


WITHOUT_ENGINE = {part.__name__: part for part in (setup, kernels, transformers)}
WITH_ENGINE = {part.__name__: part for part in (decode, prefill, traffic, sampling, profile, adapters, eager, drafts)}
WITH_ENGINE |= {"int8": quantized, "int4": quantized}
ENGINE_OPTIONS: dict[str, dict[str, Any]] = {
    "int8": {"as_on_a_gpu": True, "quantize": "int8"},
    "int4": {"as_on_a_gpu": True, "quantize": "int4"},
    "adapters": {"as_on_a_gpu": True, "quantize": "int4"},
    "eager": {"enforce_eager": True},
    "drafts": {"as_on_a_gpu": True, "speculate": Options().speculate},
}


async def run_on_one_engine(run: Run, names: list[str]) -> bool:
    """Return whether all the parts succeeded. After a crash, the supervisor gives the next one a new shard."""
    # A random model soon loops, and drafts would then hide the speed of its steps.
    options: dict[str, Any] = {"speculate": 0} | ENGINE_OPTIONS.get(names[0], {"as_on_a_gpu": True})
    if "adapters" in names:
        options["lora_modules"] = write_adapters(run)
    have_succeeded = True
    started = time.perf_counter()
    with gpu_profile.profilable_shards():
        async with running(run.folder, run.device, spawned=run.shards, **options) as engine:
            info = engine.info
            seconds = time.perf_counter() - started
            print(
                f"Started in {seconds:.0f} s, with a KV cache of {info.pages * info.page_size} tokens: {info.kernels}"
            )
            for name in names:
                try:
                    await WITH_ENGINE[name](run, engine)
                except Exception:
                    traceback.print_exc()
                    print(f"FAILED  {name}")
                    have_succeeded = False
    return have_succeeded


def main() -> None:
    device, folder, *names = sys.argv[1:]
    run = Run(device, Path(folder))
    if names[0] in WITHOUT_ENGINE:
        WITHOUT_ENGINE[names[0]](run)
    elif not asyncio.run(run_on_one_engine(run, names)):
        sys.exit(1)


if __name__ == "__main__":
    main()
