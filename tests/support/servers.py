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

from trifocal_proto import generate_pb2 as pb
from trifocal_proto.generate_pb2_grpc import ShardStub

COMMAND = [sys.executable, "-m", "trifocal"]


def socket_of(shard):
    return next(word for word in shard.cmdline() if word.startswith("--listen=")).removeprefix("--listen=unix:")


def shard_health(path):
    with grpc.insecure_channel(f"unix:{path}") as channel:
        return ShardStub(channel).Health(pb.HealthCall())


def pages_in_use(path):
    """Waits up to ten seconds for them to be none."""
    with grpc.insecure_channel(f"unix:{path}") as channel:
        pages = ShardStub(channel).Info(pb.InfoCall()).pages
    deadline = time.monotonic() + 10
    while (used := pages - shard_health(path).free_pages) and time.monotonic() < deadline:
        time.sleep(0.05)
    return used


class Server:
    def __init__(self, process):
        self.process = process
        ready = re.match(r"Ready at (\S+)\. Try:", process.stdout.readline())
        assert ready, "the server did not start"
        self.url, self.suggestion = ready[1], process.stdout.readline()
        self.http = httpx.Client(base_url=self.url, timeout=600)
        self.router = psutil.Process(process.pid)

    @property
    def shards(self):
        return self.router.children()

    @property
    def shard(self):
        return self.shards[0]

    def shard_health(self):
        return shard_health(socket_of(self.shard))

    def metric(self, series):
        return float(re.search(rf"^{re.escape(series)} (.*)", self.http.get("/metrics").text, re.MULTILINE)[1])

    def pages_in_use(self):
        return pages_in_use(socket_of(self.shard))

    @contextmanager
    def stream(self, route, body):
        with self.http.stream("POST", route, json=body) as response:
            assert response.status_code == 200, response.read()
            lines = (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: "))
            yield (line if line == "[DONE]" else json.loads(line) for line in lines)

    def events(self, route, body):
        with self.stream(route, body) as events:
            return list(events)


@contextmanager
def serving(model, *flags, command=COMMAND, **popen):
    with started([*command, "serve", f"--model-id={model}", "--port=0", "--device=cpu", *flags], **popen) as server:
        yield server


@contextmanager
def started(arguments, **popen):
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()


def has_ended(process, seconds=20):
    deadline = time.monotonic() + seconds
    try:
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        pass
    return True


def free_ports(count=1):
    """The first of so many consecutive ports that nothing listens on."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, ExitStack() as others, suppress(OSError, OverflowError):
            port = first.getsockname()[1]
            for offset in range(1, count):
                others.enter_context(socket.create_server(("127.0.0.1", port + offset)))
            return port
