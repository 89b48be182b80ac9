"""The parts of `make gpu-bench`. `gpu_check.py` runs each as `python -m bench.gpu_parts PART DEVICE FOLDER`.

A part imports torch or transformers only if it needs them, since they take seconds.
"""

import asyncio
import inspect
import json
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

from bench.figures import TokenClock, decode_rate
from bench.workload import QWEN2_VL_2B
from tests.support.engines import greedy, running, together
from tests.support.pictures import picture
from trifocal_router.engine import Engine
from trifocal_router.params import Params
from trifocal_router.request import RawPrompt, Request

ROUNDS = 3  # after one that warms up
SHORT_PROMPT_TOKENS = 32
SAMPLING = {
    "greedy": {"temperature": 0},
    "top-k and top-p": {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "a repetition penalty": {"temperature": 0, "repetition_penalty": 1.05},
}
_seeds = count(1)


@dataclass(frozen=True)
class Sizes:
    config: dict[str, Any]  # changes to the Qwen2-VL twin's
    matrix_side: int
    prompt_tokens: int
    new_tokens: int
    photos: list[tuple[int, int]]


FULL = Sizes(QWEN2_VL_2B, matrix_side=8192, prompt_tokens=4096, new_tokens=256, photos=[(784, 588), (1920, 1080)])
TOY = Sizes({}, matrix_side=512, prompt_tokens=256, new_tokens=16, photos=[(784, 588)])


@dataclass(frozen=True)
class Setup:
    """Where a part runs, and the folder in which the first parts leave the model and the device's limits."""

    device: str
    folder: Path

    @property
    def sizes(self) -> Sizes:
        return FULL if self.device == "cuda" else TOY

    @property
    def config(self) -> dict[str, Any]:
        return json.loads((self.folder / "config.json").read_text())

    def engine(self, eager: bool = False) -> AbstractAsyncContextManager[Engine]:
        return running(self.folder, self.device, as_on_a_gpu=not eager, enforce_eager=eager)

    def share_of(self, limit: str, value: float) -> str:
        file = self.folder / "limits.json"
        return f"{value / json.loads(file.read_text())[limit]:.0%}" if file.exists() else "an unknown share"


def new_text(tokens: int) -> RawPrompt:
    return RawPrompt(f"{next(_seeds):04}" + "1" * (tokens - 4))  # a digit is a token; the first four defeat the cache


def new_photo(width: int, height: int) -> RawPrompt:
    return RawPrompt("<|vision_start|><|image_pad|><|vision_end|>1", [picture(next(_seeds), width, height)])


async def median_of_rounds(measure: Callable[..., Awaitable[float]], *args: Any, **keywords: Any) -> float:
    await measure(*args, **keywords)
    return median([await measure(*args, **keywords) for _ in range(ROUNDS)])


async def first_token_seconds(engine: Engine, new_prompt: Callable[..., RawPrompt], *size: int) -> float:
    request = greedy(new_prompt(*size), 1)
    started = time.perf_counter()
    generation = await engine.start(request)
    await generation.result()
    return time.perf_counter() - started


async def one_client_rate(engine: Engine, tokens: int) -> float:
    generation = await engine.start(greedy(new_text(SHORT_PROMPT_TOKENS), tokens, ignore_eos=True))
    return decode_rate([time.perf_counter() async for _ in generation], tokens)


async def many_clients_rate(engine: Engine, clients: int, tokens: int, **sampling: Any) -> float:
    params = Params(max_tokens=tokens, ignore_eos=True, **sampling)
    requests = [Request(new_text(SHORT_PROMPT_TOKENS), params) for _ in range(clients)]
    started = time.perf_counter()
    await together(engine, requests)
    return clients * tokens / (time.perf_counter() - started)


def head_and_layer_bytes(engine: Engine, config: dict[str, Any]) -> tuple[int, int]:
    """Return the bytes of the head's weights, and of all the layers'."""
    head = 2 * config["vocab_size"] * config["hidden_size"]
    embeddings = 0 if config["tie_word_embeddings"] else head
    return head, engine.info.decoder_bytes - head - embeddings


def limits(setup: Setup) -> None:
    import torch

    from bench.limits import fastest

    is_gpu = setup.device == "cuda"
    side = setup.sizes.matrix_side
    memory = torch.ones(16 * side * side, device=setup.device)
    matrix = torch.randn(side, side, dtype=torch.bfloat16 if is_gpu else torch.float32, device=setup.device)
    # Reading a value back waits for the device.
    bandwidth = memory.nbytes / fastest(lambda: memory.sum().item(), tries=10)
    product_rate = 2 * side**3 / fastest(lambda: (matrix @ matrix)[0, 0].item(), tries=10)
    (setup.folder / "limits.json").write_text(json.dumps({"bandwidth": bandwidth, "product_rate": product_rate}))
    print(f"{torch.cuda.get_device_name() if is_gpu else 'CPU, toy size'}; torch {torch.__version__}")
    print(f"Limits: {bandwidth / 1e9:.0f} GB/s read, {product_rate / 1e12:.3g} TFLOP/s in a large product")


def model(setup: Setup) -> None:
    from tests.support import twins

    twins.write_qwen2_vl(setup.folder, deviation=0.02, image={"max_pixels": 2048**2}, **setup.sizes.config)


async def decode(setup: Setup) -> None:
    async with setup.engine() as engine:
        print(f"Kernels: {engine.info.kernels}")
        rate = await median_of_rounds(one_client_rate, engine, setup.sizes.new_tokens)
        step_bytes = sum(head_and_layer_bytes(engine, setup.config))  # a step reads each once
        share = setup.share_of("bandwidth", rate * step_bytes)
        print(f"Decode, one client: {rate:.0f} tokens/s, {share} of the bandwidth (target on an H100: 60%)")
        rate = await median_of_rounds(many_clients_rate, engine, 32, setup.sizes.new_tokens, temperature=0)
        print(f"Decode, 32 clients: {rate:.0f} tokens/s")


async def prefill(setup: Setup) -> None:
    tokens = setup.sizes.prompt_tokens
    config = setup.config
    async with setup.engine() as engine:
        seconds = await median_of_rounds(first_token_seconds, engine, new_text, tokens)
        # A token passes the layers, at two operations for a weight of two bytes, and attends to those before it.
        _, layer_flops = head_and_layer_bytes(engine, config)
        attention_flops = 2 * tokens * config["hidden_size"] * config["num_hidden_layers"]
        share = setup.share_of("product_rate", tokens * (layer_flops + attention_flops) / seconds)
        print(f"Prefill, {tokens} tokens: {1e3 * seconds:.0f} ms, {share} of the product rate (target on an H100: 50%)")


async def photo(setup: Setup) -> None:
    async with setup.engine() as engine:
        for width, height in setup.sizes.photos:
            seconds = await median_of_rounds(first_token_seconds, engine, new_photo, width, height)
            print(f"First token for a {width}x{height} photo: {1e3 * seconds:.0f} ms")


async def eager(setup: Setup) -> None:
    async with setup.engine(eager=True) as engine:
        rate = await median_of_rounds(one_client_rate, engine, setup.sizes.new_tokens)
        print(f"Decode, one client, without CUDA graphs: {rate:.0f} tokens/s")


async def sampling(setup: Setup) -> None:
    async with setup.engine() as engine:
        for name, settings in SAMPLING.items():
            rate = await median_of_rounds(many_clients_rate, engine, 64, setup.sizes.new_tokens, **settings)
            print(f"Decode, 64 clients, {name}: {rate:.0f} tokens/s")


def transformers(setup: Setup) -> None:
    import torch
    from transformers import logging

    from tests.support.oracle import Oracle

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    oracle = Oracle(setup.folder, torch.bfloat16)
    their_model = oracle.model.to(setup.device)

    def token_times(prompt: RawPrompt, tokens: int) -> list[float]:
        started = time.perf_counter()
        clock = TokenClock()
        inputs = {name: value.to(setup.device) for name, value in oracle.inputs(prompt).items()}
        their_model.generate(**inputs, do_sample=False, max_new_tokens=tokens, min_new_tokens=tokens, streamer=clock)
        return [moment - started for moment in clock.times]

    def first_token_ms(new_prompt: Callable[..., RawPrompt], *size: int) -> float:
        times = [token_times(new_prompt(*size), 1)[0] for _ in range(1 + ROUNDS)]
        return 1e3 * median(times[1:])

    sizes = setup.sizes
    runs = [token_times(new_text(SHORT_PROMPT_TOKENS), sizes.new_tokens) for _ in range(1 + ROUNDS)]
    rate = median(decode_rate(times, sizes.new_tokens) for times in runs[1:])
    print(f"transformers, decode, one client: {rate:.0f} tokens/s")
    milliseconds = first_token_ms(new_text, sizes.prompt_tokens)
    print(f"transformers, prefill, {sizes.prompt_tokens} tokens: {milliseconds:.0f} ms")
    for width, height in sizes.photos:
        milliseconds = first_token_ms(new_photo, width, height)
        print(f"transformers, first token for a {width}x{height} photo: {milliseconds:.0f} ms")


PARTS = {part.__name__: part for part in (limits, model, decode, prefill, photo, eager, sampling, transformers)}


def main() -> None:
    name, device, folder = sys.argv[1:]
    part = PARTS[name]
    setup = Setup(device, Path(folder))
    if inspect.iscoroutinefunction(part):
        asyncio.run(part(setup))
    else:
        part(setup)


if __name__ == "__main__":
    main()
