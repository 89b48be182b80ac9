"""Finds the request that made a shard fail."""

from typing import NamedTuple

from trifocal_router.generation import Generation

_TRIAL_STEPS = 16  # more than the replies that a crash can take with it


class _Suspect(NamedTuple):
    generation: Generation
    tokens_to_clear: int


class Quarantine:
    """The requests that were in a shard when it failed. Each has a trial, in which it runs alone.

    A suspect is cleared once it is past where it was. One that is lost again during its trial is the culprit.
    """

    def __init__(self) -> None:
        self._suspects: dict[int, _Suspect] = {}  # by request id

    def __len__(self) -> int:
        return len(self._suspects)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._suspects

    def add(self, request_id: int, generation: Generation) -> None:
        tokens_to_clear = generation.generated_tokens + _TRIAL_STEPS * generation.params.rows
        self._suspects[request_id] = _Suspect(generation, tokens_to_clear)

    def discard(self, request_id: int) -> None:
        self._suspects.pop(request_id, None)

    def clear_if_passed(self, request_id: int) -> None:
        suspect = self._suspects.get(request_id)
        if suspect and suspect.generation.generated_tokens >= suspect.tokens_to_clear:
            del self._suspects[request_id]

    def on_trial(self) -> int | None:
        """Return the id of the one request that may run now, or None if there is no suspect and all may."""
        by_arrival = sorted(self._suspects)  # which decides between equal order keys
        return min(by_arrival, key=lambda request_id: self._suspects[request_id].generation.order_key, default=None)
