"""`trifocal bench`: what a server gives at each number of clients."""

import argparse
import asyncio
import json
import random
import re
import sys
from statistics import mean

import numpy as np

from trifocal_router.options import OptionError

_COLUMNS = {
    "clients": "clients",
    "prompt_tokens": "in",
    "cached_tokens": "cached",
    "output_tokens": "out",
    "requests_per_second": "requests/s",
    "tokens_per_second": "tokens/s",
    "first_token_ms_p50": "first p50",
    "first_token_ms_p99": "first p99",
    "gap_ms_p50": "gap p50",
    "gap_ms_p99": "gap p99",
    "gap_ms_max": "gap max",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:3000", help="Default: http://127.0.0.1:3000.")
    parser.add_argument("--model", help="The name to send. Default: the server's first.")
    parser.add_argument("--api-key", help="The bearer token, if the server needs one.")
    parser.add_argument("--clients", default="1,4,16", metavar="N,...", help="A run for each. Default: 1,4,16.")
    parser.add_argument("--requests", type=int, default=2, metavar="N", help="From each client. Default: 2.")
    parser.add_argument(
        "--prompt-tokens", type=int, default=128, metavar="N", help="Before the template. Default: 128."
    )
    parser.add_argument("--output-tokens", type=int, default=128, metavar="N", help="Default: 128.")
    parser.add_argument("--image", metavar="WIDTHxHEIGHT", help="Give each request a new JPEG of this size.")
    parser.add_argument("--json-output", action="store_true", help="Print a line of JSON for each run.")


def run_bench(arguments: argparse.Namespace) -> None:
    from trifocal.cli.load_generator import (
        LoadError,  # here, so that a server does not wait for an HTTP client's imports
    )

    if not re.fullmatch(r"[1-9]\d*(, ?[1-9]\d*)*", arguments.clients):
        raise OptionError(f"--clients must be positive numbers with commas, not {arguments.clients!r}")
    if not (size := re.fullmatch(r"([1-9]\d{0,3})[x×]([1-9]\d{0,3})", arguments.image or "")) and arguments.image:  # noqa: RUF001
        raise OptionError(f"--image must be like 1024x768, not {arguments.image!r}")
    if min(arguments.requests, arguments.prompt_tokens, arguments.output_tokens) < 1:
        raise OptionError("--requests, --prompt-tokens and --output-tokens must be at least 1")
    try:
        asyncio.run(_sweep(arguments, (int(size[1]), int(size[2])) if size else None))
    except LoadError as error:
        sys.exit(f"trifocal: {error}")


async def _sweep(arguments: argparse.Namespace, image_size: tuple[int, int] | None) -> None:
    from trifocal.cli.load_generator import connect, new_question, seconds_for

    rng = random.Random()
    async with connect(arguments.url, arguments.model, arguments.api_key) as client:
        await client.ask([new_question(rng, 8)], 2)
        if not arguments.json_output:
            print(*(f"{title:>10}" for title in _COLUMNS.values()), " (times in ms)")
        for clients in map(int, arguments.clients.split(",")):
            questions = [
                new_question(rng, arguments.prompt_tokens, image_size) for _ in range(clients * arguments.requests)
            ]
            answers = await client.ask_all(questions, arguments.output_tokens, clients)
            counts = [mean(getattr(answer, name) for answer in answers) for name in list(_COLUMNS)[1:4]]
            rate = len(answers) / seconds_for(answers)
            firsts = 1000 * np.percentile([answer.first_token_seconds for answer in answers], [50, 99])
            gaps = 1000 * np.percentile([gap for answer in answers for gap in answer.gaps] or [0], [50, 99, 100])
            figures = [float(f"{figure:.4g}") for figure in (clients, *counts, rate, rate * counts[2], *firsts, *gaps)]
            if arguments.json_output:
                print(json.dumps(dict(zip(_COLUMNS, figures, strict=True))), flush=True)
            else:
                print(*(f"{figure:>10g}" for figure in figures), flush=True)
            if counts[2] != arguments.output_tokens:
                print("Answers ended early: this server does not honour `ignore_eos`.", file=sys.stderr)
