"""What tracing costs, with a collector that answers and with one that is dead."""

import os
import subprocess
import time
from contextlib import ExitStack
from statistics import median

import numpy as np

from bench.figures import report, rotated, seconds
from bench.workload import (
    NO_DRAFTS,
    QUESTION,
    ask_at_once,
    cpu_seconds,
    message,
    new_photo,
    smolvlm_server,
    twin_folder,
)
from tests.support.collector import collecting
from tests.support.servers import Server, free_ports, serving

CLIENTS = 16
TOKENS = 64
WAVES = 2  # in a round; a wave is one request from each client
TWIN_WAVES = 8
EXPORT_SECONDS = 6  # a span waits up to five to be sent
OFF = "tracing off"
LIVE = "a live collector"
DEAD = "a dead collector"

Setups = dict[str, list[str]]  # the server's flags, by name


def run(rounds: int) -> None:
    with collecting() as collector:
        setups = {
            OFF: [],
            LIVE: [f"--otlp-endpoint={collector.grpc_url}"],
            DEAD: [f"--otlp-endpoint=http://127.0.0.1:{free_ports()}"],
        }
        rates = _throughput(setups, rounds)
        assert collector.exports, "no span reached the live collector"
        costs = _cpu_costs(setups, rounds)

    for name, values in rates.items():
        report(f"SmolVLM, {CLIENTS} clients, {name}", values, "tokens/s")
        if name != OFF:
            report("  throughput lost (target under 3)", 100 * (1 - values / rates[OFF]), "%")
    report(f"CPU time for a photo and {TOKENS} tokens on the twin, {OFF}", 1000 * costs[OFF].sum(axis=1), "ms")
    smolvlm_request_seconds = TOKENS / median(rates[OFF])
    for name in LIVE, DEAD:
        router, shard = (costs[name] - costs[OFF]).T
        report(f"Added with {name}: router", 1000 * router, "ms")
        report(f"Added with {name}: shard", 1000 * shard, "ms")
        share = (router + shard) / smolvlm_request_seconds
        report("  both, over SmolVLM's time per request (target under 3)", 100 * share, "%")


def _throughput(setups: Setups, rounds: int) -> dict[str, np.ndarray]:
    """Return tokens a second, by round. One server runs at a time, or its exports would slow another's turn."""
    warmup, *waves = [
        [message(f"{wave}.{client}: Tell a long story.") for client in range(CLIENTS)] for wave in range(1 + WAVES)
    ]
    rates = {name: np.zeros(rounds) for name in setups}
    for number in range(rounds):
        for name in rotated(setups, number):
            with smolvlm_server(512, *setups[name]) as server:
                ask_at_once(server, warmup, TOKENS)
                elapsed = sum(seconds(ask_at_once, server, wave, TOKENS) for wave in waves)
                rates[name][number] = WAVES * CLIENTS * TOKENS / elapsed
    return rates


def _cpu_costs(setups: Setups, rounds: int) -> dict[str, np.ndarray]:
    """Return the CPU seconds for a request on the twin, as [rounds, 2]: the router's, and the shard's."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # no thread that spins
    readings: dict[str, list[list[float]]] = {name: [] for name in setups}
    with twin_folder() as twin, ExitStack() as stack:
        servers = {}
        for name, flags in setups.items():
            servers[name] = stack.enter_context(
                serving(twin, NO_DRAFTS, *flags, env=environment, stderr=subprocess.DEVNULL)
            )
        for waves in [1] + [TWIN_WAVES] * rounds:  # the first warms up
            _send_waves(servers, waves)
            time.sleep(EXPORT_SECONDS)
            for name, server in servers.items():
                readings[name].append([cpu_seconds(server.router), cpu_seconds(server.shard)])
    return {name: np.diff(readings[name], axis=0) / (TWIN_WAVES * CLIENTS) for name in setups}


def _send_waves(servers: dict[str, Server], waves: int) -> None:
    """The servers take turns by the wave, so that the machine's drift hits them all."""
    for wave in range(waves):
        questions = [message(new_photo(96, 64), QUESTION) for _ in range(CLIENTS)]
        for server in rotated(servers.values(), wave):
            ask_at_once(server, questions, TOKENS)
