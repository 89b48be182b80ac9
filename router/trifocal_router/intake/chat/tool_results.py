"""Puts tool results in the order of their calls, since that is all by which a model can pair them."""

from collections import defaultdict, deque
from itertools import groupby
from typing import Any

from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.chat.turns import Turn

_MAX_QUOTED_CHARACTERS = 100


def order_tool_results(turns: list[Turn]) -> list[Turn]:
    """Return the turns with each run of results in the order of the calls, or refuse a run that no order can pair."""
    ordered: list[Turn] = []
    callers: list[Turn] = []  # messages in a row whose calls have had no results yet
    calls = _Calls([], set())
    for role, run in groupby(turns, key=lambda turn: turn.role):
        run_turns = list(run)
        if role == "tool":
            if callers:
                calls.earlier_ids.update(calls.ids)
                calls = _Calls(_awaited_calls(callers, run_turns), calls.earlier_ids)
                callers = []
            run_turns = calls.answer(run_turns)
        elif new_callers := [turn for turn in run_turns if turn.tool_calls]:
            calls.earlier_ids.update(call.get("id") for turn in callers for call in turn.tool_calls)
            callers = new_callers
        ordered += run_turns
    return ordered


def _awaited_calls(callers: list[Turn], results: list[Turn]) -> list[dict[str, Any]]:
    """Return the calls of some messages in a row, less those of the first ones if they were given up."""
    answered_ids = set(map(_call_id, results))
    is_answered = [any(call.get("id") in answered_ids for call in turn.tool_calls) for turn in callers]
    first = is_answered.index(True) if any(is_answered) else 0
    return [call for turn in callers[first:] for call in turn.tool_calls]


class _Calls:
    """The latest calls that the assistant has made together, and how many of them have their results."""

    def __init__(self, calls: list[dict[str, Any]], earlier_ids: set[str | None]) -> None:
        self.ids = [call.get("id") for call in calls]
        self.earlier_ids = earlier_ids
        self._names = [call["function"]["name"] for call in calls]
        self._place_by_id = {call_id: place for place, call_id in enumerate(self.ids)}
        self._have_ids = bool(calls) and all(self.ids) and len(self._place_by_id) == len(calls)
        self._open_places_by_name: defaultdict[str, deque[int]] = defaultdict(deque)
        for place, name in enumerate(self._names):
            self._open_places_by_name[name].append(place)
        self._answered = 0

    def answer(self, results: list[Turn]) -> list[Turn]:
        """Return the next results in the order of the calls: by their ids, or else by their names, or as they are."""
        first_place = self._answered
        self._answered += len(results)
        goes_by_id = self._have_ids and any(map(_call_id, results))
        found = map(self._place_of_id if goes_by_id else self._place_of_name, results)
        places = [place for place in found if place is not None]
        if len(places) < len(results) or len(self.ids) == 1:
            return results

        field = "tool_call_id" if goes_by_id else "name"
        labels = self.ids if goes_by_id else self._names
        placed = sorted(zip(places, results, strict=True), key=lambda pair: pair[0])
        for expected, (place, result) in enumerate(placed, first_place):
            if place < expected:
                raise _refusal(result, field, "and that call has a result already")
            if place > expected:
                earlier = _quoted(labels[expected])
                raise _refusal(result, field, f"but the earlier call {earlier} has no result before or beside it")
        return [result for _, result in placed]

    def _place_of_id(self, result: Turn) -> int | None:
        call_id = _call_id(result)
        can_only_mean_one = len(self.ids) == 1 and call_id not in self.earlier_ids
        if call_id not in self._place_by_id and not can_only_mean_one:
            raise _refusal(result, "tool_call_id", "which is the id of none of the calls before it")
        return self._place_by_id.get(call_id)

    def _place_of_name(self, result: Turn) -> int | None:
        open_places = self._open_places_by_name.get(result.fields.get("name", ""))
        return open_places.popleft() if open_places else None


def _call_id(result: Turn) -> str | None:
    return result.fields.get("tool_call_id")


def _refusal(result: Turn, field: str, reason: str) -> InvalidRequestError:
    value = _quoted(result.fields.get(field))
    return InvalidRequestError(f"`messages.{result.message_index}.{field}` is {value}, {reason}")


def _quoted(label: str | None) -> str:
    return repr(label)[:_MAX_QUOTED_CHARACTERS]
