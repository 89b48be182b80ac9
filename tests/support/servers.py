"""`trifocal serve` as a user runs it."""

import json
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import grpc
import httpx
import psutil

from tests.support.forks import ForkedProcess, forked_children
from trifocal_proto import generate_pb2 as pb
from trifocal_proto.generate_pb2_grpc import ShardStub

COMMAND = [sys.executable, "-m", "trifocal"]


def socket_of(shard):
    """Return the path of the Unix socket on a shard's command line."""
    flag = next(word for word in shard.cmdline() if word.startswith("--listen="))
    return flag.removeprefix("--listen=unix:")


def is_shard(process):
    """Return whether a process has a shard's command line. One that is just ending has none."""
    try:
        return "trifocal_shard" in process.cmdline()
    except psutil.NoSuchProcess:
        return False


def shard_health(path):
    with grpc.insecure_channel(f"unix:{path}") as channel:
        return ShardStub(channel).Health(pb.HealthCall())


def pages_in_use(path):
    """Return how many of a shard's pages are in use, after waiting up to ten seconds for all to be free."""
    with grpc.insecure_channel(f"unix:{path}") as channel:
        pages = ShardStub(channel).Info(pb.InfoCall()).pages
    deadline = time.monotonic() + 10
    while True:
        used = pages - shard_health(path).free_pages
        if not used or time.monotonic() > deadline:
            return used
        time.sleep(0.05)


class Server:
    """A server that has said it is ready, with an HTTP client for it and a view of its processes."""

    def __init__(self, process):
        self.process = process
        ready = re.match(r"Ready at (\S+)\. Try:", process.stdout.readline())
        assert ready, "the server did not start"
        self.url = ready[1]
        self.suggestion = process.stdout.readline()
        self.http = httpx.Client(base_url=self.url, timeout=600)
        self.router = psutil.Process(process.pid)

    @property
    def shards(self):
        if isinstance(self.process, ForkedProcess):
            return forked_children(self.router)  # only shards are forked, so no other child has a stand-in
        return self._shard_children

    @property
    def shard(self):
        return self.shards[0]

    @property
    def _shard_children(self):
        """Return the router's children that are shards, or the stand-ins of forked ones, which have their commands."""
        return [child for child in self.router.children() if is_shard(child)]

    @property
    def _shard_socket(self):
        return socket_of(self._shard_children[0])

    def shard_health(self):
        return shard_health(self._shard_socket)

    def pages_in_use(self):
        return pages_in_use(self._shard_socket)

    def metric(self, series):
        return float(re.search(rf"^{re.escape(series)} (.*)", self.http.get("/metrics").text, re.MULTILINE)[1])

    @contextmanager
    def stream(self, route, body):
        with self.http.stream("POST", route, json=body) as response:
            assert response.status_code == 200, response.read()
            lines = (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: "))
            yield (line if line == "[DONE]" else json.loads(line) for line in lines)

    def events(self, route, body):
        with self.stream(route, body) as events:
            return list(events)


def serving(model, *flags, command=COMMAND, forked=False, **popen):
    """Run `trifocal serve` on the CPU and a free port, as a context manager that gives a `Server`."""
    arguments = [*command, "serve", f"--model-id={model}", "--port=0", "--device=cpu", *flags]
    return started(arguments, forked=forked, **popen)


@contextmanager
def started(arguments, forked=False, **popen):
    """Run a command that serves. `forked` saves its imports and those of its shards; `forks.py` says what differs."""
    start = ForkedProcess if forked else subprocess.Popen
    with start(arguments, stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()


def has_ended(process, seconds=20):
    """Return whether a process ends within so many seconds."""
    deadline = time.monotonic() + seconds
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
    return True


def free_ports(count=1):
    """Return the first of so many consecutive ports that nothing listens on."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, ExitStack() as others, suppress(OSError, OverflowError):
            port = first.getsockname()[1]
            for offset in range(1, count):
                others.enter_context(socket.create_server(("127.0.0.1", port + offset)))
            return port
