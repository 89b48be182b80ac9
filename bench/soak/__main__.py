"""`make soak`: mixed traffic, bad requests, disconnects and shard kills. Exits with 1 if any of it did harm."""

import argparse
import asyncio
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import httpx

from bench.soak.report import report
from bench.soak.run import CLIENTS, Soak
from bench.workload import twin_folder
from tests.support.servers import Server, serving

# Small caches, so that they fill early and requests are preempted.
FLAGS = "--max-batch-total-tokens=1280", "--image-cache-mb=4", f"--max-pixels={512**2}", "--shard-timeout=10"


async def soak_server(server: Server, log: Path, seconds: float, seed: int) -> bool:
    # The server closes a connection that has been idle for five seconds, which would lose a request sent just then.
    async with httpx.AsyncClient(base_url=server.url, timeout=None, limits=httpx.Limits(keepalive_expiry=1)) as http:
        soak = Soak(server, http, seconds, seed)
        await soak.record_expected_answers()
        print(f"The undisturbed run had {len(soak.expected)} different requests. Now with {CLIENTS} clients:\n")
        await soak.run()
        print()
        return report(soak, log)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench.soak", description=__doc__, epilog="Other flags go to the server.", allow_abbrev=False
    )
    parser.add_argument("--minutes", type=float, default=10, help="default: 10, after a tenth as long undisturbed")
    parser.add_argument("--model", help="a hub id or a folder; default: the Qwen2-VL twin")
    parser.add_argument("--seed", type=int, default=0, help="of the traffic")
    arguments, flags = parser.parse_known_args()

    with tempfile.NamedTemporaryFile(suffix=".log", delete=False) as log_file, ExitStack() as stack:
        model = arguments.model or stack.enter_context(twin_folder())
        log = Path(log_file.name)
        print(f"The server's log is {log}, and is kept if the soak fails.", flush=True)
        with serving(model, *FLAGS, *flags, stderr=log_file) as server:
            has_passed = asyncio.run(soak_server(server, log, 60 * arguments.minutes, arguments.seed))
    if not has_passed:
        sys.exit("The soak failed.")
    log.unlink()


if __name__ == "__main__":
    main()
