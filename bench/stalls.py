"""What a new photo costs the streams that are running, and what they cost it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from bench.workload import QUESTION, chat_body, message, new_photo, report, report_ratio, smolvlm_server, timed_stream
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
            times, answer = timed_stream(server, [question], 32)
            idle.append(times[0])
            turns = [question, message(answer, role="assistant"), message("Which colours are there?")]
            follow_up.append(timed_stream(server, turns, 1)[0][0])

            question, started, done = message(new_photo(), QUESTION), threading.Barrier(STREAMS + 1), threading.Event()
            streams = [clients.submit(stream_until, server, started, done) for _ in range(STREAMS)]
            started.wait()
            busy.append(timed_stream(server, [question], 1)[0][0])
            done.set()
            gaps.append(1000 * max(stream.result() for stream in streams))
    report("Longest gap in 4 streams while a photo is processed", gaps, "ms")
    report_ratio("  over --max-stall-ms (target 1.5 at most)", gaps, [Options.max_stall_ms] * rounds)
    report("First token for the photo on an idle server", idle, "s")
    report("First token for the photo beside the streams", busy, "s")
    report_ratio("  slower by (target 1.6 at most)", busy, idle)
    report("First token for a follow-up question", follow_up, "s")
    report_ratio("  sooner by (target 20)", idle, follow_up)
