"""The speed of a random-weight model of Qwen2-VL-2B's size, beside transformers and beside the device's own limits."""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import transformers

from bench.versus_transformers import Clock
from tests.support import twins
from tests.support.engines import greedy, running, together
from tests.support.oracle import Oracle
from tests.support.pictures import picture
from trifocal_router.request import RawPrompt

QWEN2_VL_2B = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": {"depth": 32, "embed_dim": 1280, "num_heads": 16, "mlp_ratio": 4, "hidden_size": 1536},
}
ROUNDS = 3


def text_prompt(tokens, seed):
    return RawPrompt(f"{seed:04}" + "1" * (tokens - 4))  # a digit is a token, and the first four defeat the cache


def photo_prompt(seed):
    return RawPrompt("<|vision_start|><|image_pad|><|vision_end|>1", [picture(seed, 784, 588)])


def device_seconds(device, work):
    times = []
    for _ in range(10):
        started = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)


def limits(device, side):
    """Bytes read a second, and the FLOP/s of a large matrix product."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    memory, matrix = torch.ones(16 * side * side, device=device), torch.randn(side, side, dtype=dtype, device=device)
    return memory.nbytes / device_seconds(device, memory.sum), 2 * side**3 / device_seconds(
        device, lambda: matrix @ matrix
    )


async def ours(folder, device, prompt_tokens, new_tokens):
    async def times(prompt, tokens):
        started = time.perf_counter()
        return [
            time.perf_counter() - started async for _ in await engine.start(greedy(prompt, tokens, ignore_eos=True))
        ]

    async def crowd(seed):
        started = time.perf_counter()
        await together(
            engine, [greedy(text_prompt(32, 100 * seed + n), new_tokens, ignore_eos=True) for n in range(32)]
        )
        return 32 * new_tokens / (time.perf_counter() - started)

    async with running(folder, device, as_on_a_gpu=True) as engine:
        rounds = []
        for seed in range(1, 2 + ROUNDS):
            decoding = await times(text_prompt(32, seed), new_tokens)
            (prefill,), (photo,) = (
                await times(text_prompt(prompt_tokens, 50 + seed), 1),
                await times(photo_prompt(seed), 1),
            )
            rounds.append(((new_tokens - 1) / (decoding[-1] - decoding[0]), prefill, photo, await crowd(seed)))
        return engine.info, [median(values) for values in zip(*rounds[1:], strict=True)]


def theirs(folder, device, prompt_tokens, new_tokens):
    oracle = Oracle(folder, torch.bfloat16)
    model = oracle.model.to(device)

    def times(prompt, tokens):
        started, clock = time.perf_counter(), Clock()
        inputs = {name: value.to(device) for name, value in oracle.inputs(prompt).items()}
        model.generate(**inputs, do_sample=False, max_new_tokens=tokens, min_new_tokens=tokens, streamer=clock)
        return [moment - started for moment in clock.times]

    rounds = []
    for seed in range(1 + ROUNDS):
        decoding = times(text_prompt(32, seed), new_tokens)
        rate = (new_tokens - 1) / (decoding[-1] - decoding[0])
        rounds.append((rate, *times(text_prompt(prompt_tokens, seed), 1), *times(photo_prompt(seed), 1)))
    return model.config.text_config, [median(values) for values in zip(*rounds[1:], strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda", help="cpu runs at a toy size")
    device = parser.parse_args().device
    transformers.logging.set_verbosity_error()
    sizes, side, prompt_tokens, new_tokens = (QWEN2_VL_2B, 8192, 4096, 256) if device == "cuda" else ({}, 512, 256, 16)
    with tempfile.TemporaryDirectory() as name:
        folder = twins.write_qwen2_vl(Path(name), deviation=0.02, **sizes)
        info, (rate, prefill, photo, crowd) = asyncio.run(ours(folder, device, prompt_tokens, new_tokens))
        config, (their_rate, their_prefill, their_photo) = theirs(folder, device, prompt_tokens, new_tokens)
    bandwidth, flops = limits(device, side)

    # A step reads the layers and the head once. A prompt's tokens pass the layers, and each attends to those before it.
    table_bytes = 2 * config.vocab_size * config.hidden_size
    layer_bytes = info.decoder_bytes - table_bytes * (1 if sizes else 2)
    read = rate * (layer_bytes + table_bytes)
    computed = (
        prompt_tokens * (layer_bytes + 2 * prompt_tokens * config.hidden_size * config.num_hidden_layers) / prefill
    )
    print(f"\n{torch.cuda.get_device_name() if device == 'cuda' else 'CPU, toy size'}; {info.kernels}")
    print(f"Limits: {bandwidth / 1e9:.0f} GB/s read, {flops / 1e12:.3g} TFLOP/s in a large product")
    print(f"Decode, one client: {rate:.0f} tokens/s (transformers {their_rate:.0f}); ", end="")
    print(f"{read / bandwidth:.0%} of the bandwidth")
    print(f"Decode, 32 clients: {crowd:.0f} tokens/s")
    print(f"Prefill, {prompt_tokens} tokens: {1e3 * prefill:.0f} ms (transformers {1e3 * their_prefill:.0f}); ", end="")
    print(f"{computed / flops:.0%} of the product rate")
    print(f"First token for a 784x588 photo: {1e3 * photo:.0f} ms (transformers {1e3 * their_photo:.0f})")
    print("Targets on an H100: 60% of the bandwidth, and 50% of the product rate.")


if __name__ == "__main__":
    main()
