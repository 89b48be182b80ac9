"""The helper process behind a `WorkerProcess`.

For each job the helper forks a monitor, and the monitor forks the job's process. The monitor runs no risky code, so it
is always there to kill the job when the router hangs up, and to say how the job ended.
"""

import contextlib
import gc
import os
import pickle
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil

from trifocal_router.worker_process import (
    JobCrashedError,
    JobError,
    JobLimits,
    JobMemoryError,
    JobRaisedError,
    JobTimeoutError,
    Reply,
)

_NICENESS = 5
_READ_BYTES = 1 << 16
_OUT_OF_MEMORY_MESSAGES = (b"memory allocation of", b"bad_alloc")  # what Rust and C++ print before they abort


def main() -> None:
    """Do the set-up, and then start a monitor for each socket that the router sends, until the router is gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a router that is draining still has jobs
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    control = socket.socket(fileno=int(sys.argv[1]))
    try:
        set_up, arguments = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # the router died while it sent them
        return
    work = set_up(*arguments)
    del arguments
    gc.freeze()  # or a collection in a job would copy the pages that it shares with the helper

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so the kernel reaps the monitors
    while True:
        _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not descriptors:
            return
        with socket.socket(fileno=descriptors[0]) as channel:
            if os.fork() == 0:
                try:
                    control.close()
                    _monitor(channel, work)
                finally:
                    os._exit(0)


def _monitor(channel: socket.socket, work: Callable[[Any], Any]) -> None:
    """Read one job from the channel, run it in a new process, and reply."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with channel.makefile("rb") as stream:
        job, limits = pickle.load(stream)
    reply_reader, reply_writer = os.pipe()
    stderr_reader, stderr_writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            channel.close()
            os.dup2(stderr_writer, 2)
            reply = _run(work, job, limits)
            signal.setitimer(signal.ITIMER_PROF, 0)
            with open(reply_writer, "wb") as pipe:
                pipe.write(reply)
        finally:
            os._exit(0)
    os.close(reply_writer)  # the other stays open, so that stderr is readable only when it has data

    try:
        reply, stderr = _read_output(channel, reply_reader, stderr_reader, limits.wall_seconds)
    except (TimeoutError, ConnectionError):  # in the second case, nobody reads the reply
        os.kill(pid, signal.SIGKILL)
        reply = pickle.dumps(Reply(error=JobTimeoutError(f"it took more than {limits.wall_seconds:g} s")))

    if reply:
        _send(channel, reply)  # first, since a large process takes milliseconds to exit
        os.waitpid(pid, 0)
    else:
        _, status = os.waitpid(pid, 0)
        _send(channel, pickle.dumps(Reply(error=_explain(os.waitstatus_to_exitcode(status), stderr, limits))))


def _send(channel: socket.socket, reply: bytes) -> None:
    """Send the reply, unless the router has hung up, and close the channel."""
    with channel, contextlib.suppress(OSError):
        channel.sendall(reply)


def _run(work: Callable[[Any], Any], job: Any, limits: JobLimits) -> bytes:
    """Put this process under the limits, do the job, and return the pickled reply."""
    with contextlib.suppress(PermissionError):
        os.nice(_NICENESS)
    if sys.platform == "linux":
        ceiling = psutil.Process().memory_info().data + limits.memory_bytes
        with contextlib.suppress(ValueError):  # the system's own limit is lower
            resource.setrlimit(resource.RLIMIT_DATA, (ceiling, ceiling))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, whatever code it is in
    signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds)
    try:
        return pickle.dumps(Reply(work(job)))
    except MemoryError:
        return pickle.dumps(Reply(error=_memory_error(limits)))
    except BaseException as error:  # a panic in Rust is not an `Exception`
        return pickle.dumps(Reply(error=JobRaisedError(repr(error))))


def _read_output(channel: socket.socket, reply_pipe: int, stderr_pipe: int, seconds: float) -> tuple[bytes, bytes]:
    """Return the job's reply (empty if it died) and the end of its stderr. Raise if it is late or cancelled."""
    deadline = time.monotonic() + seconds
    sources = [channel.fileno(), stderr_pipe, reply_pipe]
    reply = bytearray()
    stderr = b""
    while time.monotonic() < deadline:
        ready, _, _ = select.select(sources, [], [], max(deadline - time.monotonic(), 0))
        if channel.fileno() in ready:  # the router sends nothing after the job, so it has hung up
            raise ConnectionError
        if stderr_pipe in ready:
            stderr = (stderr + os.read(stderr_pipe, _READ_BYTES))[-_READ_BYTES:]
        if reply_pipe in ready:
            chunk = os.read(reply_pipe, _READ_BYTES)
            if not chunk:
                return bytes(reply), stderr
            reply += chunk
    raise TimeoutError


def _explain(exit_code: int, stderr: bytes, limits: JobLimits) -> JobError:
    """Return the error for a job whose process did not end normally."""
    if exit_code == -signal.SIGPROF:
        return JobTimeoutError(f"it took more than {limits.cpu_seconds:g} s of CPU time")
    if any(message in stderr for message in _OUT_OF_MEMORY_MESSAGES):
        return _memory_error(limits)
    if exit_code < 0:
        return JobCrashedError(f"its process was ended by a signal: {signal.strsignal(-exit_code)}")
    return JobCrashedError(f"its process exited with status {exit_code}")


def _memory_error(limits: JobLimits) -> JobMemoryError:
    return JobMemoryError(f"it needs more than {limits.memory_bytes >> 20} MiB of memory")


if __name__ == "__main__":
    main()
