"""What a new photo costs the streams that are running, and what they cost it."""

import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

from bench.figures import report, report_ratio, seconds
from bench.workload import (
    CHAT_ROUTE,
    QUESTION,
    ask,
    chat_body,
    image_part,
    message,
    new_photo,
    smolvlm_server,
    twin_server,
)
from tests.support.servers import Server
from trifocal_router.options import Options

STREAMS = 4
SETTLING_TOKENS = 10  # of each stream, before the photo is sent


def run(rounds: int) -> None:
    idle_waits = []
    follow_up_waits = []
    busy_waits = []
    gaps_ms = []
    with smolvlm_server(1024) as server, ThreadPoolExecutor(STREAMS) as clients:
        for _ in range(rounds):
            question = message(new_photo(), QUESTION)
            answer = ask(server, [question], 32)
            idle_waits.append(answer.first_token_seconds)
            turns = [question, message(answer.text, role="assistant"), message("Which colours are there?")]
            follow_up_waits.append(ask(server, turns, 1).first_token_seconds)

            question = message(new_photo(), QUESTION)
            settled = threading.Barrier(STREAMS + 1)
            done = threading.Event()
            streams = [clients.submit(_longest_gap_in_a_stream, server, settled, done) for _ in range(STREAMS)]
            settled.wait()
            busy_waits.append(ask(server, [question], 1).first_token_seconds)
            done.set()
            gaps_ms.append(1000 * max(stream.result() for stream in streams))

    report(f"Longest gap in {STREAMS} streams while a photo is processed", gaps_ms, "ms")
    report_ratio("  over --max-stall-ms (target 1.5 at most)", gaps_ms, [Options.max_stall_ms] * rounds)
    report("First token for the photo on an idle server", idle_waits, "s")
    report("First token for the photo beside the streams", busy_waits, "s")
    report_ratio("  slower by (target 1.6 at most)", busy_waits, idle_waits)
    report("First token for a follow-up question", follow_up_waits, "s")
    report_ratio("  sooner by (target 20)", idle_waits, follow_up_waits)


def _longest_gap_in_a_stream(server: Server, settled: threading.Barrier, done: threading.Event) -> float:
    """Return the longest time between two tokens, from when all the streams have settled until `done` is set."""
    times = []
    with server.stream(CHAT_ROUTE, chat_body([message("Tell a story.")], 4000, stream=True)) as events:
        for _ in events:
            times.append(time.perf_counter())
            if len(times) == SETTLING_TOKENS:
                settled.wait()
            if done.is_set():
                return max(later - earlier for earlier, later in pairwise(times[SETTLING_TOKENS:]))
    raise AssertionError("the stream ended before the photo did")


def burst(rounds: int) -> None:
    """Print what a burst of slow intake costs other clients. On the twin, intake is all the work that there is."""
    with (
        twin_server("--allowed-media-hosts=127.0.0.1", "--media-timeout=3", "--image-cache-mb=0") as server,
        socket.create_server(("127.0.0.1", 0), backlog=1000) as silent_host,
        ThreadPoolExecutor(17) as clients,
    ):
        large_photo = new_photo(4000, 3000)
        hanging_url = f"http://127.0.0.1:{silent_host.getsockname()[1]}/"

        def send_large_photo() -> None:
            server.http.post(CHAT_ROUTE, json=chat_body([message(large_photo, "What?")], 1)).raise_for_status()

        def send_hanging_url() -> None:
            body = chat_body([{"role": "user", "content": [image_part(hanging_url)]}], 1)
            assert server.http.post(CHAT_ROUTE, json=body).status_code == 400

        bursts = ("8 photos of 12 megapixels", send_large_photo, 8), ("15 URLs that hang", send_hanging_url, 15)
        for name, send, size in bursts:
            health_waits_ms = []
            token_waits_ms = []
            for _ in range(rounds):
                health_wait, token_wait = _longest_waits(server, [clients.submit(send) for _ in range(size)])
                health_waits_ms.append(1000 * health_wait)
                token_waits_ms.append(1000 * token_wait)
            report(f"During {name}: slowest /health", health_waits_ms, "ms")
            report("  longest wait for a token", token_waits_ms, "ms")


def _longest_waits(server: Server, requests: list[Future[None]]) -> tuple[float, float]:
    """Return the longest wait for `/health`, and the longest for a token of a stream, until the requests have ended."""
    health_wait = 0.0
    token_wait = 0.0
    while not all(request.done() for request in requests):
        health_wait = max(health_wait, seconds(server.http.get, "/health"))
        answer = ask(server, [message("Go")], 20)
        token_wait = max(token_wait, answer.first_token_seconds, *answer.gaps)
    for request in requests:
        request.result()
    return health_wait, token_wait
