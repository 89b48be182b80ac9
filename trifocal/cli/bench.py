"""`trifocal bench`: a load test of any OpenAI-style server, with a run for each number of clients."""

import argparse
import asyncio
import json
import random
import re
import sys
from dataclasses import asdict, dataclass, field, fields
from statistics import mean
from typing import TYPE_CHECKING, Any

import numpy as np

from trifocal.cli.flags import LOG_LEVEL, Command, Flag
from trifocal_router.options import OptionError, Options

if TYPE_CHECKING:
    from trifocal.cli.load_generator import Answer


def _column(title: str) -> Any:
    return field(metadata={"title": title})


@dataclass(frozen=True)
class _RunSummary:
    """One line of the output. The fields' names are its keys in JSON, and the counts of tokens are means."""

    clients: float = _column("clients")
    prompt_tokens: float = _column("in")
    cached_tokens: float = _column("cached")
    output_tokens: float = _column("out")
    requests_per_second: float = _column("requests/s")
    tokens_per_second: float = _column("tokens/s")
    first_token_ms_p50: float = _column("first p50")
    first_token_ms_p99: float = _column("first p99")
    gap_ms_p50: float = _column("gap p50")
    gap_ms_p99: float = _column("gap p99")
    gap_ms_max: float = _column("gap max")

    def line(self, as_json: bool) -> str:
        rounded = {name: float(f"{figure:.4g}") for name, figure in asdict(self).items()}
        if as_json:
            return json.dumps(rounded)
        return " ".join(f"{figure:>10g}" for figure in rounded.values())


def _summarize(clients: int, answers: "list[Answer]", seconds: float) -> _RunSummary:
    output_tokens = mean(answer.output_tokens for answer in answers)
    requests_per_second = len(answers) / seconds
    first_token_ms = [1000 * answer.first_token_seconds for answer in answers]
    gap_ms = [1000 * gap for answer in answers for gap in answer.gaps] or [0.0]
    return _RunSummary(
        clients=clients,
        prompt_tokens=mean(answer.prompt_tokens for answer in answers),
        cached_tokens=mean(answer.cached_tokens for answer in answers),
        output_tokens=output_tokens,
        requests_per_second=requests_per_second,
        tokens_per_second=requests_per_second * output_tokens,
        first_token_ms_p50=float(np.percentile(first_token_ms, 50)),
        first_token_ms_p99=float(np.percentile(first_token_ms, 99)),
        gap_ms_p50=float(np.percentile(gap_ms, 50)),
        gap_ms_p99=float(np.percentile(gap_ms, 99)),
        gap_ms_max=max(gap_ms),
    )


async def _sweep(arguments: argparse.Namespace, client_counts: list[int], image_size: tuple[int, int] | None) -> None:
    # Imported here, so that a server does not wait for an HTTP client's imports.
    from trifocal.cli.load_generator import connect, elapsed_seconds, new_question

    rng = random.Random()
    async with connect(arguments.url, arguments.model, arguments.api_key) as client:
        await client.ask([new_question(rng, 8)], 2)  # a warm-up
        if not arguments.json_output:
            print(*(f"{column.metadata['title']:>10}" for column in fields(_RunSummary)), " (times in ms)")
        for clients in client_counts:
            request_count = clients * arguments.requests
            questions = [new_question(rng, arguments.prompt_tokens, image_size) for _ in range(request_count)]
            answers = await client.ask_all(questions, arguments.output_tokens, clients)
            summary = _summarize(clients, answers, elapsed_seconds(answers))
            print(summary.line(arguments.json_output), flush=True)
            if summary.output_tokens != arguments.output_tokens:
                print("Answers ended early: this server does not honour `ignore_eos`.", file=sys.stderr)


def _client_counts(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9]\d*(, ?[1-9]\d*)*", text):
        raise OptionError(f"--clients must be positive numbers with commas, not {text!r}")
    return [int(count) for count in text.split(",")]


def _image_size(text: str) -> tuple[int, int]:
    size = re.fullmatch(r"(?P<width>[1-9]\d{0,3})[x×](?P<height>[1-9]\d{0,3})", text)  # noqa: RUF001
    if not size:
        raise OptionError(f"--image must be like 1024x768, not {text!r}")
    return int(size["width"]), int(size["height"])


def _run(options: Options, arguments: argparse.Namespace) -> None:
    client_counts = _client_counts(arguments.clients)
    image_size = _image_size(arguments.image) if arguments.image else None
    if min(arguments.requests, arguments.prompt_tokens, arguments.output_tokens) < 1:
        raise OptionError("--requests, --prompt-tokens and --output-tokens must be at least 1")
    asyncio.run(_sweep(arguments, client_counts, image_size))


BENCH = Command(
    "bench",
    "Measure any OpenAI-style server under load.",
    [
        Flag("url", "The server's address.", default="http://127.0.0.1:3000", is_positional=True),
        Flag("model", "The name to send.", default_help="the server's first"),
        Flag("api_key", "The bearer token, if the server needs one."),
        Flag("clients", "The numbers of clients, with a run for each.", default="1,4,16", metavar="N,..."),
        Flag("requests", "The requests from each client.", int, default=2, metavar="N"),
        Flag("prompt_tokens", "The tokens in a prompt, before the chat template.", int, default=128, metavar="N"),
        Flag("output_tokens", "The tokens in an answer.", int, default=128, metavar="N"),
        Flag("image", "Give each request a new JPEG of this size, such as `1024x768`.", metavar="WIDTHxHEIGHT"),
        Flag("json_output", "Print a line of JSON for each run.", bool, default=False),
        LOG_LEVEL,
    ],
    _run,
)
