"""What must not grow: memory with the requests served, and the router's cost with its queue."""

import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx

from bench.figures import report, report_ratio
from bench.workload import chat_body, message, new_photo
from tests.support import twins
from tests.support.servers import serving

REQUESTS, BLOCK = 2000, 250


def twin_server(folder, *flags):
    """The Qwen2-VL twin, on which the server's own costs are not lost beside the model's."""
    return serving(twins.write_qwen2_vl(Path(folder)), *flags, stderr=subprocess.DEVNULL)


def memory(rounds):
    def ask(number):
        photo = new_photo(300 + number % 7 * 40, 200 + number % 5 * 50)
        server.http.post("/v1/chat/completions", json=chat_body([message(photo, "What?")], 8)).raise_for_status()

    flags = "--max-batch-total-tokens=16384", "--image-cache-mb=32"  # so that the caches fill early in the run
    with (
        tempfile.TemporaryDirectory() as folder,
        twin_server(folder, *flags) as server,
        ThreadPoolExecutor(8) as clients,
    ):
        for start in range(0, REQUESTS, BLOCK):
            list(clients.map(ask, range(start, start + BLOCK)))
            router, shard = (process.memory_info().rss >> 20 for process in (server.router, server.shard))
            print(f"After {start + BLOCK:4} different images: router {router} MiB, shard {shard} MiB", flush=True)
        print(f"Pages in use: {server.pages_in_use()}")


def router_cost(rounds):
    costs = {100: [], 1000: []}
    flags = "--max-batch-total-tokens=4096", "--max-concurrent-requests=2000"
    with tempfile.TemporaryDirectory() as folder, twin_server(folder, *flags) as server:
        for _ in range(rounds):
            for waiting, values in costs.items():
                values.append(1e6 * _seconds_per_step(server, waiting))
    for waiting, values in costs.items():
        report(f"Router's CPU time per step with {waiting} waiting", values, "us")
    report_ratio("  1000 over 100", costs[1000], costs[100])


def _seconds_per_step(server, waiting):
    """One stream runs, and the rest wait because the cache has no room for their prompts beside it."""
    body = chat_body([message("1" * 2100)], 1900, stream=True)
    server.shard.suspend()
    with ExitStack() as streams, httpx.Client(base_url=server.url, limits=httpx.Limits(max_connections=None)) as http:
        running, *_ = [
            streams.enter_context(http.stream("POST", "/v1/chat/completions", json=body)) for _ in range(1 + waiting)
        ]
        server.shard.resume()
        tokens = (line for line in running.iter_lines() if line)
        next(tokens)
        steps, cpu = server.shard_health().progress, sum(server.router.cpu_times()[:2])
        for _ in range(1500):
            next(tokens)
        cost = (sum(server.router.cpu_times()[:2]) - cpu) / (server.shard_health().progress - steps)
    assert server.pages_in_use() == 0
    return cost
