"""The resident memory of a process together with all its descendants."""

import math
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

import psutil

from tests.support.servers import is_shard

_SAMPLE_SECONDS = 0.025
_RUNAWAY_MIB = 4096  # of growth, at which a watch kills its processes to spare the machine


def process_tree(root: psutil.Process) -> list[psutil.Process]:
    """Return a process and its descendants, or nothing if it has ended."""
    try:
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def kill_tree(root: psutil.Process) -> None:
    for process in process_tree(root):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def resident_mib(processes: Iterable[psutil.Process]) -> float:
    """Return the sum of resident memory. A fork, which has its parent's command, adds only the pages of its own."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # it is just ending
            parent = process.parent()
            is_fork = parent is not None and parent.cmdline() == process.cmdline()
            total += process.memory_full_info().uss if is_fork else process.memory_info().rss
    return total / 2**20


class Watch:
    """Samples a process tree on a thread for the length of a `with`, for its peak growth and its shards' restarts."""

    def __init__(self, root: psutil.Process) -> None:
        self.growth_mib = 0.0
        self.restarts = 0
        self.kill_reason = ""
        self._root = root
        self._start_mib = resident_mib(process_tree(root))
        self._shards = set(filter(is_shard, process_tree(root)))  # all that have been seen
        self._ranks = len(self._shards)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()
        if not self.kill_reason:
            self._count_restarts()

    def kill(self, reason: str) -> None:
        """Kill all the processes. The shards that end thus do not count as restarts."""
        self._count_restarts()
        self.kill_reason = reason
        kill_tree(self._root)

    def _sample(self) -> None:
        while True:
            # They are listed before the wait, since a child between its vfork and its exec has all its parent's pages.
            processes = process_tree(self._root)
            if self._stop.wait(_SAMPLE_SECONDS):
                return
            self._shards.update(filter(is_shard, processes))
            self.growth_mib = max(self.growth_mib, resident_mib(processes) - self._start_mib)
            if self.growth_mib > _RUNAWAY_MIB:
                self.kill("it was killed for its growth")
                return

    def _count_restarts(self) -> None:
        """Count the shards that have ended, since a server that is stuck cannot be asked for its metrics."""
        ended = sum(not is_shard(shard) for shard in self._shards)
        self.restarts = math.ceil(ended / self._ranks)
