"""Memory and speed of quantised checkpoints beside the 16-bit one, with random weights at Qwen2-VL-2B's size.

As in published checkpoints, only the decoder's layers are quantised. The head and the vision tower have 16 bits.
"""

import asyncio
import json
import math
import random
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from bench import limits
from bench.figures import report, report_ratio, rotated
from bench.sides import Side
from bench.workload import NO_DRAFTS, QWEN2_VL_2B, Json
from tests.support import twins
from trifocal.cli.load_generator import Answer, connect, new_question

GROUP = 128
DEVIATION = 0.02
PROMPT_WORDS = 100  # the twin's tokenizer makes several tokens of each
COMMAND = (
    f"{sys.executable} -m trifocal serve --model-id {{model}} --port {{port}} --disable-grammar-support {NO_DRAFTS}"
)
QUANTIZED_LAYER = re.compile(r"(model\.layers\.\d+\..*_proj)\.weight")
SMALL_TOWER = {"depth": 1, "embed_dim": 160, "num_heads": 2, "hidden_size": QWEN2_VL_2B["hidden_size"]}
ONE_LAYER = QWEN2_VL_2B | {"num_hidden_layers": 1, "vocab_size": 1024, "vision_config": SMALL_TOWER}


def _words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def _floats(outputs: int, inputs: int) -> dict[str, Tensor]:
    return {"weight": (torch.randn(outputs, inputs) * DEVIATION).bfloat16()}


def _awq(outputs: int, inputs: int) -> dict[str, Tensor]:
    scales = torch.full((inputs // GROUP, outputs), DEVIATION / 6).half()
    return {"qweight": _words(inputs, outputs // 8), "qzeros": _words(inputs // GROUP, outputs // 8), "scales": scales}


def _gptq(outputs: int, inputs: int) -> dict[str, Tensor]:
    scales = torch.full((inputs // GROUP, outputs), DEVIATION / 100).half()
    return {"qweight": _words(inputs // 4, outputs), "qzeros": _words(inputs // GROUP, outputs // 4), "scales": scales}


def _fp8(outputs: int, inputs: int) -> dict[str, Tensor]:
    codes = (torch.randn(outputs, inputs) * 100).clamp_(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": torch.full((outputs // GROUP, inputs // GROUP), DEVIATION / 100)}


class Format(NamedTuple):
    name: str
    layer_tensors: Callable[[int, int], dict[str, Tensor]]
    config: Json | None


PLAIN = Format("16-bit", _floats, None)
FORMATS = [
    PLAIN,
    Format("AWQ, 4 bits", _awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}),
    Format("GPTQ, 8 bits", _gptq, {"quant_method": "gptq", "bits": 8, "group_size": GROUP}),
    Format("Block FP8", _fp8, {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}),
]


@dataclass
class Figures:
    """What is measured of one format. The lists have a value for each round."""

    peak_bytes: int  # of the shard, until it is ready
    resident_bytes: int  # and then
    decode_rates: list[float] = field(default_factory=list)
    prefill_rates: list[float] = field(default_factory=list)


def run(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "log"), "w") as log, ExitStack() as stack:
        sides = []
        figures = {}
        for index, format in enumerate(FORMATS):
            small = _write_checkpoint(Path(scratch, f"small-{index}"), format, ONE_LAYER)
            with Side(format.name, COMMAND, small).started(log):
                pass  # which fills the cache of compiled code, so that no compiler's memory is counted
            folder = _write_checkpoint(Path(scratch, str(index)), format, QWEN2_VL_2B)
            side = Side(format.name, COMMAND, folder)
            stack.enter_context(side.started(log))
            sides.append(side)
            figures[side.name] = Figures(*side.largest_process_bytes())
        layer_bytes = _layer_bytes(Path(scratch, "0"))

        for number in range(rounds):
            for side in rotated(sides, number):
                answer = _ask(side, words=4, tokens=32)
                figures[side.name].decode_rates.append(answer.decode_rate)
            for side in rotated(sides, number):
                answer = _ask(side, PROMPT_WORDS, tokens=1)
                figures[side.name].prefill_rates.append(answer.prompt_tokens / answer.first_token_seconds)
        print(f"{limits.bandwidth() / 1e9:.3g} GB/s read. The last prompt had {answer.prompt_tokens} tokens.")

    for name, own in figures.items():
        _report(name, own, figures[PLAIN.name], layer_bytes)


def _write_checkpoint(folder: Path, format: Format, sizes: Json) -> Path:
    folder.mkdir()
    twins.write_qwen2_vl_settings(folder, **sizes)
    generator = torch.manual_seed(0)
    tensors = {}
    for name, shape in _stored_shapes(folder).items():
        if layer := QUANTIZED_LAYER.fullmatch(name):
            tensors |= {f"{layer[1]}.{part}": tensor for part, tensor in format.layer_tensors(*shape).items()}
        else:
            tensors[name] = twins.random_weight(name, shape, DEVIATION, generator)
    save_file(tensors, folder / "model.safetensors")
    if format.config:
        config = json.loads((folder / "config.json").read_text())
        twins.write_json(folder, "config.json", config | {"quantization_config": format.config})
    return folder


def _stored_shapes(folder: Path) -> dict[str, torch.Size]:
    return {twins.qwen_hub_name(name): shape for name, shape in twins.weight_shapes(folder).items()}


def _layer_bytes(folder: Path) -> int:
    """Return the size in 16 bits of the layers that are quantised."""
    return sum(
        2 * math.prod(shape) for name, shape in _stored_shapes(folder).items() if QUANTIZED_LAYER.fullmatch(name)
    )


def _ask(side: Side, words: int, tokens: int) -> Answer:
    async def warm_up_and_ask() -> Answer:
        async with connect(side.url) as client:
            await client.ask([new_question(random.Random(), 1)], 2)
            return await client.ask([new_question(random.Random(), words)], tokens)

    with side.turn():
        return asyncio.run(warm_up_and_ask())


def _report(name: str, own: Figures, plain: Figures, layer_bytes: int) -> None:
    print(name)
    report("  resident in the shard", [own.resident_bytes / 1e9], "GB")
    report("  peak while loading (target 1.3)", [own.peak_bytes / own.resident_bytes], "x")
    report("  one client", own.decode_rates, "tokens/s")
    report("  prefill", own.prefill_rates, "tokens/s")
    if own is not plain:
        saved_bytes = plain.resident_bytes - own.resident_bytes
        report(
            "  quantised layers, of their 16-bit memory (4 bits: target 30)",
            [100 - 100 * saved_bytes / layer_bytes],
            "%",
        )
        report_ratio("  decoding beside 16 bits (4 bits: target 1.8)", own.decode_rates, plain.decode_rates)
        report_ratio("  time of prefill beside 16 bits (4 bits: target 1.2)", plain.prefill_rates, own.prefill_rates)
