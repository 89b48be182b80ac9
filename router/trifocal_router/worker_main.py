"""The helper process behind a `WorkerProcess`.

For each job the helper forks a monitor, and the monitor forks the job's process. The monitor runs no risky code, so it
is always there to kill the job when the router hangs up or a limit is passed, and to say how the job ended.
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
    pickled_pieces,
    private_bytes,
)

_NICENESS = 5
_READ_BYTES = 1 << 16
# Memory is watched, and not limited by the system: a decoder whose allocation fails may go on, and give wrong frames.
_WATCH_SECONDS = 0.005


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
        _, descriptors, _, _ = socket.recv_fds(control, 1, 2)
        if not descriptors:
            return
        channel_descriptor, *inputs = descriptors
        with socket.socket(fileno=channel_descriptor) as channel:
            if os.fork() == 0:
                try:
                    control.close()
                    if inputs:
                        os.dup2(inputs[0], sys.stdin.fileno())
                    _monitor(channel, work)
                finally:
                    os._exit(0)
        if inputs:
            os.close(inputs[0])


def _monitor(channel: socket.socket, work: Callable[[Any], Any]) -> None:
    """Read one job from the channel, run it in a new process, and reply."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with channel.makefile("rb") as stream:
        job, limits = pickle.load(stream)
    reply_reader, reply_writer = os.pipe()
    bytes_before = private_bytes(psutil.Process())
    pid = os.fork()
    if pid == 0:
        try:
            channel.close()
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            pieces = _run(work, job, limits)
            signal.setitimer(signal.ITIMER_PROF, 0)
            with open(reply_writer, "wb") as pipe:
                pipe.writelines(pieces)
        finally:
            os._exit(0)
    os.close(reply_writer)

    try:
        reply = _watch(psutil.Process(pid), channel, reply_reader, limits, bytes_before)
    except JobError as error:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)  # so that its memory is free when the router hears of it
        _send(channel, pickle.dumps(Reply(error=error)))
        return

    if reply:
        _send(channel, reply)  # first, since a large process takes milliseconds to exit
        os.waitpid(pid, 0)
    else:
        _, status = os.waitpid(pid, 0)
        _send(channel, pickle.dumps(Reply(error=_explain(os.waitstatus_to_exitcode(status), limits))))


def _send(channel: socket.socket, reply: bytes | bytearray) -> None:
    """Send the reply, unless the router has hung up, and close the channel."""
    with channel, contextlib.suppress(OSError):
        channel.sendall(reply)


def _run(work: Callable[[Any], Any], job: Any, limits: JobLimits) -> list[bytes]:
    """Limit this process's CPU time, do the job, and return the pickled reply."""
    with contextlib.suppress(PermissionError):
        os.nice(_NICENESS)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, whatever code it is in
    signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds)
    try:
        return pickled_pieces(Reply(work(job)))
    except BaseException as error:  # a panic in Rust is not an `Exception`
        return pickled_pieces(Reply(error=JobRaisedError(repr(error))))


def _watch(
    process: psutil.Process, channel: socket.socket, reply_pipe: int, limits: JobLimits, bytes_before: int
) -> bytearray:
    """Return the job's reply, which is empty if it died. Raise if it is late, too large or cancelled."""
    deadline = time.monotonic() + limits.wall_seconds
    reply = bytearray()
    while time.monotonic() < deadline:
        ready, _, _ = select.select([channel.fileno(), reply_pipe], [], [], _WATCH_SECONDS)
        if channel.fileno() in ready:  # the router sends nothing after the job, so it has hung up
            raise JobError("it was cancelled")
        if reply_pipe in ready:
            chunk = os.read(reply_pipe, _READ_BYTES)
            if not chunk:
                return reply
            reply += chunk
        elif private_bytes(process) - bytes_before > limits.memory_bytes:
            raise JobMemoryError(f"it needs more than {limits.memory_bytes >> 20} MiB of memory")
    raise JobTimeoutError(f"it took more than {limits.wall_seconds:g} s")


def _explain(exit_code: int, limits: JobLimits) -> JobError:
    """Return the error for a job whose process did not end normally."""
    if exit_code == -signal.SIGPROF:
        return JobTimeoutError(f"it took more than {limits.cpu_seconds:g} s of CPU time")
    if exit_code < 0:
        return JobCrashedError(f"its process was ended by a signal: {signal.strsignal(-exit_code)}")
    return JobCrashedError(f"its process exited with status {exit_code}")


if __name__ == "__main__":
    main()
