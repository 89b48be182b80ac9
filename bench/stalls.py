"""What a new photo costs the streams that are running, and what they cost it."""

import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from bench.figures import report, report_ratio, seconds
from bench.footprint import twin_server
from bench.workload import QUESTION, ask, chat_body, message, new_photo, smolvlm_server
from trifocal_router.options import Options

STREAMS = 4


def stream_until(server, started, done):
    """The longest gap between two tokens."""
    times = []
    with server.stream("/v1/chat/completions", chat_body([message("Tell a story.")], 4000, stream=True)) as events:
        for _ in events:
            times.append(time.perf_counter())
            if len(times) == 10:
                started.wait()
            if done.is_set():
                return max(later - earlier for earlier, later in pairwise(times[10:]))
    raise AssertionError("the stream ended before the photo did")


def run(rounds):
    idle, busy, gaps, follow_up = [], [], [], []
    with smolvlm_server(1024) as server, ThreadPoolExecutor(STREAMS) as clients:
        for _ in range(rounds):
            question = message(new_photo(), QUESTION)
            idle.append((answer := ask(server, [question], 32)).first_token_seconds)
            turns = [question, message(answer.text, role="assistant"), message("Which colours are there?")]
            follow_up.append(ask(server, turns, 1).first_token_seconds)

            question, started, done = message(new_photo(), QUESTION), threading.Barrier(STREAMS + 1), threading.Event()
            streams = [clients.submit(stream_until, server, started, done) for _ in range(STREAMS)]
            started.wait()
            busy.append(ask(server, [question], 1).first_token_seconds)
            done.set()
            gaps.append(1000 * max(stream.result() for stream in streams))
    report("Longest gap in 4 streams while a photo is processed", gaps, "ms")
    report_ratio("  over --max-stall-ms (target 1.5 at most)", gaps, [Options.max_stall_ms] * rounds)
    report("First token for the photo on an idle server", idle, "s")
    report("First token for the photo beside the streams", busy, "s")
    report_ratio("  slower by (target 1.6 at most)", busy, idle)
    report("First token for a follow-up question", follow_up, "s")
    report_ratio("  sooner by (target 20)", idle, follow_up)


def burst(rounds):
    """On the twin, where intake is all the work that there is."""

    def send(photo):
        server.http.post("/v1/chat/completions", json=chat_body([message(photo, "What?")], 1)).raise_for_status()

    def longest_waits(work):
        """For `/health`, and between two tokens of a stream."""
        doing, health, gaps = clients.submit(work), [0], [0]
        while not doing.done():
            health.append(seconds(server.http.get, "/health"))
            answer = ask(server, [message("Go")], 20)
            gaps += [answer.first_token_seconds, *answer.gaps]
        doing.result()
        return 1000 * max(health), 1000 * max(gaps)

    def hanging():
        url = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{silent.getsockname()[1]}/"}}
        body = chat_body([{"role": "user", "content": [url]}], 1)
        assert all(
            r.status_code == 400
            for r in clients.map(lambda _: server.http.post("/v1/chat/completions", json=body), range(15))
        )

    with (
        tempfile.TemporaryDirectory() as folder,
        twin_server(folder, "--allowed-media-hosts=127.0.0.1", "--media-timeout=3", "--image-cache-mb=0") as server,
        socket.create_server(("127.0.0.1", 0), backlog=1000) as silent,
        ThreadPoolExecutor(17) as clients,
    ):
        photos = [new_photo(4000, 3000)] * 8
        for name, work in (
            ("8 photos of 12 megapixels", lambda: list(clients.map(send, photos))),
            ("15 URLs that hang", hanging),
        ):
            health, gaps = zip(*(longest_waits(work) for _ in range(rounds)), strict=True)
            report(f"During {name}: slowest /health", health, "ms")
            report("  longest wait for a token", gaps, "ms")
