"""What tracing costs, with a collector that answers and with one that is dead."""

import os
import subprocess
import tempfile
import time
from contextlib import ExitStack
from statistics import median

import numpy as np

from bench.figures import report, rotated, seconds
from bench.sides import SERVE, Side
from bench.workload import (
    NO_DRAFTS,
    QUESTION,
    ask_at_once,
    cpu_seconds,
    message,
    new_photo,
    twin_folder,
)
from tests.support.collector import collecting
from tests.support.servers import Server, free_ports, serving
from trifocal_models.loading.hub import find_checkpoint
from trifocal_router.options import CPU_MODEL

CLIENTS = 16
TOKENS = 64
WAVES = 5  # in a round; a wave is one request from each client
TWIN_WAVES = 8
EXPORT_SECONDS = 6  # a span waits up to five to be sent
OFF = "tracing off"
LIVE = "a live collector"
DEAD = "a dead collector"

Setups = dict[str, list[str]]  # the server's flags, by name


def run(rounds: int) -> None:
    with collecting() as collector:
        setups = {
            LIVE: [f"--otlp-endpoint={collector.grpc_url}"],
            OFF: [],  # in the middle, so that its turn is next to both others'
            DEAD: [f"--otlp-endpoint=http://127.0.0.1:{free_ports()}"],
        }
        rates = _throughput(setups, WAVES * rounds)
        assert collector.exports, "no span reached the live collector"
        costs = _cpu_costs(setups, rounds)

    for name, values in rates.items():
        report(f"SmolVLM, {CLIENTS} clients, {name}", values, "tokens/s")
        if name != OFF:
            lost = 100 * (1 - values / rates[OFF])
            report("  throughput lost, wave by wave (target under 3)", lost, "%")
            low, high = _interval_of_median(lost)
            print(f"  with 95% confidence, that median of {len(lost)} waves is between {low:.1f} and {high:.1f}%")
    report(f"CPU time for a photo and {TOKENS} tokens on the twin, {OFF}", 1000 * costs[OFF].sum(axis=1), "ms")
    smolvlm_request_seconds = TOKENS / median(rates[OFF])
    for name in LIVE, DEAD:
        router, shard = (costs[name] - costs[OFF]).T
        report(f"Added with {name}: router", 1000 * router, "ms")
        report(f"Added with {name}: shard", 1000 * shard, "ms")
        share = (router + shard) / smolvlm_request_seconds
        report("  both, over SmolVLM's time per request (target under 3)", 100 * share, "%")


def _throughput(setups: Setups, waves: int) -> dict[str, np.ndarray]:
    """Return tokens a second, by wave. All servers are loaded, and each runs only while it is timed.

    So all of a server's exports fall in its own turns. They come every second, so that no wave escapes its share.
    """
    command = f"env OTEL_BSP_SCHEDULE_DELAY=1000 {SERVE} {NO_DRAFTS} --max-pixels={512**2}"
    folder = find_checkpoint(CPU_MODEL).folder
    sides = [Side(name, " ".join([command, *flags]), folder) for name, flags in setups.items()]
    rates: dict[str, list[float]] = {name: [] for name in setups}
    with tempfile.NamedTemporaryFile("w", suffix=".log") as log, ExitStack() as stack:
        for side in sides:
            stack.enter_context(side.started(log))
        for wave in range(1 + waves):  # the first warms up
            questions = [message(f"{wave}.{client}: Tell a long story.") for client in range(CLIENTS)]
            for side in sides:
                with side.turn(settle_seconds=0):
                    rates[side.name].append(CLIENTS * TOKENS / seconds(ask_at_once, side, questions, TOKENS))
            sides.reverse()  # so that a steady drift favours none
    return {name: np.array(values[1:]) for name, values in rates.items()}


def _interval_of_median(values: np.ndarray) -> np.ndarray:
    """Return the ends of the median's 95% confidence interval, by the bootstrap."""
    resamples = np.random.default_rng(0).choice(values, (10_000, len(values)))
    return np.percentile(np.median(resamples, axis=1), [2.5, 97.5])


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
