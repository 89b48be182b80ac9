"""Puts tool results in the order of their calls, since that is all by which a model can pair them."""

from itertools import groupby

from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.chat.turns import Turn

_MAX_QUOTED_CHARACTERS = 100


def order_tool_results(turns: list[Turn]) -> list[Turn]:
    """Return the turns with each run of results sorted by `tool_call_id`, or refuse a run that no order can pair."""
    ordered: list[Turn] = []
    calls = _Calls([], set())
    for role, run in groupby(turns, key=lambda turn: turn.role):
        run_turns = list(run)
        if role == "tool":
            run_turns = calls.answer(run_turns)
        elif call_ids := [call.get("id") for turn in run_turns for call in turn.tool_calls]:
            calls.earlier_ids.update(calls.ids)
            calls = _Calls(call_ids, calls.earlier_ids)
        ordered += run_turns
    return ordered


class _Calls:
    """The latest calls that the assistant has made together, and how many of them have their results."""

    def __init__(self, ids: list[str | None], earlier_ids: set[str | None]) -> None:
        self.ids = ids
        self.earlier_ids = earlier_ids
        self._places = {call_id: place for place, call_id in enumerate(ids)}
        self._have_ids = bool(ids) and all(ids) and len(self._places) == len(ids)
        self._answered = 0

    def answer(self, results: list[Turn]) -> list[Turn]:
        """Return the next results in the order of the calls. Without ids to go by, they are taken to be in it."""
        first_place = self._answered
        self._answered += len(results)
        if not self._have_ids or not any(map(_call_id, results)):
            return results

        for result in results:
            call_id = _call_id(result)
            can_only_mean_one = len(self.ids) == 1 and call_id not in self.earlier_ids
            if call_id not in self._places and not can_only_mean_one:
                raise _refusal(result, "which is the id of none of the calls before it")
        if len(self.ids) == 1:
            return results

        results = sorted(results, key=lambda result: self._places[_call_id(result)])
        for place, result in enumerate(results, first_place):
            own_place = self._places[_call_id(result)]
            if own_place < place:
                raise _refusal(result, "and that call has a result already")
            if own_place > place:
                raise _refusal(result, f"but the earlier call {_quoted(self.ids[place])} has no result")
        return results


def _call_id(result: Turn) -> str | None:
    return result.fields.get("tool_call_id")


def _refusal(result: Turn, reason: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"`messages.{result.message_index}.tool_call_id` is {_quoted(_call_id(result))}, {reason}"
    )


def _quoted(call_id: str | None) -> str:
    return repr(call_id)[:_MAX_QUOTED_CHARACTERS]
