"""The requests that wait for admission."""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

from trifocal_router.generation import Generation


class _QueueEntry(NamedTuple):
    order_key: int
    request_id: int


class WaitingQueue:
    """Gives out the request with the lowest order key. One that is preempted thus returns to the place that it had."""

    def __init__(self) -> None:
        self._generations: dict[int, Generation] = {}  # by request id
        self._heap: list[_QueueEntry] = []  # that of a request that has left is dropped when it comes to the top

    def __len__(self) -> int:
        return len(self._generations)

    def __getitem__(self, request_id: int) -> Generation:
        return self._generations[request_id]

    def values(self) -> Iterable[Generation]:
        return self._generations.values()

    def add(self, request_id: int, generation: Generation) -> None:
        self._generations[request_id] = generation
        heapq.heappush(self._heap, _QueueEntry(generation.order_key, request_id))

    def discard(self, request_id: int) -> None:
        self._generations.pop(request_id, None)

    def first(self) -> int | None:
        """Return the id of the request that is next, or None if none waits."""
        while self._heap and self._heap[0].request_id not in self._generations:
            heapq.heappop(self._heap)
        return self._heap[0].request_id if self._heap else None
