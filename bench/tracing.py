"""What tracing costs, with a collector that answers and with one that is dead."""

import os
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

from bench.figures import report, seconds
from bench.workload import QUESTION, ask_at_once, message, new_photo, smolvlm_server
from tests.support import twins
from tests.support.collector import collecting
from tests.support.servers import free_ports, serving

CLIENTS, TOKENS = 16, 64
WAVES, TWIN_WAVES = 2, 8  # in a round; a wave is one request from each client
EXPORT_SECONDS = 6  # a span waits up to five to be sent
OFF, TRACED = "tracing off", ("a live collector", "a dead collector")


def run(rounds):
    with collecting() as collector:
        endpoints = collector.grpc_url, f"http://127.0.0.1:{free_ports()}"
        setups = {OFF: []} | {name: [f"--otlp-endpoint={at}"] for name, at in zip(TRACED, endpoints, strict=True)}
        rates = throughput(setups, rounds)
        assert collector.exports, "no span reached the live collector"
        costs = cpu_costs(setups, rounds)

    for name, values in rates.items():
        report(f"SmolVLM, {CLIENTS} clients, {name}", values, "tokens/s")
        if name != OFF:
            report("  throughput lost (target under 3)", 100 * (1 - values / rates[OFF]), "%")
    report(f"CPU time for a photo and {TOKENS} tokens on the twin, {OFF}", 1000 * costs[OFF].sum(axis=1), "ms")
    for name in TRACED:
        router, shard = (costs[name] - costs[OFF]).T
        report(f"Added with {name}: router", 1000 * router, "ms")
        report(f"Added with {name}: shard", 1000 * shard, "ms")
        share = (router + shard) / (TOKENS / median(rates[OFF]))
        report("  both, over SmolVLM's time per request (target under 3)", 100 * share, "%")


def in_turn(setups, number):
    """Each goes first as often as the others."""
    names = list(setups)
    return names[number % len(names) :] + names[: number % len(names)]


def throughput(setups, rounds):
    """Tokens a second, by round. One server runs at a time, or its exports would be paid for in another's turn."""
    waves = [
        [message(f"{wave}.{client}: Tell a long story.") for client in range(CLIENTS)] for wave in range(1 + WAVES)
    ]
    rates = {name: np.zeros(rounds) for name in setups}
    for number in range(rounds):
        for name in in_turn(setups, number):
            with smolvlm_server(512, *setups[name]) as server:
                ask_at_once(server, waves[0], TOKENS)
                elapsed = sum(seconds(ask_at_once, server, wave, TOKENS) for wave in waves[1:])
                rates[name][number] = WAVES * CLIENTS * TOKENS / elapsed
    return rates


def cpu_costs(setups, rounds):
    """CPU seconds per request: [rounds, router and shard]. The servers take turns by the wave, so drift hits all."""

    def play(waves):
        """Returns the CPU time that each has used so far."""
        for wave in range(waves):
            questions = [message(new_photo(96, 64), QUESTION) for _ in range(CLIENTS)]
            for name in in_turn(setups, wave):
                ask_at_once(servers[name], questions, TOKENS)
        time.sleep(EXPORT_SECONDS)
        return {name: [sum(p.cpu_times()[:2]) for p in (each.router, each.shard)] for name, each in servers.items()}

    popen = {"env": os.environ | {"OMP_NUM_THREADS": "1"}, "stderr": subprocess.DEVNULL}  # no thread that spins
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        twin = twins.write_qwen2_vl(Path(folder))
        servers = {name: stack.enter_context(serving(twin, *flags, **popen)) for name, flags in setups.items()}
        totals = [play(1), *(play(TWIN_WAVES) for _ in range(rounds))]
    return {name: np.diff([total[name] for total in totals], axis=0) / (TWIN_WAVES * CLIENTS) for name in setups}
