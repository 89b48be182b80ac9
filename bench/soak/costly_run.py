"""The soak's first part: one costly client at a time, beside a bystander, on a server with default flags."""

import json
import select
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO, NamedTuple

import httpx
import psutil

from bench.soak import costly_llm
from bench.soak.bystander import Bystander, Exchange, ask_over_http, warm_up
from bench.soak.costly_cases import CASES, CostlyCase, Target
from bench.soak.costly_client import CostlyClient, Outcome
from bench.soak.costly_inputs import file_server
from bench.soak.costly_report import HEADING, Measurement, report_case
from bench.soak.memory import Watch, kill_tree, process_tree, resident_mib
from bench.workload import cpu_seconds
from tests.support.servers import Server, serving
from trifocal_router.model_files import find_checkpoint

_TIMEOUT_SECONDS = 20  # after which the bystander gives a request up
_RECOVERY_SECONDS = 120
_SECONDS_BEFORE_KILL = 3
_SECONDS_AFTER_LEAVING = 2  # for which the bystander goes on, since work may outlive its client
_SECONDS_TO_BECOME_IDLE = 10
_IDLE_SHARE = 0.1  # of one core
_MOST_KEPT_MIB = 512  # that a server may keep of earlier cases, since using it again would not show as growth
_QWEN_VOCAB_SIZE = 151_936


class _Outage(NamedTuple):
    """The time from a shard's kill until /health is 200 again."""

    start: float
    end: float

    def excuse(self, exchange: Exchange) -> Exchange:
        """Return the exchange, timed from the end of the outage if it met it."""
        if exchange.end < self.start or exchange.start > self.end:
            return exchange
        return exchange._replace(start=min(self.end, exchange.end))


def _vocab_size(model: str) -> int:
    return find_checkpoint(model).text_config["vocab_size"]


def target_of(server: Server, model: str, file_host: str = "") -> Target:
    return Target(_vocab_size(model), server.http.get("/info").json()["max_total_tokens"], file_host)


def run_costly_cases(model: str, names: Sequence[str], flags: Sequence[str], log: IO[bytes]) -> bool:
    """Print a row for each case, and return whether all passed."""
    vocab_size = _vocab_size(model)
    vocabulary = "Qwen's real one" if vocab_size == _QWEN_VOCAB_SIZE else "the model's own"
    print(f"The vocabulary has {vocab_size:,} tokens, and is {vocabulary}.")
    print(f"Requests and times are the bystander's.\n\n{HEADING}")
    passed = _run_http_cases(model, [name for name in names if name in CASES], flags, log)
    for name in names:
        if name in costly_llm.LLM_CASES:
            passed[name] = report_case(name, CostlyCase(build=lambda _: []), _measure_llm(model, name, log))
    failed = [name for name in names if not passed[name]]
    print(f"\n{len(names) - len(failed)} of {len(names)} cases passed. Failed: {', '.join(failed) or 'none'}.\n")
    return not failed


def _run_http_cases(model: str, names: Sequence[str], flags: Sequence[str], log: IO[bytes]) -> dict[str, bool]:
    """Run the cases on one server, which is replaced whenever it has died, stays busy or keeps much memory."""
    passed = {}
    server = None
    with file_server() as file_host, ExitStack() as running:
        for name in names:
            if server is None:
                server = running.enter_context(serving(model, f"--allowed-media-hosts={file_host}", *flags, stderr=log))
                running.callback(_end_server, server)
                warm_up(partial(ask_over_http, server.http))
                target = target_of(server, model, file_host)
                fresh_mib = resident_mib(process_tree(server.router))
            measured, is_idle = _measure_http(server, CASES[name], target)
            passed[name] = report_case(name, CASES[name], measured)
            kept_mib = resident_mib(process_tree(server.router)) - fresh_mib
            if not is_idle or kept_mib > _MOST_KEPT_MIB:
                reason = f"has kept {kept_mib:.0f} MiB since its start" if is_idle else "has died or stays busy"
                print(f"    The server {reason}, and is replaced.")
                running.close()
                server = None
    return passed


def _end_server(server: Server) -> None:
    """Give a server a moment to remove its files, and kill one that is too busy for that."""
    server.process.terminate()
    try:
        server.process.wait(5)
    except subprocess.TimeoutExpired:
        kill_tree(server.router)


def _measure_http(server: Server, case: CostlyCase, target: Target) -> tuple[Measurement, bool]:
    """Run one case. Return what was seen, and whether the server then became idle."""
    requests = case.build(target)
    mishaps = []
    outage = None
    timeout = _RECOVERY_SECONDS if case.kills_shard else _TIMEOUT_SECONDS
    with httpx.Client(base_url=server.url, timeout=timeout) as http, Watch(server.router) as watch:
        with Bystander(partial(ask_over_http, http, has_grammar=case.bystander_has_grammar)) as bystander:
            with CostlyClient(server.url, requests, case.is_repeated) as client:
                if case.kills_shard and not client.wait(_SECONDS_BEFORE_KILL):
                    outage = _kill_shard(server)
                client.wait(case.seconds)
            time.sleep(_SECONDS_AFTER_LEAVING)
        is_idle = _becomes_idle(server)

    exchanges = bystander.exchanges
    if outage:
        exchanges = [outage.excuse(exchange) for exchange in exchanges]
    if case.kills_shard and not outage:
        mishaps.append("the request ended before the kill, or the server did not recover")
    if watch.kill_reason:
        mishaps.append(watch.kill_reason)
    elif server.process.poll() is not None:
        mishaps.append(f"the server exited with status {server.process.returncode}")
    return Measurement(client.outcomes, exchanges, watch.growth_mib, watch.restarts, mishaps), is_idle


def _kill_shard(server: Server) -> _Outage | None:
    """Kill a shard and wait for the server to be healthy with another. Return None if it never is."""
    shard = server.shard
    start = time.monotonic()
    shard.kill()
    while time.monotonic() < start + _RECOVERY_SECONDS and server.process.poll() is None:
        with suppress(httpx.TransportError):
            if not shard.is_running() and server.http.get("/health", timeout=_TIMEOUT_SECONDS).is_success:
                return _Outage(start, time.monotonic())
        time.sleep(0.05)
    return None


def _becomes_idle(server: Server) -> bool:
    """Return whether the server is soon healthy, holds no request and uses next to no CPU time."""
    deadline = time.monotonic() + _SECONDS_TO_BECOME_IDLE
    pause = 0.5
    while time.monotonic() < deadline and server.process.poll() is None:
        with suppress(psutil.NoSuchProcess, httpx.TransportError):
            processes = process_tree(server.router)
            before = sum(map(cpu_seconds, processes))
            time.sleep(pause)
            is_quiet = sum(map(cpu_seconds, processes)) - before < _IDLE_SHARE * pause
            is_healthy = is_quiet and server.http.get("/health", timeout=1).is_success
            if is_healthy and not server.metric("tgi_queue_size") + server.metric("tgi_batch_current_size"):
                return True
    return False


def _measure_llm(model: str, name: str, log: IO[bytes]) -> Measurement:
    command = [sys.executable, "-m", costly_llm.__name__, model, name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True) as child:
        root = psutil.Process(child.pid)
        try:
            assert child.stdout.readline() == "ready\n", "the LLM did not start"
            with Watch(root) as watch:
                print("start", file=child.stdin, flush=True)
                if not select.select([child.stdout], [], [], costly_llm.SECONDS + _TIMEOUT_SECONDS)[0]:
                    watch.kill(f"the bystander waited over {_TIMEOUT_SECONDS} s")
                line = child.stdout.readline()
        finally:
            kill_tree(root)
    if not line:
        mishap = watch.kill_reason or "the process died"
        return Measurement([Outcome()], [], watch.growth_mib, watch.restarts, [mishap])
    result = json.loads(line)
    exchanges = [Exchange(*fields) for fields in result["exchanges"]]
    return Measurement([Outcome(**result["outcome"])], exchanges, watch.growth_mib, watch.restarts)
