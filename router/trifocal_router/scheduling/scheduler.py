"""Decides which calls the shard gets next. It does no I/O."""

import heapq
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

from trifocal_proto import generate_pb2 as pb
from trifocal_router.errors import GenerationError
from trifocal_router.generation import Generation
from trifocal_router.scheduling.pace import Pace

Call = pb.FilterCall | pb.PrefillCall | pb.ConcatenateCall | pb.DecodeCall

_RUNNING, _JOINING = 0, 1  # batch ids
_TRIAL_STEPS = 16  # more than the replies that a crash can take with it


@dataclass
class _Turn:
    """A Prefill or Decode that has been sent and has not ended, and what it brings that the shard's news lacks."""

    steps_left: int = 1
    pages: int = 0
    digests: set[bytes] = field(default_factory=set)


class Scheduler:
    """Keeps one turn queued behind the one that is running, so that the model never waits for the router."""

    def __init__(self, shard: pb.ShardInfo, max_stall_seconds: float) -> None:
        self.waiting: dict[int, Generation] = {}
        self.running: dict[int, Generation] = {}
        self._order: list[int] = []  # a heap of the queued ids; those that have left are skipped when they surface
        self._suspects: dict[int, int] = {}  # each with the count of generated tokens that will clear it
        self._max_stall_seconds = max_stall_seconds
        self._request_ids = count()
        self.reset(shard)

    def reset(self, shard: pb.ShardInfo) -> None:
        """Call this for a new shard, which knows nothing of earlier calls."""
        self._unwanted: list[pb.FilterCall.Rows] = []
        self._turns: deque[_Turn] = deque()
        self._news = pb.StepReply(free_pages=shard.pages)  # the shard's latest reply
        self._page_size = shard.page_size
        self._pace = Pace(shard, self._max_stall_seconds)
        self._call_numbers = count()

    @property
    def awaits_reply(self) -> bool:
        return bool(self._turns)

    def submit(self, generation: Generation) -> int:
        request_id = next(self._request_ids)
        self._enqueue(request_id, generation)
        return request_id

    def forget(self, request_id: int) -> None:
        """Call this when a generation ends, for whatever reason."""
        self.waiting.pop(request_id, None)
        self._suspects.pop(request_id, None)
        generation = self.running.pop(request_id, None)
        if generation and not all(choice.finish for choice in generation.choices):
            self._unwanted.append(pb.FilterCall.Rows(request_id=request_id))

    def suspect(self, request_ids: Iterable[int], cause: str) -> bool:
        """The shard has lost these requests to an error or a crash. Returns whether the culprit is now known.

        Each is run again alone, until it is past where it was. One that brings the shard down again there fails.
        """
        found = False
        for request_id in [id_ for id_ in request_ids if id_ in self.running]:
            generation = self.running.pop(request_id)
            if request_id in self._suspects:
                found = True
                generation.end(GenerationError(f"the request failed twice, the second time alone: {cause}"))
            else:
                self._suspects[request_id] = generation.generated_tokens + _TRIAL_STEPS * generation.params.rows
                self._enqueue(request_id, generation, "crash")
        return found

    def next_calls(self) -> list[Call]:
        """The calls to make now, in order, if any. Ask again whenever something has happened."""
        if len(self._turns) > 1 or (self._turns and self._turns[0].steps_left > self._pace.lead_steps):
            return []
        if self._suspects:
            if self._turns:  # a request can be sent back to the queue only when none of its tokens is on its way
                return []
            self._isolate()
        calls: list[Call] = []
        if self._unwanted:
            calls.append(pb.FilterCall(rows=self._unwanted))
            self._unwanted = []
        turn = _Turn()
        requests = self._admit(turn)
        if requests or (self.running and (self._news.waiting_rows or any(sent.pages for sent in self._turns))):
            prefill = pb.PrefillCall(batch_id=_RUNNING, new_batch_id=_JOINING, requests=requests)
            prefill.flops, prefill.idle_flops = self._pace.flops, self._pace.idle_flops
            self._add_pixels(prefill, turn)
            calls += [prefill, pb.ConcatenateCall(batch_ids=[_RUNNING, _JOINING])]
        elif self.running:
            turn.steps_left = self._pace.decode_steps
            calls.append(pb.DecodeCall(batch_id=_RUNNING, steps=turn.steps_left))
        if self.running:
            self._turns.append(turn)
        for call in calls:
            call.number = next(self._call_numbers)
        return calls

    def handle_reply(self, reply: pb.StepReply) -> None:
        """Take a reply to the oldest turn."""
        self._news = reply
        self._pace.observe(reply)
        turn = self._turns[0]
        turn.steps_left, turn.pages, turn.digests = turn.steps_left - 1, 0, set()
        for done in reply.prompts_done:
            if generation := self.running.get(done.request_id):
                generation.note_prompt(done)
        for token in reply.tokens:
            if (generation := self.running.get(token.request_id)) and generation.add(token) == "stop_string":
                self._unwanted.append(pb.FilterCall.Rows(request_id=token.request_id, choice=token.choice))
        for failure in reply.failures:
            if generation := self.running.get(failure.request_id):
                generation.end(GenerationError(failure.message))
        for request_id in reply.preempted:
            if generation := self.running.pop(request_id, None):
                self._enqueue(request_id, generation, "preemption")
        if reply.error:
            self.suspect(reply.suspects, reply.error)

    def end_call(self) -> None:
        self._turns.popleft()

    def _enqueue(self, request_id: int, generation: Generation, cause: str | None = None) -> None:
        self.waiting[request_id] = generation
        heapq.heappush(self._order, request_id)
        generation.timeline.enter("queue", cause)

    def _isolate(self) -> None:
        """Clear a suspect that has come far enough. While any is left, take all but the oldest out of the shard."""
        for request_id, generation in self.running.items():
            if generation.generated_tokens >= self._suspects.get(request_id, math.inf):
                del self._suspects[request_id]
        for request_id in self.running.keys() - {min(self._suspects)} if self._suspects else ():
            self._unwanted.append(pb.FilterCall.Rows(request_id=request_id))
            self._enqueue(request_id, self.running.pop(request_id), "crash")

    def _admit(self, turn: _Turn) -> list[pb.NewRequest]:
        """Oldest first, while there is room for what they need now. What they may need later is left to preemption."""
        room = self._news.free_pages - sum(sent.pages for sent in self._turns)
        requests = []
        while (request_id := self._next_in_line()) is not None:
            pages = self.waiting[request_id].pages_to_start(self._page_size)
            if turn.pages + pages > room and self.running:
                break
            turn.pages += pages
            generation = self.running[request_id] = self.waiting.pop(request_id)
            generation.timeline.enter("prefill")
            requests.append(generation.message(request_id))
        return requests

    def _next_in_line(self) -> int | None:
        if self._suspects:
            return None if self.running else min(self._suspects)
        while self._order and self._order[0] not in self.waiting:
            heapq.heappop(self._order)
        return self._order[0] if self._order else None

    def _add_pixels(self, call: pb.PrefillCall, turn: _Turn) -> None:
        for wanted in self._news.wanted_images:
            generation = self.running.get(wanted.request_id)
            if generation and not any(wanted.digest in sent.digests for sent in self._turns):
                image = next(image for _, image in generation.prompt.images if image.digest == wanted.digest)
                call.pixels.add(digest=image.digest, data=image.pixels.tobytes())
                turn.digests.add(image.digest)
