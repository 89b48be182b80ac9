"""Finds the request that made a shard fail, while the others are served."""

from collections import Counter
from dataclasses import dataclass

from trifocal_proto import generate_pb2 as pb
from trifocal_router.generation import Generation

_TRIAL_STEPS = 16  # more than the replies that a crash can take with it
# A beam search starts again from its prompt, so it is tried for a fixed number of steps, and for more each time.
_BEAM_TRIAL_STEPS = 64
_BEAM_TRIAL_GROWTH = 8


@dataclass
class _Suspect:
    generation: Generation
    tokens_to_clear: int  # that it must have generated; under beam search, that its trial must have decoded
    decoded: int = 0

    @property
    def has_passed(self) -> bool:
        tokens = self.decoded if self.generation.params.beam_width else self.generation.generated_tokens
        return tokens >= self.tokens_to_clear

    @property
    def trial_tokens(self) -> int:
        return len(self.generation.prompt) + self.tokens_to_clear


class Quarantine:
    """The requests that a shard was working on when it failed. One at a time has a trial.

    In its trial a suspect has steps of its own, which get half of the time. It is cleared once it is past where it
    was. If the shard fails again in one of those steps, it is the culprit.
    """

    def __init__(self) -> None:
        self.on_trial: int | None = None  # the id of the suspect that is in the shard
        self._suspects: dict[int, _Suspect] = {}  # by request id
        self._seconds_ahead = 0.0  # that the trials have had more than the others

    def __len__(self) -> int:
        return len(self._suspects)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._suspects

    def add(self, request_id: int, generation: Generation) -> None:
        params = generation.params
        if params.beam_width:
            tokens = _BEAM_TRIAL_STEPS * _BEAM_TRIAL_GROWTH**generation.trials * params.rows
        else:
            tokens = generation.generated_tokens + _TRIAL_STEPS * params.rows
        generation.trials += 1
        self._suspects[request_id] = _Suspect(generation, tokens)

    def discard(self, request_id: int) -> None:
        self.interrupt(request_id)
        self._suspects.pop(request_id, None)

    def interrupt(self, request_id: int) -> None:
        """Note that a request has left the shard. If it was on trial, it will be tried anew."""
        if request_id == self.on_trial:
            self._suspects[request_id].decoded = 0
            self.on_trial = None

    def next_suspect(self) -> int | None:
        """Return the id of the suspect to try next, or None if none can be admitted now.

        The caller whose trials are the shortest together goes first, so that nobody waits for another's backlog.
        """
        of_caller: Counter[int] = Counter()
        for suspect in self._suspects.values():
            of_caller[suspect.generation.ticket.caller] += suspect.trial_tokens

        def cost(request_id: int) -> tuple[int, int]:
            suspect = self._suspects[request_id]
            return of_caller[suspect.generation.ticket.caller], suspect.trial_tokens

        ready = [request_id for request_id, suspect in self._suspects.items() if suspect.generation.is_ready]
        return min(ready, key=cost, default=None)

    def generations(self) -> list[Generation]:
        return [suspect.generation for suspect in self._suspects.values()]

    @property
    def is_trials_turn(self) -> bool:
        return bool(self._suspects) and self._seconds_ahead <= 0

    def note_step(self, reply: pb.StepReply, is_trial: bool) -> None:
        """Count a step's time for its side. A side that had nothing to do saves no time up for later."""
        if not is_trial:
            self._seconds_ahead = max(self._seconds_ahead, 0) - reply.seconds
            return
        self._seconds_ahead = min(self._seconds_ahead, 0) + reply.seconds
        if self.on_trial is not None:
            self._suspects[self.on_trial].decoded += reply.decoded_rows

    def clear_if_passed(self) -> bool:
        """End the trial if the suspect has passed it, and return whether it has."""
        if self.on_trial is None or not self._suspects[self.on_trial].has_passed:
            return False
        self.discard(self.on_trial)
        return True
