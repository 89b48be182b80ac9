"""`trifocal serve` as a user runs it."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import grpc
import httpx
import psutil

from trifocal_proto import generate_pb2 as pb
from trifocal_proto.generate_pb2_grpc import ShardStub

COMMAND = [sys.executable, "-m", "trifocal"]


class Server:
    def __init__(self, process):
        self.process = process
        ready = re.match(r"Ready at (\S+)\. Try:", process.stdout.readline())
        assert ready, "the server did not start"
        self.url, self.suggestion = ready[1], process.stdout.readline()
        self.http = httpx.Client(base_url=self.url, timeout=600)
        self.router = psutil.Process(process.pid)
        (self.shard,) = self.router.children()
        self.socket = next(word for word in self.shard.cmdline() if word.startswith("--socket=")).partition("=")[2]

    def shard_health(self):
        with grpc.insecure_channel(f"unix:{self.socket}") as channel:
            return ShardStub(channel).Health(pb.HealthCall())

    def pages_in_use(self):
        """Waits up to ten seconds for them to be none."""
        with grpc.insecure_channel(f"unix:{self.socket}") as channel:
            pages = ShardStub(channel).Info(pb.InfoCall()).pages
        deadline = time.monotonic() + 10
        while (used := pages - self.shard_health().free_pages) and time.monotonic() < deadline:
            time.sleep(0.05)
        return used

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
    arguments = [*command, "serve", f"--model-id={model}", "--port=0", "--device=cpu", *flags]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()
