"""What must not grow: memory with the requests served, and the router's cost with its queue."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx

from bench.figures import report, report_ratio
from bench.workload import CHAT_ROUTE, chat_body, cpu_seconds, message, new_photo, twin_server
from tests.support.servers import Server

REQUESTS = 2000
REQUESTS_PER_READING = 250


def memory(rounds: int) -> None:
    """Print resident memory along one run of requests that each have a new image."""
    flags = "--max-batch-total-tokens=16384", "--image-cache-mb=32"  # so that the caches fill early in the run
    with twin_server(*flags) as server, ThreadPoolExecutor(8) as clients:

        def ask(number: int) -> None:
            photo = new_photo(300 + number % 7 * 40, 200 + number % 5 * 50)
            server.http.post(CHAT_ROUTE, json=chat_body([message(photo, "What?")], 8)).raise_for_status()

        for start in range(0, REQUESTS, REQUESTS_PER_READING):
            end = start + REQUESTS_PER_READING
            list(clients.map(ask, range(start, end)))
            router = server.router.memory_info().rss >> 20
            shard = server.shard.memory_info().rss >> 20
            print(f"After {end:4} different images: router {router} MiB, shard {shard} MiB", flush=True)
        print(f"Pages in use: {server.pages_in_use()}")


def router_cost(rounds: int) -> None:
    """Print the router's CPU time for a step, with a short queue and with a long one."""
    microseconds: dict[int, list[float]] = {100: [], 1000: []}
    with twin_server("--max-batch-total-tokens=4096", "--max-concurrent-requests=2000") as server:
        for _ in range(rounds):
            for waiting, values in microseconds.items():
                values.append(1e6 * _seconds_per_step(server, waiting))
    for waiting, values in microseconds.items():
        report(f"Router's CPU time per step with {waiting} waiting", values, "us")
    report_ratio("  1000 over 100", microseconds[1000], microseconds[100])


def _seconds_per_step(server: Server, waiting: int) -> float:
    """One stream runs, and the rest wait because the cache has no room for their prompts beside it."""
    body = chat_body([message("1" * 2100)], 1900, stream=True)
    server.shard.suspend()
    with ExitStack() as streams, httpx.Client(base_url=server.url, limits=httpx.Limits(max_connections=None)) as http:
        running = streams.enter_context(http.stream("POST", CHAT_ROUTE, json=body))
        for _ in range(waiting):
            streams.enter_context(http.stream("POST", CHAT_ROUTE, json=body))
        server.shard.resume()

        tokens = (line for line in running.iter_lines() if line)
        next(tokens)
        steps_before = server.shard_health().steps
        cpu_before = cpu_seconds(server.router)
        for _ in range(1500):
            next(tokens)
        cpu = cpu_seconds(server.router) - cpu_before
        steps = server.shard_health().steps - steps_before
    assert server.pages_in_use() == 0
    return cpu / steps
