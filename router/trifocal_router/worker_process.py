"""Runs native code that a user's input can crash or hang, in processes whose loss costs nothing.

This is the router's side, and `worker_main` is the other. Each job has a socket of its own. The router writes the job
to it and reads one `Reply`, or closes it to cancel the job.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, BinaryIO, Generic, NamedTuple, TypeVar

import psutil

from trifocal_telemetry.cores import thread_variables

Job = TypeVar("Job")
Result = TypeVar("Result")

_ATTEMPTS = 3  # at a job whose helper dies under it
_WRITE_BYTES = 1 << 20


class JobLimits(NamedTuple):
    """What one job may use."""

    cpu_seconds: float
    memory_bytes: int  # resident, beyond what the set-up left and the job's own bytes
    wall_seconds: float = 120  # for a job that hangs without using the CPU


class JobError(Exception):
    """A job gave no result. The job is to blame."""


class JobCrashedError(JobError):
    """A job's process died, as on a segmentation fault."""


class JobRaisedError(JobError):
    """A job raised an exception, whose `repr` is the message."""


class JobMemoryError(JobError):
    """A job passed its limit on memory."""


class JobTimeoutError(JobError):
    """A job passed its limit on CPU time or on wall-clock time."""


class WorkerUnavailableError(RuntimeError):
    """The helper process keeps dying, or has been closed. The job is not to blame."""


class Reply(NamedTuple):
    """How a job ended."""

    result: Any = None
    error: JobError | None = None


class WorkerProcess(Generic[Job, Result]):
    """Owns a helper process that does an expensive set-up once, and then forks for each job.

    The helper starts with the first job, is replaced if it dies, and exits when this process does. Any number of jobs
    may run at once, so it is for the caller to bound them.
    """

    def __init__(self, set_up: Callable[..., Callable[[Job], Result]], arguments: Callable[[], tuple]) -> None:
        """Start nothing yet. The helper will call `set_up(*arguments())` to get the function that does a job.

        `arguments` is called in this process, off the event loop. `set_up` must be importable by its name, and must
        start no threads, since they would not survive a fork. Arguments, jobs and results are pickled.
        """
        self._set_up = set_up
        self._arguments = arguments
        self._thread = ThreadPoolExecutor(1, "worker-process")  # until `close`, it alone touches `_helper`
        self._helper: _Helper | None = None
        self._is_closed = False

    async def run(self, job: Job, limits: JobLimits, stdin: BinaryIO | None = None) -> Result:
        """Return the job's result, or raise a `JobError`. Cancelling this kills the job's process.

        `stdin` is a file that the job gets as its standard input, with no copy. Jobs share its position.
        """
        message = pickled_pieces((job, limits))
        failed_helper = None
        for _ in range(_ATTEMPTS):
            helper, reply = await self._attempt(message, stdin, failed_helper)
            if reply is None:
                failed_helper = helper
            elif reply.error:
                raise reply.error
            else:
                return reply.result
        raise WorkerUnavailableError(f"the worker process died {_ATTEMPTS} times in a row")

    def close(self) -> None:
        """End the helper and its jobs, whose callers get a `WorkerUnavailableError`."""
        self._is_closed = True
        self._thread.shutdown()
        self._stop_helper()

    async def _attempt(
        self, message: list[bytes], stdin: BinaryIO | None, failed_helper: "_Helper | None"
    ) -> "tuple[_Helper, Reply | None]":
        """Send a job once. Return the helper that got it, and the reply if one came."""
        self._check_open()
        ours, theirs = socket.socketpair()
        with ours:
            handing_over = self._thread.submit(self._hand_over, theirs, stdin, failed_helper)
            handing_over.add_done_callback(lambda _: theirs.close())  # not sooner, even if this task is cancelled
            helper = await asyncio.wrap_future(handing_over)
            return helper, await _exchange(ours, message)

    def _hand_over(self, channel: socket.socket, stdin: BinaryIO | None, failed_helper: "_Helper | None") -> "_Helper":
        """Give a job's socket to the helper, which is first started if there is none or it is the one that failed."""
        self._check_open()
        if self._helper is failed_helper:
            self._stop_helper()
        if self._helper is None:
            self._helper = _Helper(pickle.dumps((self._set_up, self._arguments())))
        self._helper.send(channel, stdin)
        return self._helper

    def _stop_helper(self) -> None:
        if self._helper:
            self._helper.stop()
            self._helper = None

    def _check_open(self) -> None:
        if self._is_closed:
            raise WorkerUnavailableError("the worker process has been closed")


class _Helper:
    """One helper process. Its methods block, and ignore its death, which shows as a job without a reply."""

    def __init__(self, set_up: bytes) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "trifocal_router.worker_main", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=os.environ | thread_variables(),  # for NumPy's BLAS
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # out of Ctrl-C's reach, and in one process group with its jobs
            )
        assert self._process.stdin
        with contextlib.suppress(ConnectionError), self._process.stdin as stdin:
            stdin.write(set_up)

    def send(self, channel: socket.socket, stdin: BinaryIO | None) -> None:
        """Pass a job's socket and its standard input to the helper."""
        descriptors = [channel.fileno(), stdin.fileno()] if stdin else [channel.fileno()]
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self._control, [b"j"], descriptors)

    def stop(self) -> None:
        """Kill the helper and its jobs. It is reaped only here, so until then its id cannot be another's."""
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._control.close()


def pickled_pieces(value: Any) -> list[bytes]:
    """Return a pickle in pieces, among which large bytes and arrays are not copied."""
    pieces: list[bytes] = []
    pickle.dump(value, SimpleNamespace(write=pieces.append), protocol=5)
    return pieces


def private_bytes(process: psutil.Process) -> int:
    """Return a process's resident memory, less the pages of libraries where the system counts those apart."""
    try:
        memory = process.memory_info()
    except psutil.NoSuchProcess:  # on macOS, a zombie too
        return 0
    return memory.rss - getattr(memory, "shared", 0)


async def _exchange(channel: socket.socket, message: list[bytes]) -> Reply | None:
    """Send a job and return its reply, or None if the other side died before it had sent all of it."""
    reader, writer = await asyncio.open_unix_connection(sock=channel.dup())
    try:
        for piece in message:
            for start in range(0, len(piece), _WRITE_BYTES):
                writer.write(memoryview(piece)[start : start + _WRITE_BYTES])
                await writer.drain()
        return pickle.loads(await reader.read())
    except (OSError, EOFError, pickle.UnpicklingError):
        return None
    finally:
        writer.transport.abort()
