"""Decides how long each row's draft is."""

import heapq
import math
from statistics import geometric_mean

from llguidance import LLTokenizer

from trifocal_shard.speculation.cost import MAX_DRAFTING_ROWS, StepCost
from trifocal_shard.speculation.draft import Draft
from trifocal_shard.speculation.guesser import Guesser
from trifocal_shard.speculation.row_draft import RowDraft
from trifocal_shard.speculation.text_lookup import ByteTokenizer
from trifocal_shard.state.row import Row

_CHANCE_BESIDE_PROMPTS = 0.7  # that a guess needs in a step with prompt work
_CROWDED_GAIN = 0.3  # where a guess needs more, a row that has nothing to draft from is seldom looked at
_HOPELESS_GAIN = 0.95  # which hardly any guess has
_GAIN_FOR_A_WAIT = 0.25  # the device stands still while the host commits a step and drafts the next
_MOST_EXPECTED_TOKENS = 3  # that one row's drafts count for in that gain
_SAMPLED_ROWS = 8  # that are followed to judge this, so that the host's time does not grow with the batch


class Drafter:
    """Shares the room in a step out between the rows' guesses. It reads no clock, so all ranks draft alike.

    A drafted token makes the step longer for every row. It is added while it raises its own row's expected tokens by a
    larger share than all the rows together lose. So a lone row drafts whatever is fairly likely, a full batch only what
    is nearly certain, and one row's draft stays short beside neighbours that have none.
    """

    def __init__(self, max_tokens: int, cost: StepCost, tokenizer: LLTokenizer | None) -> None:
        self._max_tokens = max_tokens
        self._cost = cost
        self._tokenizer = ByteTokenizer(tokenizer) if tokenizer else None

    def drafts(self, rows: list[Row], has_prompt_work: bool) -> dict[int, Draft]:
        """Return drafts for some of a step's rows, by their indexes. No row may have a token pending."""
        if not self._has_room(rows):
            return {}
        step_cost = self._cost.weights + self._cost_of(rows)
        if has_prompt_work:  # which leaves no arithmetic idle, so that a rejected token is a loss to the prompts
            step_cost = min(step_cost, len(rows) * self._cost.of_token(_mean_keys(rows)) / _CHANCE_BESIDE_PROMPTS)
        is_crowded = len(rows) * self._cost.token / step_cost > _CROWDED_GAIN
        growing = {
            index: RowDraft(row, self._guesser_of(row), self._max_tokens)
            for index, row in enumerate(rows)
            if row.group.may_draft and not (is_crowded and _may_sleep(row))
        }
        by_gain = [(-each.gain, index) for index, each in growing.items()]
        heapq.heapify(by_gain)

        room = self._cost.max_drafts
        while by_gain and room:
            _, index = heapq.heappop(by_gain)
            token_cost = self._cost.of_token(rows[index].computed)
            if not growing[index].draft:
                token_cost += self._cost.state  # which a kept draft passes through once more
            if growing[index].gain > len(rows) * token_cost / step_cost and growing[index].grow():
                step_cost += token_cost
                room -= 1
                heapq.heappush(by_gain, (-growing[index].gain, index))
        return {index: each.draft for index, each in growing.items() if each.draft}

    def is_worth_a_wait(self, rows: list[Row]) -> bool:
        """Return whether drafts are likely to gain more than overlap scheduling, which they rule out for a step."""
        if not self._has_room(rows):
            return False
        sample = rows[:: math.ceil(len(rows) / _SAMPLED_ROWS)]
        # One row's long drafts count for little in a geometric mean, and so do not make all the others wait.
        kept = geometric_mean([1 + self._expected_kept(row) for row in sample]) - 1
        rows_cost = self._cost_of(rows)
        return kept > _GAIN_FOR_A_WAIT + kept * rows_cost / (self._cost.weights + rows_cost)

    def _expected_kept(self, row: Row) -> float:
        """Return roughly how many drafted tokens a row would keep."""
        if not row.group.may_draft:
            return 0
        success = self._guesser_of(row).success
        in_a_row = success / max(1 - success, 0.01)  # right guesses, on average
        forced = len(row.matcher.compute_ff_tokens()) - 1 if row.matcher else 0  # the first may be pending
        # Where successes are few, some are luck, and would not have been drafted.
        return min(max(success * in_a_row, forced), self._max_tokens, _MOST_EXPECTED_TOKENS)

    def _has_room(self, rows: list[Row]) -> bool:
        if not 0 < len(rows) <= MAX_DRAFTING_ROWS:
            return False
        return len(rows) * self._cost.token / (self._cost.weights + self._cost_of(rows)) < _HOPELESS_GAIN

    def _cost_of(self, rows: list[Row]) -> float:
        return len(rows) * self._cost.of_row(_mean_keys(rows))

    def _guesser_of(self, row: Row) -> Guesser:
        if row.guesser is None:
            row.guesser = Guesser(row.group, self._tokenizer)
        row.guesser.follow(row.generated)
        return row.guesser


def _may_sleep(row: Row) -> bool:
    return row.guesser is not None and not row.group.has_grammar and row.guesser.may_sleep(len(row.generated))


def _mean_keys(rows: list[Row]) -> int:
    return sum([row.computed for row in rows]) // len(rows)
