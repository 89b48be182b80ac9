"""Trifocal's processes, started in a moment by forking one that has already imported everything.

They run the same `main` as any other. Two things differ from a new interpreter: a router has torch in its memory, and
variables that a library reads as it is imported (`HF_HUB_OFFLINE`, `NUMBA_*`) keep the test run's values.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_ADDRESS_VARIABLE = "TRIFOCAL_TEST_FORK_SERVER"
_CLIENT = Path(__file__).with_name("fork_client.py")
_ROOT = Path(__file__).parents[2]


def fork_server_address():
    """Return the fork server's socket. The first call starts the server, which this process's children then share."""
    if _ADDRESS_VARIABLE not in os.environ:
        _start_fork_server()
    return Path(os.environ[_ADDRESS_VARIABLE])


@cache  # which holds the server's standard input open until this process ends
def _start_fork_server():
    address = os.path.join(tempfile.mkdtemp(prefix="trifocal-forks-"), "socket")
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, "-m", "tests.support.fork_server", str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            cwd=_ROOT,
            start_new_session=True,
        )
    os.environ[_ADDRESS_VARIABLE] = address
    return server


class ForkedProcess:
    """A `Popen` for `python -m MODULE ...` or `python -c SOURCE ...`. The shards that it starts are forked too.

    The child of this process is only a stand-in, `fork_client.py`, whose streams and exit status are the command's.
    `pid` and signals are those of the process that runs the command.
    """

    def __init__(self, command, env=None, **popen):
        address = fork_server_address()
        environment = dict(os.environ if env is None else env) | {_ADDRESS_VARIABLE: str(address)}
        read_end, write_end = os.pipe()
        client = [sys.executable, "-I", "-S", _CLIENT, address, str(write_end), *command]
        self._stand_in = subprocess.Popen(client, env=environment, pass_fds=[write_end], **popen)
        os.close(write_end)
        with open(read_end) as pipe:
            reply = pipe.read()
        assert reply, "the fork server has failed"
        self.pid = int(reply)
        _pid_file(self._stand_in.pid).write_text(reply)

    def __getattr__(self, name):
        return getattr(self._stand_in, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stand_in.__exit__(*exception)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run_forked(command, **popen):
    """Run a command to its end, as `subprocess.run(command, capture_output=True, text=True)` would."""
    with ForkedProcess(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen) as process:
        stdout, stderr = process.communicate()
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def forked_children(parent):
    """Return the living processes that a forked process has started, as `parent.children()` would for any other."""
    children = []
    for stand_in in parent.children():
        with suppress(FileNotFoundError, ValueError, psutil.NoSuchProcess):  # it is just starting, or has ended
            children.append(psutil.Process(int(_pid_file(stand_in.pid).read_text())))
    return children


def _pid_file(stand_in_pid):
    return fork_server_address().with_name(f"{stand_in_pid}.pid")
