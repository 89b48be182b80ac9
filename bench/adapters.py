"""What adapters cost: SmolVLM on a server with none, beside one that has nine, whose weights are random."""

import asyncio
import random
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText

from bench.figures import report, report_ratio, rotated
from bench.workload import QUESTION, TEMPLATE_TOKENS, Json, message, new_photo, smolvlm_server
from tests.support.servers import Server
from trifocal.cli.load_generator import Answer, connect, elapsed_seconds, new_question
from trifocal_models.loading.hub import find_checkpoint
from trifocal_router.options import CPU_MODEL

_DECODER_LAYERS = r".*text_model.*_proj"
_ALL_LAYERS = r".*(_proj|fc1|fc2|modality_projection\.proj)"
_LONGEST_EDGE = 512
_CLIENTS = 16
_ANSWER_TOKENS = 128
_PROMPT_TOKENS = 1000
_RNG = random.Random(0)


class _Side(NamedTuple):
    name: str
    server: Server
    models: list[str]  # which the clients ask for in turn


def run(rounds: int) -> None:
    rank_16 = [f"rank-16-{number}" for number in range(4)]
    rank_64 = [f"rank-64-{number}" for number in range(4)]
    configs = {name: _config(16, _DECODER_LAYERS) for name in rank_16}
    configs |= {name: _config(64, _DECODER_LAYERS) for name in rank_64}
    configs["with-tower"] = _config(16, _ALL_LAYERS)

    with tempfile.TemporaryDirectory() as folder:
        modules = [f"{name}={_write_adapter(Path(folder, name), config)}" for name, config in configs.items()]
        with (
            smolvlm_server(_LONGEST_EDGE) as plain,
            smolvlm_server(_LONGEST_EDGE, "--lora-modules", *modules) as adapted,
        ):
            bases = [_Side("no adapters loaded", plain, [CPU_MODEL]), _Side("the base", adapted, [CPU_MODEL])]
            in_decoder = [_Side("rank 16", adapted, rank_16), _Side("rank 64", adapted, rank_64)]
            with_tower = [_Side("rank 16, on the tower too", adapted, ["with-tower"])]
            _check_answers(bases, in_decoder + with_tower)

            crowd = (
                f"{_CLIENTS} clients on four adapters, 32 tokens in and {_ANSWER_TOKENS} out (target 0.8 at rank 16)"
            )
            _compare(crowd, "tokens/s", _crowd, bases + in_decoder, rounds)
            _compare("One client", "tokens/s", _one_client, bases + in_decoder, rounds)
            _compare(f"A prompt of {_PROMPT_TOKENS} tokens", "tokens/s", _prompt, bases + in_decoder, rounds)
            _compare("New photos, to the first token", "photos/s", _photo, bases + with_tower, rounds)


def _config(rank: int, layers: str) -> LoraConfig:
    return LoraConfig(r=rank, lora_alpha=rank, target_modules=layers, init_lora_weights=False)


def _write_adapter(folder: Path, config: LoraConfig) -> Path:
    model = AutoModelForImageTextToText.from_pretrained(find_checkpoint(CPU_MODEL).folder, dtype=torch.bfloat16)
    get_peft_model(model, config).save_pretrained(folder)
    return folder


def _check_answers(bases: list[_Side], others: list[_Side]) -> None:
    """Make sure that the adapters are applied, and only when asked for. The routers also learn their pace."""
    question = message(new_photo(), QUESTION)
    plain, base, *adapted = (_ask_at_once(side, [question], 32)[0].text for side in bases + others)
    assert base == plain and plain not in adapted


def _compare(title: str, unit: str, work: Callable[[_Side], float], sides: list[_Side], rounds: int) -> None:
    """Print each side's speed, and its share of the first side's."""
    speeds: dict[str, list[float]] = {side.name: [] for side in sides}
    for turn in range(rounds):
        for side in rotated(sides, turn):
            speeds[side.name].append(work(side))
    print(title)
    first, *others = speeds
    report(f"  {first}", speeds[first], unit)
    for name in others:
        report(f"  {name}", speeds[name], unit)
        report_ratio("    its share of the first", speeds[name], speeds[first])


def _crowd(side: _Side) -> float:
    answers = _ask_at_once(side, [_new_prompt(32) for _ in range(_CLIENTS)], _ANSWER_TOKENS)
    return sum(answer.output_tokens for answer in answers) / elapsed_seconds(answers)


def _one_client(side: _Side) -> float:
    (answer,) = _ask_at_once(side, [_new_prompt(32)], _ANSWER_TOKENS)
    return (answer.output_tokens - 1) / (answer.arrivals[-1] - answer.arrivals[0])


def _prompt(side: _Side) -> float:
    (answer,) = _ask_at_once(side, [_new_prompt(_PROMPT_TOKENS)], 1)
    return answer.prompt_tokens / answer.first_token_seconds


def _photo(side: _Side) -> float:
    (answer,) = _ask_at_once(side, [message(new_photo(), QUESTION)], 1)
    return 1 / answer.first_token_seconds


def _new_prompt(tokens: int) -> Json:
    return new_question(_RNG, tokens - TEMPLATE_TOKENS)


def _ask_at_once(side: _Side, questions: Sequence[Json], tokens: int) -> list[Answer]:
    async def ask_all() -> list[Answer]:
        async with connect(side.server.url, model=side.models[0]) as client:
            clients = cycle([replace(client, model=model) for model in side.models])
            return await asyncio.gather(*(next(clients).ask([question], tokens) for question in questions))

    return asyncio.run(ask_all())
