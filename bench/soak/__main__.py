"""`make soak`: costly clients beside a bystander, then mixed traffic with shard kills. Exits with 1 on any harm."""

import argparse
import asyncio
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import httpx

from bench.soak.costly_cases import CASES, Target
from bench.soak.costly_llm import LLM_CASES
from bench.soak.costly_run import run_costly_cases, target_of
from bench.soak.report import report
from bench.soak.run import CLIENTS, Soak
from bench.soak.twin import write_twin
from bench.workload import twin_folder
from tests.support.servers import Server, serving

# Small caches, so that they fill early and requests are preempted.
FLAGS = "--max-batch-total-tokens=1280", "--image-cache-mb=4", f"--max-pixels={512**2}", "--shard-timeout=10"
CASE_NAMES = [*CASES, *LLM_CASES]


def costly_part(arguments: argparse.Namespace, flags: Sequence[str], log: IO[bytes]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or str(write_twin(Path(folder)))
        return run_costly_cases(model, arguments.case, flags, log)


def kills_part(arguments: argparse.Namespace, flags: Sequence[str], log: IO[bytes]) -> bool:
    with ExitStack() as stack:
        model = arguments.model or str(stack.enter_context(twin_folder()))
        server = stack.enter_context(serving(model, *FLAGS, *flags, stderr=log))
        return asyncio.run(soak_server(server, target_of(server, model), arguments, Path(log.name)))


async def soak_server(server: Server, target: Target, arguments: argparse.Namespace, log: Path) -> bool:
    async with httpx.AsyncClient(base_url=server.url, timeout=None) as http:
        soak = Soak(server, http, 60 * arguments.minutes, arguments.seed)
        names = [name for name in arguments.case if name in CASES and CASES[name].is_mixed]
        soak.costly_requests = {name: CASES[name].build(target) for name in names}
        await soak.record_expected_answers()
        print(f"The undisturbed run had {len(soak.expected)} different requests.")
        print(f"Now with {CLIENTS} clients, and one more that goes round {len(names)} costly cases:\n")
        await soak.run()
        print()
        return report(soak, log)


PARTS = {"costly": costly_part, "kills": kills_part}


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    """Return the soak's own arguments, and the flags for the server."""
    parser = argparse.ArgumentParser(
        prog="python -m bench.soak", description=__doc__, epilog="Other flags go to the server.", allow_abbrev=False
    )
    parser.add_argument("--only", choices=PARTS, help="the one part to run; default: both")
    parser.add_argument(
        "--case",
        nargs="+",
        action="extend",
        choices=CASE_NAMES,
        metavar="NAME",
        help=f"the costly cases to run; default: {', '.join(CASE_NAMES)}",
    )
    parser.add_argument("--minutes", type=float, default=10, help="of kills; default: 10, after a tenth undisturbed")
    parser.add_argument("--model", help="a hub id or a folder, as from bench.soak.twin; default: Qwen2-VL twins")
    parser.add_argument("--seed", type=int, default=0, help="of the traffic")
    arguments, flags = parser.parse_known_args()
    arguments.case = arguments.case or CASE_NAMES
    return arguments, flags


def main() -> None:
    arguments, flags = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    failed = []
    for name in [arguments.only] if arguments.only else PARTS:
        with tempfile.NamedTemporaryFile(suffix=".log", delete=False) as log:
            print(f"Part `{name}`. The server's log is {log.name}, and is kept if the part fails.")
            if PARTS[name](arguments, flags, log):
                Path(log.name).unlink()
            else:
                failed.append(name)
    if failed:
        sys.exit(f"The soak failed in: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
