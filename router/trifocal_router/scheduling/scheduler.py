"""Continuous batching: admits requests, and decides which calls the shard gets next."""

import sys
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

from trifocal_proto import generate_pb2 as pb
from trifocal_router.errors import GenerationError, InvalidRequestError
from trifocal_router.generation import Generation
from trifocal_router.scheduling.admission import Admission
from trifocal_router.scheduling.new_request import new_request
from trifocal_router.scheduling.pace import Pace
from trifocal_router.scheduling.pixel_transfers import PixelTransfers
from trifocal_router.scheduling.quarantine import Quarantine
from trifocal_router.scheduling.queue import WaitingQueue
from trifocal_router.scheduling.step_share import share_step
from trifocal_router.scheduling.usage import Capacity, rows_within
from trifocal_router.telemetry import metrics

Call = pb.FilterCall | pb.PrefillCall | pb.ConcatenateCall | pb.DecodeCall

_RUNNING_BATCH = 0
_JOINING_BATCH = 1
_TRIAL_BATCH = 2


@dataclass
class _CallInFlight:
    """A Prefill or Decode that has been sent and has not ended."""

    steps_left: int = 1
    lead_steps: int = 0  # with so many left, the next call is due
    is_long: bool = False  # so the next call is also due as soon as there is something to tell the shard
    suspect: int | None = None  # the id of the request that it works on alone
    # What it brings to the shard, until a reply accounts for that.
    has_new_requests: bool = False
    pages: int = 0
    pixel_digests: set[bytes] = field(default_factory=set)


class Scheduler:
    """Owns every request from the end of its intake to its last token. Each is either `waiting` or `running`.

    It keeps one call queued behind the one that the shard is on, so that the model never waits for the router. It
    does no I/O: the `Engine` sends its calls and the uploads of its `pixels`, and brings the replies.
    """

    def __init__(
        self, shard: pb.ShardInfo, max_stall_seconds: float, max_rows: int, max_running: int | None = None
    ) -> None:
        # By request id. One that waits is in the queue, unless it is a suspect or is not ready.
        self.waiting: dict[int, Generation] = {}
        self.running: dict[int, Generation] = {}  # those that the shard has, or is being sent
        self.quarantine = Quarantine()
        self._max_stall_seconds = max_stall_seconds
        self._max_rows = max_rows
        self._max_running = max_running or sys.maxsize
        self._request_ids = count()
        self.reset(shard)

    def reset(self, shard: pb.ShardInfo) -> None:
        """Start with a new shard, which knows nothing of earlier calls."""
        self._filter = pb.FilterCall()  # what the shard is yet to hear of
        self._filtered_pages = 0
        self._leaving: set[int] = set()  # running requests that the shard has been told to preempt
        self._in_flight: deque[_CallInFlight] = deque()
        self._last_reply = pb.StepReply(free_pages=shard.pages)
        rows = rows_within(shard, self._max_rows)
        self._capacity = Capacity(rows, shard.pages, self._max_running, shard.page_size, shard.states)
        self._can_cut_calls_short = shard.ranks == 1  # a lone rank ends a Decode when the next call arrives
        self._pace = Pace(shard, self._max_stall_seconds)
        self.pixels = PixelTransfers(shard.pages * shard.page_size)
        self._call_numbers = count()
        self._queue = WaitingQueue(self._capacity)
        self._unqueued = [request_id for request_id in self.waiting if request_id not in self.quarantine]

    # Requests.

    def submit(self, generation: Generation) -> int:
        """Queue a request, and return its id."""
        request_id = next(self._request_ids)
        self._enqueue(request_id, generation)
        self.pixels.offer(request_id, (placed.image for placed in generation.prompt.images))
        return request_id

    def forget(self, request_id: int) -> None:
        """Remove a request that has ended, for whatever reason."""
        self.quarantine.discard(request_id)
        self.pixels.release(request_id)
        if generation := self.waiting.pop(request_id, None):
            self._queue.discard(request_id, generation)
        generation = self.running.pop(request_id, None)
        if generation and generation.open_choices():
            self._filter.rows.add(request_id=request_id)
            if request_id not in self._leaving:
                self._filtered_pages += self._capacity.usage_of(generation).pages
        self._leaving.discard(request_id)

    def drop_grammar(self, grammar_id: int) -> None:
        """Have the shard drop a grammar that no request names any more, after the calls that may have named it."""
        self._filter.grammar_ids.append(grammar_id)

    def suspect(self, request_ids: Iterable[int], cause: str) -> None:
        """Queue the requests that a shard lost to an error or a crash. Those that it was working on are suspects."""
        tried = self._in_flight[0].suspect if self._in_flight else None
        for request_id in request_ids:
            if request_id not in self.running:
                continue
            if request_id == tried:
                error = GenerationError(f"the request failed twice, the second time alone: {cause}")
                self.running[request_id].end(error)
                continue
            if tried is None and request_id not in self.quarantine:
                self.quarantine.add(request_id, self.running[request_id])
            self._requeue(request_id, "crash")

    # Calls and replies.

    @property
    def awaits_reply(self) -> bool:
        return bool(self._in_flight) or self.pixels.is_uploading

    def next_calls(self) -> list[Call]:
        """Return the calls to make now, in order, if any. Ask again whenever something has happened."""
        if not self._is_call_due():
            return []
        self._queue_the_ready()
        calls: list[Call] = []
        self._filter.upload_ids.extend(self.pixels.take_unused_upload_ids())
        if self._has_filter():
            calls.append(self._filter)
            self._filter = pb.FilterCall()
        if self.quarantine.clear_if_passed():
            calls.append(pb.ConcatenateCall(batch_ids=[_RUNNING_BATCH, _TRIAL_BATCH]))
        if self.quarantine.is_trials_turn:
            calls += self._trial_calls() or self._usual_calls()
        else:
            calls += self._usual_calls() or self._trial_calls()
        for call in calls:
            call.number = next(self._call_numbers)
        return calls

    def handle_reply(self, reply: pb.StepReply) -> None:
        """Take one step's reply to the oldest call in flight."""
        self._last_reply = reply
        self._pace.observe(reply)
        call = self._in_flight[0]
        call.steps_left -= 1
        call.has_new_requests = False
        call.pages = 0
        call.pixel_digests.clear()
        if self.quarantine:
            self.quarantine.note_step(reply, is_trial=call.suspect is not None)

        step_tokens = len(reply.tokens)
        for done in reply.prompts_done:
            if generation := self.running.get(done.request_id):
                if not generation.has_started:
                    step_tokens += len(generation.prompt) - done.cached_tokens
                generation.note_prompt(done)
                self.pixels.release(done.request_id)
        if step_tokens:
            metrics.STEP_TOKENS.observe(step_tokens)
        for token in reply.tokens:
            if generation := self.running.get(token.request_id):
                finish = generation.add(token)
                if finish and not token.finish:  # the router ended it, and the shard would go on
                    self._filter.rows.add(request_id=token.request_id, choice=token.choice)
        for request_id, length in reply.beam_lengths.items():
            if generation := self.running.get(request_id):
                generation.beam_length = length
        for failure in reply.failures:
            if failure.request_id in self.running:
                self._handle_failure(failure)
        for request_id in reply.preempted:
            if request_id in self.running:
                self._requeue(request_id, "preemption")
        if reply.error:
            self.suspect(reply.suspects, reply.error)
        for wanted in reply.wanted_images:
            self._send_wanted(wanted)

    def end_call(self) -> None:
        """Note that the oldest Prefill or Decode in flight has sent its last reply."""
        self._in_flight.popleft()

    def _handle_failure(self, failure: pb.StepReply.Failure) -> None:
        generation = self.running[failure.request_id]
        if failure.is_requests_fault:
            generation.end(InvalidRequestError(failure.message))
        elif not (failure.grammar_gave_up and generation.grammar_lease):
            generation.end(GenerationError(failure.message))
        elif generation.grammar_lease.replace_failed_copy(failure.after_drafts):
            generation.drafts.broke_grammar |= failure.after_drafts
            self._requeue(failure.request_id, "grammar failure")
        else:
            generation.end(InvalidRequestError(failure.message))

    def _send_wanted(self, wanted: pb.StepReply.WantedImage) -> None:
        generation = self.running.get(wanted.request_id)
        is_on_its_way = any(wanted.digest in call.pixel_digests for call in self._in_flight)
        if generation and not is_on_its_way:
            image = next(image for _, image in generation.prompt.images if image.digest == wanted.digest)
            self.pixels.demand(wanted.request_id, image)

    def _is_call_due(self) -> bool:
        if not self._in_flight:
            return True
        if self.quarantine:
            return False  # a failure can be blamed on a call only if it is the only one
        if self._last_reply.prefilling_rows:  # so slices are full, and a newcomer should wait for as few as may be
            if self._last_reply.is_step_launched:
                return False  # the device has the next one queued already
            if not any(each.has_started for each in self.running.values()):
                return False  # while nothing decodes, they are so long that the round trip costs little
        if len(self._in_flight) > 1:
            return False
        call = self._in_flight[0]
        if call.is_long and (self.waiting or self._has_filter()):
            return True
        return call.steps_left <= call.lead_steps

    def _has_filter(self) -> bool:
        return bool(self._filter.rows or self._filter.grammar_ids or self._filter.upload_ids)

    # The queue.

    def _enqueue(self, request_id: int, generation: Generation, cause: str | None = None) -> None:
        self.waiting[request_id] = generation
        if request_id not in self.quarantine:
            self._unqueued.append(request_id)
        generation.timeline.enter("queue", cause)

    def _requeue(self, request_id: int, cause: str) -> None:
        self._leaving.discard(request_id)
        self.quarantine.interrupt(request_id)
        self.pixels.release(request_id)
        self.running[request_id].beam_length = 0
        self._enqueue(request_id, self.running.pop(request_id), cause)

    def _queue_the_ready(self) -> None:
        """Put the requests that have come or come back in the queue, once the shard has their grammar and uploads."""
        if not self._unqueued:
            return
        unqueued = {key: self.waiting[key] for key in self._unqueued if key in self.waiting}
        uploading = self.pixels.awaiting_uploads()
        ready = {key: each for key, each in unqueued.items() if each.is_ready and key not in uploading}
        self._unqueued = [key for key in unqueued if key not in ready]
        if ready:
            not_ready = [unqueued[key] for key in self._unqueued]
            self._queue.add(ready, [*self.running.values(), *self.quarantine.generations(), *not_ready])

    def _new_admission(self) -> Admission:
        """Requests are admitted by what they need now. Later needs are met by preemption."""
        staying = {key: generation for key, generation in self.running.items() if key not in self._leaving}
        promised_pages = sum(call.pages for call in self._in_flight) - self._filtered_pages
        return Admission(staying, self._last_reply.free_pages - promised_pages, self._capacity)

    # The steps.

    def _usual_calls(self) -> list[Call]:
        """Return the calls for the next steps of all but a suspect, or none if they have nothing to do."""
        on_trial = self.quarantine.on_trial
        admission = None
        if self._queue.callers:
            admission = self._new_admission()
            admission.admit_waiting(self._queue, on_trial)
        has_admitted = bool(admission and admission.admitted)
        if not has_admitted and all(request_id == on_trial for request_id in self.running):
            return []
        if not has_admitted and self._only_awaits_upload():
            return []
        self._take_in(admission)
        others = [generation for request_id, generation in self.running.items() if request_id != on_trial]
        row_limit, rows = share_step(others, self._pace.quick_rows)
        call = _CallInFlight(lead_steps=self._pace.lead_steps(rows))
        # Only a Prefill can be synchronous. The failure of a step left on the device would be blamed on the suspect.
        if has_admitted or self.quarantine or self._has_prompt_work():
            prefill = pb.PrefillCall(batch_id=_RUNNING_BATCH, rows_per_caller=row_limit)
            if on_trial is not None:
                prefill.except_request = on_trial
            return self._prefill_calls(prefill, admission, call)
        call.is_long = self._can_cut_calls_short and not self.waiting and not row_limit
        call.steps_left = self._pace.long_decode_steps(rows) if call.is_long else self._pace.decode_steps(rows)
        self._begin_call(call)
        return [pb.DecodeCall(batch_id=_RUNNING_BATCH, steps=call.steps_left, rows_per_caller=row_limit)]

    def _trial_calls(self) -> list[Call]:
        """Return the calls for a suspect's next step, or none if there is no suspect that can run."""
        admission = None
        if self.quarantine.on_trial is None:
            request_id = self.quarantine.next_suspect()
            if request_id is None:
                return []
            admission = self._new_admission()
            if not admission.admit_suspect(request_id, self.waiting[request_id]):
                return []
            self._take_in(admission)
            self.quarantine.on_trial = request_id
        suspect = self.quarantine.on_trial
        prefill = pb.PrefillCall(batch_id=_TRIAL_BATCH, only_request=suspect)
        return self._prefill_calls(prefill, admission, _CallInFlight(suspect=suspect))

    def _take_in(self, admission: Admission | None) -> None:
        for request_id in admission.admitted if admission else ():
            self.running[request_id] = self.waiting.pop(request_id)
            self.running[request_id].timeline.enter("prefill")

    def _has_prompt_work(self) -> bool:
        return self._last_reply.prefilling_rows > 0 or any(call.has_new_requests for call in self._in_flight)

    def _only_awaits_upload(self) -> bool:
        """Return whether steps would be empty until an upload ends. A suspect's go on, so that it can be blamed."""
        reply = self._last_reply
        if self.quarantine or reply.prompt_flops or reply.is_step_launched or not reply.wanted_images:
            return False
        if self.pixels.awaiting_uploads().isdisjoint(self.running) or self.pixels.ready_for(self.running):
            return False
        return not any(generation.has_started for generation in self.running.values())

    def _prefill_calls(self, prefill: pb.PrefillCall, admission: Admission | None, call: _CallInFlight) -> list[Call]:
        """Fill in a Prefill, and return it with a Concatenate for the rows that may join its batch."""
        if admission:
            prefill.requests.extend(new_request(self.running[each], each) for each in admission.admitted)
            prefill.preempt.extend(admission.preempted)
            self._leaving.update(admission.preempted)
            call.has_new_requests = bool(admission.admitted)
            call.pages = admission.pages

        prefill.new_batch_id = _JOINING_BATCH
        prefill.synchronous = bool(self.quarantine)
        prefill.flops = self._pace.flops(is_shared=bool(prefill.rows_per_caller))
        has_two_batches = self.quarantine.on_trial is not None and len(self.running) > 1  # so the other one waits
        joins_other_prompts = call.has_new_requests and self._last_reply.prefilling_rows > 0
        prefill.idle_flops = prefill.flops if has_two_batches or joins_other_prompts else self._pace.idle_flops
        call.pixel_digests = self.pixels.add_to(prefill, self.running)
        self._begin_call(call)
        return [prefill, pb.ConcatenateCall(batch_ids=[prefill.batch_id, _JOINING_BATCH])]

    def _begin_call(self, call: _CallInFlight) -> None:
        call.pages -= self._filtered_pages
        self._filtered_pages = 0
        self._in_flight.append(call)
