"""One soak: clients repeat requests whose answers are known, while shards are killed and memory is sampled."""

import asyncio
import json
import signal
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, cycle
from random import Random

import httpx
import psutil

from bench.soak.client import TIMEOUT_SECONDS, Answer, ask, send_and_disconnect
from bench.soak.costly_cases import CASES
from bench.soak.costly_client import CostlyClient, Outcome, RawRequest
from bench.soak.memory import process_tree, resident_mib
from bench.soak.traffic import Case, bad_cases, good_case
from tests.support.servers import Server, is_shard

CLIENTS = 12
# The longer of these two ends the run with no kill, so that memory can be judged.
CALM_SHARE = 0.5
CALM_SECONDS = 30
# Each costly case gets this share of the run, up to the limit, so that a run's second half has several rounds of them.
COSTLY_SHARE = 1 / 300
MOST_COSTLY_SECONDS = 2
REST_SECONDS = 3


@dataclass(frozen=True)
class Sample:
    seconds: float
    requests: int
    kills: int
    router_mib: float  # with its workers
    shards_mib: float

    def __str__(self) -> str:
        return f"{self.seconds:7.0f}{self.requests:10}{self.kills:7}{self.router_mib:12.1f}{self.shards_mib:12.1f}"


@dataclass(frozen=True)
class Rest:
    """The lowest memory in the pause after a round of the costly cases. Every round leaves the same traces."""

    round_start: float  # in seconds from the start
    router_mib: float
    shards_mib: float


class Soak:
    """Owns a run's counts and samples. Each ordinary request is counted under exactly one verdict."""

    def __init__(self, server: Server, http: httpx.AsyncClient, seconds: float, seed: int) -> None:
        self.server = server
        self.seconds = seconds
        self.expected: dict[Case, Answer] = {}
        self.verdicts: Counter[str] = Counter()
        self.kills: Counter[str] = Counter()  # by the signal's name
        self.costly_requests: dict[str, list[RawRequest]] = {}  # by the case's name
        self.costly_outcomes: defaultdict[str, list[Outcome]] = defaultdict(list)
        self.rests: list[Rest] = []
        self.last_recovery = 0.0  # in seconds from the start
        self.longest_request = 0.0  # in seconds, outages included
        self._http = http
        self._rng = Random(seed)
        self._in_flight: set[asyncio.Task] = set()
        self._start = 0.0

    async def record_expected_answers(self) -> None:
        """Make the undisturbed run: one request at a time, for a tenth as long as the soak."""
        deadline = time.monotonic() + self.seconds / 10
        for case in bad_cases():
            answer = await ask(self._http, case)
            assert answer.error and answer.status < 500, f"{case.body[:200]!r} was not refused"
            self.expected[case] = answer
        for number in count(1):
            case = good_case(self._rng)
            answer = await ask(self._http, case)
            assert answer.status == 200 and not answer.error, answer
            self.expected[case] = answer
            if number >= CLIENTS and time.monotonic() > deadline:
                return

    async def run(self) -> None:
        self._start = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._kill_shards())
            tasks.create_task(self._print_progress())
            tasks.create_task(self._send_costly_rounds())
            for _ in range(CLIENTS):
                tasks.create_task(self._send_requests())

    def _elapsed(self) -> float:
        return time.monotonic() - self._start

    def _is_running(self) -> bool:
        return self._elapsed() < self.seconds and self.server.process.poll() is None

    async def _send_requests(self) -> None:
        good = [case for case in self.expected if not case.is_bad]
        bad = [case for case in self.expected if case.is_bad]
        while self._is_running():
            draw = self._rng.random()
            if draw < 0.1:
                with suppress(OSError):  # the other requests will tell if the server has gone
                    # Always a new case, so that anything kept for each prompt or image shows as growth.
                    await send_and_disconnect(self._http.base_url, good_case(self._rng), self._rng)
                self.verdicts["disconnected"] += 1
                continue
            case = self._rng.choice(bad if draw < 0.2 else good)
            request = asyncio.create_task(self._ask_and_judge(case))
            self._in_flight.add(request)
            began = time.monotonic()
            verdict = await request
            self.longest_request = max(self.longest_request, time.monotonic() - began)
            self._in_flight.remove(request)
            self.verdicts[verdict] += 1

    async def _ask_and_judge(self, case: Case) -> str:
        """Return "answered", "refused", "lost" or "wrong"."""
        try:
            answer = await ask(self._http, case)
        except (httpx.TransportError, TimeoutError, json.JSONDecodeError) as error:
            self._print_failure("lost", case, repr(error))
            return "lost"
        if answer == self.expected[case]:
            return "refused" if case.is_bad else "answered"
        if answer.error:
            self._print_failure("lost", case, str(answer.error))
            return "lost"
        self._print_failure("wrong", case, answer.first_difference(self.expected[case]))
        return "wrong"

    def _print_failure(self, verdict: str, case: Case, detail: str) -> None:
        print(f"At {self._elapsed():.0f} s, {verdict}: {case.route} ...{case.body[-200:].decode('latin-1')}: {detail}")

    async def _send_costly_rounds(self) -> None:
        """Go round the costly cases, always in the same order, and read the memory in a rest after each round."""
        while self._is_running():
            round_start = self._elapsed()
            for name in self.costly_requests:
                case = asyncio.create_task(asyncio.to_thread(self._send_costly_case, name))
                self._in_flight.add(case)
                await case
                self._in_flight.remove(case)
                if not self._is_running():
                    return
            samples = []
            for _ in range(10):
                await asyncio.sleep(REST_SECONDS / 10)
                samples.append(self._sample())
            router_mib = min(sample.router_mib for sample in samples)
            shards_mib = min(sample.shards_mib for sample in samples)
            if self._is_running():  # or the ordinary clients were resting too
                self.rests.append(Rest(round_start, router_mib, shards_mib))

    def _send_costly_case(self, name: str) -> None:
        with CostlyClient(self.server.url, self.costly_requests[name], CASES[name].is_repeated) as client:
            client.wait(min(COSTLY_SHARE * self.seconds, MOST_COSTLY_SECONDS))
        self.costly_outcomes[name] += client.outcomes
        for error in {outcome.error for outcome in client.outcomes if outcome.is_server_error}:
            print(f"At {self._elapsed():.0f} s, a server error for {name}: {error[:300]}")

    async def _kill_shards(self) -> None:
        for how in cycle([signal.SIGKILL, signal.SIGSTOP, signal.SIGKILL, signal.SIGKILL]):
            await asyncio.sleep(self._rng.uniform(1, 8))
            if self.seconds - self._elapsed() < max(CALM_SHARE * self.seconds, CALM_SECONDS):
                return
            shards = self.server.shards
            self._rng.choice(shards).send_signal(how)
            self.kills[how.name] += 1
            async with asyncio.timeout(TIMEOUT_SECONDS):
                while not await self._has_replaced(shards):  # noqa: ASYNC110 (it has no event to wait for)
                    await asyncio.sleep(0.2)
            # The requests that the crash caught now run alone, and another crash would be blamed on one of them.
            if self._in_flight:
                await asyncio.wait(self._in_flight)
            self.last_recovery = self._elapsed()

    async def _has_replaced(self, shards: list[psutil.Process]) -> bool:
        if any(shard.is_running() for shard in shards):
            return False
        return (await self._http.get("/health")).is_success

    async def _print_progress(self) -> None:
        print("Seconds  Requests  Kills  Router MiB  Shards MiB")
        while self._is_running():
            print(self._sample())
            await asyncio.sleep(self.seconds / 20)

    def _sample(self) -> Sample:
        processes = process_tree(self.server.router)
        shards = list(filter(is_shard, processes))
        return Sample(
            seconds=self._elapsed(),
            requests=self.verdicts.total(),
            kills=self.kills.total(),
            router_mib=resident_mib(process for process in processes if process not in shards),
            shards_mib=resident_mib(shards),
        )
