"""`make soak`: mixed traffic, bad requests, disconnects and shard kills. Exits with 1 if any of it did harm."""

import argparse
import asyncio
import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, cycle
from pathlib import Path
from statistics import median

import httpx
import psutil

from tests.support import twins
from tests.support.pictures import data_uri, encoded, picture
from tests.support.servers import serving

CHAT, GENERATE, GENERATE_STREAM = "/v1/chat/completions", "/generate", "/generate_stream"
CLIENTS = 12
# Small caches, so that they fill early and requests are preempted.
FLAGS = "--max-batch-total-tokens=1280", "--image-cache-mb=4", f"--max-pixels={512**2}", "--shard-timeout=10"
PATIENCE_SECONDS = 300  # after which a request is lost
CALM_SHARE, CALM_SECONDS = 0.4, 30  # the longer of them ends the run with no kill, so that memory can be judged
LEVEL = 0.05  # the most that memory may grow by
WORDS = ["what", "is", "in", "the", "picture", "describe", "a", "long", "story", "naïve", "目", "🙂", "42", "\n"]


# The traffic.


@dataclass(frozen=True)
class Case:
    route: str
    body: bytes
    is_bad: bool = False


def question(rng):
    """A text and its images. Some of each recur, so that every cache has hits."""
    opening = rng.choice(["", "Answer at length, and leave nothing out of the story. " * 2])
    text = opening + " ".join(rng.choices(WORDS, k=rng.randint(1, 30)))
    seeds = [rng.choice([rng.randrange(4), rng.getrandbits(32)]) for _ in range(rng.choice([0, 0, 1, 1, 1, 2]))]
    return text, [data_uri(picture(seed, 80 + seed % 7 * 40, 60 + seed % 5 * 50), "JPEG") for seed in seeds]


def chat_body(text, images, **settings):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in images]
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]} | settings


def good_case(rng):
    (text, images), tokens, is_streamed = question(rng), rng.choice([4, 32, 128, 400]), rng.random() < 0.5
    sampling = {"seed": rng.getrandbits(32), "temperature": 0.9, "top_p": 0.9}
    penalties = sampling | {"repetition_penalty": 1.3, "frequency_penalty": 0.5}
    stop, width = {"stop": ["the", "?"]}, rng.randint(2, 4)
    if rng.random() < 0.4:
        settings = rng.choice([{}, stop, sampling | {"top_k": 40}, penalties, {"num_beams": width}])
        tokens //= settings.get("num_beams", 1)
        inputs = "".join(f"![]({url})" for url in images) + text
        body = {"inputs": inputs, "parameters": settings | {"max_new_tokens": tokens, "details": True}}
        return Case(GENERATE_STREAM if is_streamed else GENERATE, json.dumps(body).encode())
    settings = rng.choice(
        [
            {"temperature": 0},
            sampling | stop,
            sampling | {"n": width},
            penalties | {"presence_penalty": 0.4},
            {"use_beam_search": True, "n": width},
        ]
    )
    tokens //= settings.get("n", 1)
    settings |= {"max_tokens": tokens, "ignore_eos": rng.random() < 0.7, "stream": is_streamed}
    return Case(CHAT, json.dumps(chat_body(text, images, logprobs=True, return_token_ids=True, **settings)).encode())


def bad_cases():
    cut_short = data_uri(encoded(picture(0, 300, 200))[:2000])
    bodies = [
        (CHAT, {"messages": []}),
        (CHAT, chat_body("Hi", [cut_short])),
        (CHAT, chat_body("Hi", [data_uri(b"not an image")], stream=True)),
        (CHAT, chat_body("Hi", [], temperature=-1)),
        (CHAT, chat_body("Hi", [], logit_bias={"99999999": 1})),
        (CHAT, chat_body("Hi", [], max_tokens=1000, n=64)),
        (CHAT, chat_body("1 " * 10_000, [])),
        (GENERATE, {"inputs": "![](data:image/png;base64,@@@)"}),
        (GENERATE, {"inputs": "Hi", "parameters": {"max_new_tokens": 10**6}}),
        (GENERATE_STREAM, {"inputs": ""}),
        (GENERATE_STREAM, {"inputs": f"![]({cut_short})"}),
    ]
    cases = [Case(route, json.dumps(body).encode(), is_bad=True) for route, body in bodies]
    return cases + [Case(route, b'{"inputs": \xff', is_bad=True) for route in (CHAT, GENERATE)]


# The clients.


@dataclass(frozen=True)
class Answer:
    status: int
    parts: list  # every token, log-probability and finish, without what differs from run to run: ids, times, cache hits

    @property
    def error(self):
        return next((part for part in self.parts if "error" in part), None)


async def ask(http, case):
    async with asyncio.timeout(PATIENCE_SECONDS):
        response = await http.post(case.route, content=case.body)
    if not response.headers["content-type"].startswith("text/event-stream"):
        events = [response.json()]
    else:
        lines = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
        events = [{"done": True} if line == "[DONE]" else json.loads(line) for line in lines]
    parts = [part for event in events for part in event.get("choices", [event])]
    return Answer(response.status_code, sorted(parts, key=lambda part: part.get("index", sys.maxsize)))


async def walk_away(url, case, rng):
    """In the middle of the body, or at any time after it."""
    head = f"POST {case.route} HTTP/1.1\r\nHost: {url.host}\r\nContent-Length: {len(case.body)}\r\n\r\n"
    _, writer = await asyncio.open_connection(url.host, url.port)
    try:
        writer.write(head.encode() + (case.body[:-10] if rng.random() < 0.1 else case.body))
        await asyncio.sleep(rng.choice([0.002, 0.05, 0.5]) * rng.random())
    finally:
        writer.close()


@dataclass(frozen=True)
class Sample:
    seconds: float
    requests: int
    kills: int
    router: float  # MiB
    shards: float


class Soak:
    def __init__(self, server, http, seconds, seed):
        self.server, self.http, self.seconds, self.rng = server, http, seconds, random.Random(seed)
        self.expected, self.in_flight, self.samples = {}, set(), []
        self.requests, self.kills = Counter(), Counter()
        self.calm_since = self._start = 0.0

    def now(self):
        return time.monotonic() - self._start

    async def rehearse(self):
        """The undisturbed run: one request at a time, for a tenth as long as the soak."""
        deadline = time.monotonic() + self.seconds / 10
        for case in bad_cases():
            answer = self.expected[case] = await ask(self.http, case)
            assert answer.error and answer.status < 500, f"{case.body[:200]} was not refused"
        for number in count(1):
            case = good_case(self.rng)
            answer = self.expected[case] = await ask(self.http, case)
            assert answer.status == 200 and not answer.error, answer
            if number >= CLIENTS and time.monotonic() > deadline:
                return

    async def run(self):
        self._start = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for work in self._kill(), self._sample(), *(self._client() for _ in range(CLIENTS)):
                tasks.create_task(work)

    async def _client(self):
        good, bad = ([case for case in self.expected if case.is_bad == is_bad] for is_bad in (False, True))
        while self.now() < self.seconds and self.server.process.poll() is None:
            if (draw := self.rng.random()) < 0.1:
                with suppress(OSError):  # the other requests will tell if the server has gone
                    # Always a new case, so that anything kept for each prompt or image shows as growth.
                    await walk_away(self.http.base_url, good_case(self.rng), self.rng)
                self.requests["disconnected"] += 1
                continue
            self.in_flight.add(task := asyncio.create_task(self._judge(self.rng.choice(bad if draw < 0.2 else good))))
            self.requests[await task] += 1
            self.in_flight.remove(task)

    async def _judge(self, case):
        expected = self.expected[case]
        try:
            answer = await ask(self.http, case)
        except (httpx.TransportError, TimeoutError, json.JSONDecodeError) as error:
            verdict, detail = "lost", repr(error)
        else:
            if answer == expected:
                return "refused" if case.is_bad else "answered"
            pairs = zip([answer.status, *answer.parts, None], [expected.status, *expected.parts, None], strict=False)
            got, wanted = next(pair for pair in pairs if pair[0] != pair[1])
            verdict = "lost" if answer.error else "wrong"
            detail = answer.error or f"{str(got)[:300]} instead of {str(wanted)[:300]}"
        print(f"At {self.now():.0f} s, {verdict}: {case.route} ...{case.body[-200:].decode('latin-1')}: {detail}")
        return verdict

    async def _kill(self):
        for how in cycle([signal.SIGKILL, signal.SIGSTOP, signal.SIGKILL, signal.SIGKILL]):
            await asyncio.sleep(self.rng.uniform(1, 8))
            if self.seconds - self.now() < max(CALM_SHARE * self.seconds, CALM_SECONDS):
                return
            shards = self.server.shards
            self.rng.choice(shards).send_signal(how)
            self.kills[how.name] += 1
            async with asyncio.timeout(PATIENCE_SECONDS):
                while not await self._has_replaced(shards):  # noqa: ASYNC110 (it has no event to wait for)
                    await asyncio.sleep(0.2)
            # The requests that the crash caught now run alone, and another crash would be blamed on one of them.
            if self.in_flight:
                await asyncio.wait(self.in_flight)
            self.calm_since = self.now()

    async def _has_replaced(self, shards):
        return not any(shard.is_running() for shard in shards) and (await self.http.get("/health")).is_success

    async def _sample(self):
        while self.now() < self.seconds:
            router, shards = mebibytes(self.server.router), sum(map(mebibytes, self.server.shards))
            self.samples.append(Sample(self.now(), self.requests.total(), self.kills.total(), router, shards))
            if len(self.samples) % 20 == 1:
                print("{:7.0f}{:10}{:7}{:12.1f}{:12.1f}".format(*vars(self.samples[-1]).values()), flush=True)
            await asyncio.sleep(self.seconds / 400)


def mebibytes(process):
    with suppress(psutil.NoSuchProcess):
        return process.memory_info().rss / 2**20
    return 0


# The verdict.


def check(name, value, is_good=True):
    print(f"{name:<52}{value}{'' if is_good else '   <- FAILED'}")
    return is_good


def check_level(name, sizes):
    """The first third is left for caches and allocators to fill. The last third is compared with the second."""
    if not (third := len(sizes) // 3):
        return check(name, "too few samples: run for longer", False)
    before, after = median(sizes[third:-third]), median(sizes[-third:])
    is_level = after <= before * (1 + LEVEL)
    return check(name, f"{before:.1f} then {after:.1f} MiB: {'level' if is_level else 'growing'}", is_level)


def report(soak, log):
    server, requests, kills = soak.server, soak.requests, soak.kills
    restarts, preemptions = (int(server.metric(f"trifocal_{name}_total")) for name in ("shard_restarts", "preemptions"))
    pages = server.pages_in_use()
    unfinished = int(server.metric("tgi_queue_size") + server.metric("tgi_batch_current_size"))
    tracebacks = log.read_text().count("Traceback (most recent call last)")
    calm = [sample.shards for sample in soak.samples if sample.seconds > soak.calm_since]
    calm_seconds = max(0, soak.seconds - soak.calm_since)
    checks = [
        check("Requests", requests.total()),
        check("  answered exactly as in the undisturbed run", requests["answered"], requests["answered"] > 0),
        check("  bad, and refused as in that run", requests["refused"]),
        check("  left by their clients", requests["disconnected"]),
        check("  answered wrongly", requests["wrong"], not requests["wrong"]),
        check("  lost", requests["lost"], not requests["lost"]),
        check("Kills", f"{kills['SIGKILL']} by SIGKILL, {kills['SIGSTOP']} by SIGSTOP", kills.total() > 0),
        check("Restarts (one for each kill)", restarts, restarts == kills.total()),
        check("Preemptions (there must be some)", preemptions, preemptions > 0),
        check_level("Router's memory", [sample.router for sample in soak.samples]),
        check_level(f"Shards' memory in the {calm_seconds:.0f} s after the last recovery", calm),
        check("Pages in use at the end", pages, not pages),
        check("Requests in the router at the end", unfinished, not unfinished),
        check("Tracebacks in the log", tracebacks, not tracebacks),
    ]
    return all(checks)


async def soak_server(server, log, seconds, seed):
    # The server closes a connection that has been idle for five seconds, which would lose a request sent just then.
    async with httpx.AsyncClient(base_url=server.url, timeout=None, limits=httpx.Limits(keepalive_expiry=1)) as http:
        soak = Soak(server, http, seconds, seed)
        await soak.rehearse()
        print(f"The undisturbed run had {len(soak.expected)} different requests. Now with {CLIENTS} clients:\n")
        print("Seconds  Requests  Kills  Router MiB  Shards MiB")
        await soak.run()
        print()
        return report(soak, log)


def main():
    parser = argparse.ArgumentParser(
        prog="python -m bench.soak", description=__doc__, epilog="Other flags go to the server.", allow_abbrev=False
    )
    parser.add_argument("--minutes", type=float, default=10, help="default: 10, after a tenth as long undisturbed")
    parser.add_argument("--model", help="a hub id or a folder; default: the Qwen2-VL twin")
    parser.add_argument("--seed", type=int, default=0, help="of the traffic")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile(suffix=".log", delete=False) as file:
        model, log = arguments.model or twins.write_qwen2_vl(Path(folder)), Path(file.name)
        print(f"The server's log is {log}, and is kept if the soak fails.", flush=True)
        with serving(model, *FLAGS, *flags, stderr=file) as server:
            has_passed = asyncio.run(soak_server(server, log, 60 * arguments.minutes, arguments.seed))
    if not has_passed:
        sys.exit("The soak failed.")
    log.unlink()


if __name__ == "__main__":
    main()
