"""Servers that take turns: all stay loaded, and all but one are stopped, so that none spins beside another."""

import json
import os
import shlex
import signal
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.support.servers import free_ports
from trifocal_models.loading.hub import find_checkpoint
from trifocal_router.options import CPU_MODEL


def write_model(folder):
    """SmolVLM with a `longest_edge` of 1024."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in find_checkpoint(CPU_MODEL).folder.iterdir():
        if file.name == "preprocessor_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | {"size": {"longest_edge": 1024}}))
        elif not (folder / file.name).exists():
            (folder / file.name).symlink_to(file)
    return folder


class Side:
    def __init__(self, name, command, model):
        self.name, self.is_8_bit = name, any(mark in name.lower() for mark in ("q8", "int8"))
        port = free_ports()
        self.url, self._command = (
            f"http://127.0.0.1:{port}",
            [w.replace("{port}", str(port)).replace("{model}", str(model)) for w in shlex.split(command)],
        )

    @contextmanager
    def started(self, log):
        """It is stopped once it is ready."""
        began = time.perf_counter()
        self._process = process = psutil.Popen(self._command, stdout=log, stderr=log, start_new_session=True)
        try:
            with httpx.Client(timeout=60) as http:
                while not self._is_ready(http):
                    assert process.poll() is None and time.perf_counter() < began + 1800, (
                        f"{self.name} did not start; see {log.name}"
                    )
                    time.sleep(0.2)
            self.ready_seconds = time.perf_counter() - began
            self._signal(signal.SIGSTOP)
            yield
        finally:
            self._signal(signal.SIGKILL)
            process.wait()

    @contextmanager
    def turn(self):
        self._signal(signal.SIGCONT)
        time.sleep(0.5)
        try:
            yield
        finally:
            time.sleep(0.5)  # to drop what was cancelled
            self._signal(signal.SIGSTOP)

    def resident_bytes(self):
        return sum(process.memory_info().rss for process in self._family())

    def _family(self):
        with suppress(psutil.NoSuchProcess):
            return [self._process, *self._process.children(recursive=True)]
        return []

    def _signal(self, number):
        for process in self._family():
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)

    def _is_ready(self, http):
        with suppress(httpx.TransportError):
            return http.get(f"{self.url}/health").status_code == 200


if __name__ == "__main__":
    write_model(Path(sys.argv[1]))
