"""Continuous batching: admits requests, and decides which calls the shard gets next."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

from trifocal_proto import generate_pb2 as pb
from trifocal_router.errors import GenerationError
from trifocal_router.generation import Generation
from trifocal_router.scheduling.new_request import new_request, pages_to_start
from trifocal_router.scheduling.pace import Pace
from trifocal_router.scheduling.quarantine import Quarantine
from trifocal_router.scheduling.queue import WaitingQueue

Call = pb.FilterCall | pb.PrefillCall | pb.ConcatenateCall | pb.DecodeCall

_RUNNING_BATCH = 0
_JOINING_BATCH = 1


@dataclass
class _CallInFlight:
    """A Prefill or Decode that has been sent and has not ended."""

    steps_left: int = 1
    # What it brings to the shard, until a reply accounts for that.
    pages: int = 0
    pixel_digests: set[bytes] = field(default_factory=set)


class Scheduler:
    """Owns every request from the end of its intake to its last token. Each is either `waiting` or `running`.

    It keeps one call queued behind the one that the shard is on, so that the model never waits for the router. It
    does no I/O: the `Engine` sends its calls and brings the replies.
    """

    def __init__(self, shard: pb.ShardInfo, max_stall_seconds: float) -> None:
        self.waiting = WaitingQueue()
        self.running: dict[int, Generation] = {}  # by request id: those that the shard has, or is being sent
        self.quarantine = Quarantine()
        self._max_stall_seconds = max_stall_seconds
        self._request_ids = count()
        self.reset(shard)

    def reset(self, shard: pb.ShardInfo) -> None:
        """Start with a new shard, which knows nothing of earlier calls."""
        self._rows_to_filter: list[pb.FilterCall.Rows] = []
        self._in_flight: deque[_CallInFlight] = deque()
        self._last_reply = pb.StepReply(free_pages=shard.pages)
        self._page_size = shard.page_size
        self._pace = Pace(shard, self._max_stall_seconds)
        self._call_numbers = count()

    # Requests.

    def submit(self, generation: Generation, order_key: int | None = None) -> int:
        """Queue a request, and return its id. Without an order key, it comes after those that came before it.

        The key alone decides who is admitted first and preempted last, here and in the shard.
        """
        request_id = next(self._request_ids)
        generation.order_key = request_id if order_key is None else order_key
        self._enqueue(request_id, generation)
        return request_id

    def forget(self, request_id: int) -> None:
        """Remove a request that has ended, for whatever reason."""
        self.waiting.discard(request_id)
        self.quarantine.discard(request_id)
        generation = self.running.pop(request_id, None)
        if generation and generation.open_choices():
            self._rows_to_filter.append(pb.FilterCall.Rows(request_id=request_id))

    def suspect(self, request_ids: Iterable[int], cause: str) -> bool:
        """Quarantine the requests that a shard lost to an error or a crash. Return whether the culprit is now known."""
        is_culprit_known = False
        for request_id in request_ids:
            generation = self.running.pop(request_id, None)
            if generation is None:
                continue
            if request_id in self.quarantine:
                is_culprit_known = True
                generation.end(GenerationError(f"the request failed twice, the second time alone: {cause}"))
            else:
                self.quarantine.add(request_id, generation)
                self._enqueue(request_id, generation, "crash")
        return is_culprit_known

    # Calls and replies.

    @property
    def awaits_reply(self) -> bool:
        return bool(self._in_flight)

    def next_calls(self) -> list[Call]:
        """Return the calls to make now, in order, if any. Ask again whenever something has happened."""
        if not self._is_call_due():
            return []
        if self.quarantine:
            self._clear_shard_for_trial()

        calls: list[Call] = []
        if self._rows_to_filter:
            calls.append(pb.FilterCall(rows=self._rows_to_filter))
            self._rows_to_filter = []
        in_flight = _CallInFlight()
        admitted = self._admit(in_flight)
        if self.running:
            if admitted or self._has_prompt_work():
                calls += self._prefill_calls(admitted, in_flight)
            else:
                in_flight.steps_left = self._pace.decode_steps
                calls.append(pb.DecodeCall(batch_id=_RUNNING_BATCH, steps=in_flight.steps_left))
            self._in_flight.append(in_flight)
        for call in calls:
            call.number = next(self._call_numbers)
        return calls

    def handle_reply(self, reply: pb.StepReply) -> None:
        """Take one step's reply to the oldest call in flight."""
        self._last_reply = reply
        self._pace.observe(reply)
        call = self._in_flight[0]
        call.steps_left -= 1
        call.pages = 0
        call.pixel_digests.clear()

        for done in reply.prompts_done:
            if generation := self.running.get(done.request_id):
                generation.note_prompt(done)
        for token in reply.tokens:
            if generation := self.running.get(token.request_id):
                finish = generation.add(token)
                if finish == "stop_string":
                    self._rows_to_filter.append(pb.FilterCall.Rows(request_id=token.request_id, choice=token.choice))
        for failure in reply.failures:
            if generation := self.running.get(failure.request_id):
                generation.end(GenerationError(failure.message))
        for request_id in reply.preempted:  # which the shard chose, in `StepScheduler._preempt_last`
            if request_id in self.running:
                self._enqueue(request_id, self.running.pop(request_id), "preemption")
        if reply.error:
            self.suspect(reply.suspects, reply.error)

    def end_call(self) -> None:
        """Note that the oldest Prefill or Decode in flight has sent its last reply."""
        self._in_flight.popleft()

    def _is_call_due(self) -> bool:
        if not self._in_flight:
            return True
        if self.quarantine:
            return False  # a request can be sent back to the queue only when none of its tokens is on its way
        return len(self._in_flight) == 1 and self._in_flight[0].steps_left <= self._pace.lead_steps

    def _enqueue(self, request_id: int, generation: Generation, cause: str | None = None) -> None:
        self.waiting.add(request_id, generation)
        generation.timeline.enter("queue", cause)

    def _clear_shard_for_trial(self) -> None:
        """While any suspect is left, take all but the one on trial out of the shard."""
        for request_id in self.running:
            self.quarantine.clear_if_passed(request_id)
        on_trial = self.quarantine.on_trial()
        if on_trial is None:
            return
        for request_id in self.running.keys() - {on_trial}:
            self._rows_to_filter.append(pb.FilterCall.Rows(request_id=request_id))
            self._enqueue(request_id, self.running.pop(request_id), "crash")

    def _admit(self, in_flight: _CallInFlight) -> list[pb.NewRequest]:
        """Admit requests in order, while there are pages for what they need now. Later needs are met by preemption."""
        free_pages = self._last_reply.free_pages - sum(call.pages for call in self._in_flight)
        admitted = []
        while (request_id := self._next_to_admit()) is not None:
            generation = self.waiting[request_id]
            pages = pages_to_start(generation, self._page_size)
            if in_flight.pages + pages > free_pages and self.running:
                break
            in_flight.pages += pages
            self.waiting.discard(request_id)
            self.running[request_id] = generation
            generation.timeline.enter("prefill")
            admitted.append(new_request(generation, request_id))
        return admitted

    def _next_to_admit(self) -> int | None:
        if not self.quarantine:
            return self.waiting.first()
        return None if self.running else self.quarantine.on_trial()

    def _has_prompt_work(self) -> bool:
        return self._last_reply.prefilling_rows > 0 or any(call.pages for call in self._in_flight)

    def _prefill_calls(self, admitted: list[pb.NewRequest], in_flight: _CallInFlight) -> list[Call]:
        """Return a Prefill with the pixels that the shard asked for, and a Concatenate for the rows that may join."""
        prefill = pb.PrefillCall(
            batch_id=_RUNNING_BATCH,
            new_batch_id=_JOINING_BATCH,
            requests=admitted,
            flops=self._pace.flops,
            idle_flops=self._pace.idle_flops,
        )
        for wanted in self._last_reply.wanted_images:
            generation = self.running.get(wanted.request_id)
            is_on_its_way = any(wanted.digest in call.pixel_digests for call in self._in_flight)
            if generation and not is_on_its_way:
                image = next(image for _, image in generation.prompt.images if image.digest == wanted.digest)
                prefill.pixels.add(digest=image.digest, data=image.pixels.tobytes())
                in_flight.pixel_digests.add(image.digest)
        return [prefill, pb.ConcatenateCall(batch_ids=[_RUNNING_BATCH, _JOINING_BATCH])]
