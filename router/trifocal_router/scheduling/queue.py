"""The requests that wait for admission, in a queue for each caller."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import NamedTuple

from trifocal_router.generation import Generation
from trifocal_router.scheduling.usage import Capacity

MAX_OVERTAKES = 32  # of a caller's oldest request by its more urgent ones


class Place(NamedTuple):
    """A request's place in the order, as the shard sees it too."""

    order_key: int
    request_id: int


class _Entry(NamedTuple):
    priority: int
    request_id: int


class CallerQueue:
    """One caller's waiting requests, of which there is at least one. They leave by priority, and then by arrival.

    The caller has one turn in each round. The request that takes the turn gets the round's number as its order key.
    """

    def __init__(self, caller: int, next_round: int, capacity: Capacity) -> None:
        self.caller = caller
        self.generations: dict[int, Generation] = {}  # by request id
        self._next_round = next_round
        self._capacity = capacity
        self._entries: list[_Entry] = []  # sorted
        self._overtakes = 0

    def add(self, request_id: int, generation: Generation) -> None:
        self.generations[request_id] = generation
        insort(self._entries, _Entry(generation.ticket.priority, request_id))
        if generation.order_key is not None:
            self._next_round = max(self._next_round, generation.order_key + 1)
        self._choose_head()

    def remove(self, request_id: int, takes_turn: bool) -> None:
        generation = self.generations[request_id]
        if takes_turn:
            is_oldest = request_id == min(self.generations)
            self._overtakes = 0 if is_oldest else self._overtakes + 1
            if generation.order_key is None:
                generation.order_key = self._next_round
                self._next_round += 1
        del self.generations[request_id]
        del self._entries[bisect_left(self._entries, _Entry(generation.ticket.priority, request_id))]
        if self.generations:
            self._choose_head()

    def _choose_head(self) -> None:
        """Set what admission reads of the request that is next."""
        is_overdue = self._overtakes >= MAX_OVERTAKES
        request_id = min(self.generations) if is_overdue else self._entries[0].request_id
        self.head = self.generations[request_id]
        self.place = Place(self._next_round if self.head.order_key is None else self.head.order_key, request_id)
        self.usage = self._capacity.usage_of(self.head)
        self.share = self._capacity.share_of(self.usage)  # which admission raises by what the caller has running


class WaitingQueue:
    """Callers take turns in rounds. A newcomer joins the round after the oldest that has a request left.

    So a newcomer waits for one or two of another's requests, however many that one has. And no request is ever put in
    the oldest round, so that round ends, and every request comes first in the end.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.callers: dict[int, CallerQueue] = {}  # those that have a request waiting
        self._capacity = capacity

    def add(self, generations: Mapping[int, Generation], others: Iterable[Generation]) -> None:
        """Queue requests by their ids. `others` are all that are not in the queue: running ones, and suspects."""
        last_rounds: dict[int, int] = {}  # by caller
        rounds = [self.first().place.order_key] if self.callers else []
        for generation in [*others, *generations.values()]:
            if generation.order_key is not None:
                caller = generation.ticket.caller
                last_rounds[caller] = max(last_rounds.get(caller, 0), generation.order_key)
                rounds.append(generation.order_key)
        oldest_round = min(rounds, default=0)

        for request_id, generation in generations.items():
            caller = generation.ticket.caller
            if caller not in self.callers:
                next_round = 1 + max(oldest_round, last_rounds.get(caller, 0))
                self.callers[caller] = CallerQueue(caller, next_round, self._capacity)
            self.callers[caller].add(request_id, generation)

    def discard(self, request_id: int, generation: Generation, takes_turn: bool = False) -> None:
        """Remove a request if it is here. One that `takes_turn` is being admitted, and has an order key afterwards."""
        queue = self.callers.get(generation.ticket.caller)
        if queue and request_id in queue.generations:
            queue.remove(request_id, takes_turn)
            if not queue.generations:
                del self.callers[queue.caller]

    def first(self) -> CallerQueue:
        """Return the caller whose turn it is. There must be one."""
        return min(self.callers.values(), key=attrgetter("place"))
