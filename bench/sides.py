"""Servers that take turns: all stay loaded, and all but one are stopped, so that none spins beside another.

`python -m bench.sides FOLDER [MODEL]` writes the model that they serve.
"""

import json
import os
import shlex
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import httpx
import psutil

from bench.processor import best_dtype
from tests.support.servers import free_ports
from trifocal_models.loading.hub import find_checkpoint
from trifocal_router.options import CPU_MODEL

OUTPUT = Path("build")  # for the sides' logs, and the figures
SERVE = f"{shlex.quote(sys.executable)} -m trifocal serve --device cpu --model-id {{model}} --port {{port}}"
START_SECONDS = 1800  # the most that a side may take to become ready
_BITS_BY_MARK = {"q8": 8, "int8": 8, "q4": 4, "int4": 4}  # in a side's name


def write_model(folder: Path, model: str = CPU_MODEL) -> Path:
    """Fill a folder with a SmolVLM, set to a `longest_edge` of 1024."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in find_checkpoint(model).folder.iterdir():
        if file.name == "preprocessor_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | {"size": {"longest_edge": 1024}}))
        elif not (folder / file.name).exists():
            (folder / file.name).symlink_to(file)
    return folder


class Side:
    """One server in a comparison. Once it is ready, its processes run only inside `turn`."""

    def __init__(self, name: str, command: str, model: Path) -> None:
        port = str(free_ports())
        self.name = name
        self.bits = next((bits for mark, bits in _BITS_BY_MARK.items() if mark in name.lower()), 16)
        self.url = f"http://127.0.0.1:{port}"
        self.ready_seconds = 0.0  # that the last start took
        command = command.replace("{port}", port).replace("{dtype}", best_dtype())
        self._command = [word.replace("{model}", str(model)) for word in shlex.split(command)]

    @contextmanager
    def started(self, log: IO[str]) -> Iterator[None]:
        """Start the server, and stop its processes as soon as it is ready."""
        began = time.perf_counter()
        self._process = psutil.Popen(self._command, stdout=log, stderr=log, start_new_session=True)
        try:
            with httpx.Client(timeout=60) as http:
                while not self._is_ready(http):
                    waited = time.perf_counter() - began
                    is_starting = self._process.poll() is None and waited < START_SECONDS
                    assert is_starting, f"{self.name} did not start; see {log.name}"
                    time.sleep(max(0.02, waited / 200))  # no oftener than the figure needs: a poll takes CPU time
            self.ready_seconds = time.perf_counter() - began
            self._signal(signal.SIGSTOP)
            yield
        finally:
            self._signal(signal.SIGKILL)
            self._process.wait()

    @contextmanager
    def turn(self, settle_seconds: float = 0.5) -> Iterator[None]:
        """Let the server run. It gets `settle_seconds` at each end, for its timers and to drop what was cancelled."""
        self._signal(signal.SIGCONT)
        time.sleep(settle_seconds)
        try:
            yield
        finally:
            time.sleep(settle_seconds)
            self._signal(signal.SIGSTOP)

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._processes())

    def largest_process_bytes(self) -> tuple[int, int]:
        """Return the most that the largest process has had resident, and what it has now. This needs Linux."""
        largest = max(self._processes(), key=lambda process: process.memory_info().rss)
        status = dict(line.split(":", 1) for line in Path(f"/proc/{largest.pid}/status").read_text().splitlines())
        peak, resident = (1024 * int(status[name].removesuffix("kB")) for name in ("VmHWM", "VmRSS"))
        return peak, resident

    def _processes(self) -> list[psutil.Process]:
        try:
            return [self._process, *self._process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def _signal(self, number: int) -> None:
        for process in self._processes():
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)

    def _is_ready(self, http: httpx.Client) -> bool:
        try:
            return http.get(f"{self.url}/health").status_code == 200
        except httpx.TransportError:
            return False


def peer_sides(peers: Sequence[str], model: Path) -> list[Side]:
    """Return a side for each NAME=COMMAND."""
    sides = []
    for peer in peers:
        name, command = peer.split("=", 1)
        if "{dtype}" in command:
            print(f"{name} runs in {best_dtype()}", flush=True)
        sides.append(Side(name, command, model))
    return sides


if __name__ == "__main__":
    write_model(Path(sys.argv[1]), *sys.argv[2:])
