"""A job that crashes, hangs or is cancelled costs one process, and nothing is left behind."""

import asyncio
import os
import resource
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import uvloop

from tests.support import worker_jobs
from trifocal_router.worker_process import (
    JobCrashedError,
    JobLimits,
    JobMemoryError,
    JobRaisedError,
    JobTimeoutError,
    WorkerProcess,
    WorkerUnavailableError,
)

LIMITS = JobLimits(cpu_seconds=60, memory_bytes=64 << 20)
ROUTER = """
import asyncio, sys
from tests.support import worker_jobs
from trifocal_router.worker_process import JobLimits, WorkerProcess
asyncio.run(WorkerProcess(worker_jobs.set_up, tuple).run((worker_jobs.meet, sys.argv[1]), JobLimits(60, 64 << 20)))
"""


class WaitingJob(NamedTuple):
    processes: list[psutil.Process]  # the job's own, its monitor and the helper
    writer: asyncio.StreamWriter


class Meeting:
    """Holds the jobs that run `self.job` until the test writes to them."""

    def __init__(self, path):
        self.path = path
        self.job = (worker_jobs.meet, path)
        self.arrivals = asyncio.Queue()
        self.writers = []

    async def greet(self, reader, writer):
        self.writers.append(writer)
        process = psutil.Process(int(await reader.readline()))
        self.arrivals.put_nowait(WaitingJob([process, *process.parents()[:2]], writer))

    async def next_job(self):
        return await asyncio.wait_for(self.arrivals.get(), 60)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def has_exited(process):
    """Return whether the process is gone, or is a zombie. An orphan is one until the system reaps it."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module", autouse=True)
def importable_jobs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        yield


@pytest.fixture(scope="module")
def shared_worker():
    worker = WorkerProcess(worker_jobs.set_up, tuple)
    yield worker
    worker.close()


@pytest.fixture
async def meeting():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long a path for a socket on macOS
        meeting = Meeting(f"{folder}/socket")
        async with await asyncio.start_unix_server(meeting.greet, meeting.path):
            yield meeting
            for writer in meeting.writers:
                writer.close()


async def test_large_jobs_and_results_pass(shared_worker):
    assert await shared_worker.run((bytes.upper, b"a" * (4 << 20)), LIMITS) == b"A" * (4 << 20)


async def test_a_job_has_a_lower_priority_and_dumps_no_core(shared_worker):
    assert await shared_worker.run((os.nice, 0), LIMITS) == min(os.nice(0) + 5, 19)
    assert await shared_worker.run((resource.getrlimit, resource.RLIMIT_CORE), LIMITS) == (0, 0)


@pytest.mark.parametrize(
    ("job", "limits", "error", "message"),
    [
        ((worker_jobs.segfault,), LIMITS, JobCrashedError, "Segmentation fault"),
        ((os._exit, 3), LIMITS, JobCrashedError, "status 3"),
        ((int, "x"), LIMITS, JobRaisedError, "ValueError"),
        ((worker_jobs.spin,), LIMITS._replace(cpu_seconds=0.05), JobTimeoutError, "0.05 s of CPU"),
        ((time.sleep, 600), LIMITS._replace(wall_seconds=0.05), JobTimeoutError, "0.05 s$"),
        ((worker_jobs.hold, 128 << 20), LIMITS, JobMemoryError, "64 MiB"),
    ],
)
async def test_failures_are_told_apart_and_spare_other_jobs(shared_worker, meeting, job, limits, error, message):
    bystander = asyncio.create_task(shared_worker.run(meeting.job, LIMITS))
    waiting = await meeting.next_job()
    with pytest.raises(error, match=message):
        await shared_worker.run(job, limits)
    waiting.writer.write(b"!")
    assert await bystander == b"!"


async def test_cancelling_ends_the_job_and_leaves_no_zombie(shared_worker, meeting):
    task = asyncio.create_task(shared_worker.run(meeting.job, LIMITS))
    *_, helper = (await meeting.next_job()).processes
    task.cancel()
    await until(lambda: not helper.children(recursive=True))
    assert not has_exited(helper)


async def test_the_signals_that_stop_a_server_are_ignored(shared_worker, meeting):
    task = asyncio.create_task(shared_worker.run(meeting.job, LIMITS))
    waiting = await meeting.next_job()
    for process in waiting.processes:
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGTERM)
    waiting.writer.write(b"!")
    assert await asyncio.wait_for(task, 60) == b"!"
    assert await shared_worker.run((os.getpgrp,), LIMITS) == waiting.processes[-1].pid


async def test_a_dead_helper_is_replaced_and_no_job_is_blamed(shared_worker, meeting):
    task = asyncio.create_task(shared_worker.run(meeting.job, LIMITS))
    *_, helper = (await meeting.next_job()).processes
    os.killpg(helper.pid, signal.SIGKILL)
    second_attempt = await meeting.next_job()
    second_attempt.writer.write(b"!")
    assert await task == b"!"
    assert not helper.is_running()

    second_attempt.processes[-1].kill()  # and now while it is idle
    helpers = await asyncio.gather(*(shared_worker.run((os.getpgrp,), LIMITS) for _ in range(4)))
    assert len(set(helpers)) == 1


async def test_a_set_up_that_fails_is_not_the_fault_of_the_job():
    worker = WorkerProcess(os._exit, lambda: (1,))
    with pytest.raises(WorkerUnavailableError, match="died 3 times"):
        await worker.run((), LIMITS)
    worker.close()


async def test_closing_ends_every_process_and_a_crash_prints_nothing(meeting, capfd):
    worker = WorkerProcess(worker_jobs.set_up, tuple)
    with pytest.raises(JobCrashedError):
        await worker.run((worker_jobs.segfault,), LIMITS)
    task = asyncio.create_task(worker.run(meeting.job, LIMITS))
    waiting = await meeting.next_job()
    worker.close()
    with pytest.raises(WorkerUnavailableError, match="closed"):
        await task
    await until(lambda: all(map(has_exited, waiting.processes)))
    assert capfd.readouterr().err == ""


async def test_every_process_ends_with_a_router_that_is_killed(meeting):
    router = await asyncio.create_subprocess_exec(sys.executable, "-c", ROUTER, meeting.path)
    waiting = await meeting.next_job()
    router.kill()
    await router.wait()
    await until(lambda: all(map(has_exited, waiting.processes)))


@pytest.mark.parametrize("run_loop", [asyncio.run, uvloop.run])
async def test_the_set_up_is_lazy_and_off_the_loop_and_outlives_its_first_job(run_loop):
    threads = []
    was_called = threading.Event()
    may_return = threading.Event()

    def arguments():
        threads.append(threading.current_thread())
        was_called.set()
        may_return.wait(60)
        return ()

    async def main():
        first = asyncio.create_task(worker.run((worker_jobs.spin,), LIMITS))
        await until(was_called.is_set)
        first.cancel()
        may_return.set()
        assert await worker.run((abs, -1), LIMITS) == 1
        assert len(threads) == 1
        assert threads[0] is not threading.current_thread()

    worker = WorkerProcess(worker_jobs.set_up, arguments)
    assert not threads
    try:
        await asyncio.to_thread(run_loop, main())
    finally:
        worker.close()
