"""Runs checks in processes of their own under one time limit, so that no crash, hang or broken GPU context spreads."""

import math
import os
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass

import psutil

# The usual time limit. A CPU's is longer, because two slow cores take minutes to compile its kernels.
MINUTES = {"cuda": 7.5, "cpu": 20}


@dataclass(frozen=True)
class Result:
    name: str
    failure: str  # how the process failed, or an empty string
    output: str  # empty unless it was captured
    seconds: float


def run_isolated(commands, seconds, jobs=1, capture=True):
    """Run named commands in their order, `jobs` at once, and yield each one's result as it ends.

    All have ended within `seconds`. While others wait, a command gets half of the time that is left, so that one which
    hangs leaves them their turn.
    """
    deadline = time.monotonic() + seconds

    def run(index, name):
        is_in_last_round = index >= len(commands) - jobs
        seconds_left = deadline - time.monotonic()
        return _run(name, commands[name], seconds_left if is_in_last_round else seconds_left / 2, capture)

    pool = ThreadPoolExecutor(jobs)
    try:
        runs = [pool.submit(run, index, name) for index, name in enumerate(commands)]
        for ended in as_completed(runs):
            yield ended.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _run(name, command, seconds, capture):
    began = time.monotonic()
    environment = os.environ | {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        output = log if capture else None
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment)
        try:
            failure = _describe_exit(process.wait(seconds))
        except subprocess.TimeoutExpired:
            _kill_with_descendants(process)
            failure = f"stopped after {math.ceil(seconds)} s"
        log.seek(0)
        return Result(name, failure, log.read(), time.monotonic() - began)


def _describe_exit(status):
    if status < 0:
        return f"killed by {signal.Signals(-status).name}"
    return f"exit status {status}" if status else ""


def _kill_with_descendants(process):
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGABRT)  # on which Python prints where each thread stands
    with suppress(subprocess.TimeoutExpired):
        process.wait(2)
    for each in [process, *descendants]:
        with suppress(psutil.NoSuchProcess):
            each.kill()
