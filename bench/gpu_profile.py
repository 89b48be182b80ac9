"""Profiles a shard while it serves, so that the device's idle time includes every wait for the host and the router."""

import json
import re
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from bench import gpu_profiled_shard
from bench.gpu_clients import ShardWork, watch
from tests.support.engines import until
from trifocal.runtime import processes
from trifocal_router.engine import Engine

# The trace's categories of work on the device. At the toy size, torch's own operations stand in for kernels.
_WORK = {"cuda": {"kernel", "gpu_memcpy", "gpu_memset"}, "cpu": {"cpu_op"}}
_SHOWN_KERNELS = 12
_NAME_LENGTH = 72


class Span(NamedTuple):
    start: float
    stop: float
    name: str


class Shares(NamedTuple):
    """Parts of the time from the first kernel's start to the last one's end."""

    idle: float
    by_kernel: dict[str, float]


@contextmanager
def profilable_shards() -> Iterator[None]:
    """Start shards that `profile` can work on. Until it does, their profiler is not even set up."""
    usual_command = processes.shard_command

    def shard_command(*args: Any) -> list[str]:
        command = usual_command(*args)
        arguments = command[command.index("trifocal_shard") + 1 :]
        return [sys.executable, "-m", gpu_profiled_shard.__name__, *arguments]

    with patch.object(processes, "shard_command", shard_command):
        yield


async def profile(engine: Engine, shard: subprocess.Popen, seconds: float) -> tuple[ShardWork, Shares]:
    """Profile whatever the shard is doing."""
    started = engine.checkpoint.folder / gpu_profiled_shard.STARTED
    trace = engine.checkpoint.folder / gpu_profiled_shard.TRACE
    started.unlink(missing_ok=True)
    trace.unlink(missing_ok=True)

    async def tell(number: signal.Signals, answer: Path) -> None:
        shard.send_signal(number)
        await until(lambda: answer.exists() or shard.poll() is not None)
        if shard.poll() is not None:
            raise RuntimeError("the shard did not survive its profiler")

    await tell(signal.SIGUSR1, started)
    work = await watch(engine, seconds)
    await tell(signal.SIGUSR2, trace)
    return work, shares_of(read_spans(trace, engine.info.device))


def read_spans(trace: Path, device: str) -> list[Span]:
    events = json.loads(trace.read_bytes())["traceEvents"]
    work = [event for event in events if event.get("cat") in _WORK[device]]
    if not work:
        raise RuntimeError("the profiler saw no work on the device; on a GPU, CUPTI may be missing or forbidden")
    return [Span(event["ts"], event["ts"] + event["dur"], event["name"]) for event in work]


def shares_of(spans: list[Span]) -> Shares:
    """Where spans overlap, as a copy and a kernel may, the time counts once, for the one that began first."""
    spans = sorted(spans)
    whole = max(span.stop for span in spans) - spans[0].start
    by_kernel: dict[str, float] = defaultdict(float)
    busy_until = spans[0].start
    for span in spans:
        if span.stop > busy_until:
            by_kernel[span.name] += (span.stop - max(span.start, busy_until)) / whole
            busy_until = span.stop
    return Shares(1 - sum(by_kernel.values()), dict(by_kernel))


def print_profile(title: str, work: ShardWork, shares: Shares) -> None:
    step_ms = 1e3 * work.seconds / work.steps
    print(f"Profile of {title}: {step_ms:.1f} ms a step, of which the device is idle for {shares.idle:.0%}")
    ranked = sorted(shares.by_kernel.items(), key=lambda item: item[1], reverse=True)
    others = sum(share for _, share in ranked[_SHOWN_KERNELS:])
    for name, share in [*ranked[:_SHOWN_KERNELS], ("all others", others)]:
        short_name = re.sub(r"^void |(\w+|\(anonymous namespace\))::", "", name)[:_NAME_LENGTH]
        print(f"  {share:6.1%} {share * step_ms:7.2f} ms  {short_name}")
