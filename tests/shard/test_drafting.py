"""Speculation in the simulation: what is kept of a draft, and how long drafts are."""

import random
from collections import Counter
from unittest.mock import patch

import pytest

from tests.shard.test_simulation import alone, answer, params, run_at_random, run_with_crashes, seeds
from tests.support.drafts import ScriptedDrafter
from tests.support.simulation import NEVER_CHOSEN, SHARD_TOKENIZER, Simulation, text
from trifocal_proto import generate_pb2 as pb
from trifocal_router.fairness.ticket import Ticket
from trifocal_shard.cache.page_pool import PAGE_SIZE
from trifocal_shard.scheduling.running import RunningRequests
from trifocal_shard.speculation.cost import MAX_DRAFTING_ROWS, StepCost
from trifocal_shard.speculation.drafter import Drafter
from trifocal_shard.speculation.guesser import Guesser
from trifocal_shard.startup.profile_run import made_up_request
from trifocal_shard.state.group import RowGroup
from trifocal_shard.state.matcher import ThinkingMatcher

AS_ON_A_CPU = StepCost(weights=5, token=1, key_of_token=0, key_of_row=0, max_drafts=48)
AS_ON_A_GPU = StepCost(weights=100, token=1, key_of_token=0, key_of_row=0, max_drafts=128)


class Spoiler:
    """Is told each request's answer, and spoils about a fifth of the tokens that it proposes."""

    def __init__(self, seed):
        self.answers = []  # by request id
        self.rng = random.Random(seed)
        self.drafts = Counter()

    def __call__(self, row):
        coming = self.answers[row.group.id][row.choice][len(row.generated) :]
        right = [token_id for token_id, _, _ in coming[: self.rng.choice([0, 1, 3, 6, 40])]]
        draft = [NEVER_CHOSEN if self.rng.random() < 0.2 else token_id for token_id in right]
        if draft:
            self.drafts["right" if draft == right else "wrong" if draft[0] != right[0] else "partly right"] += 1
        return [*draft, 1, 2] if len(right) == len(coming) else draft  # and beyond the answer's end


def ids_of(choice):
    return [token_id for token_id, _, _ in choice]


def spelled(token_ids):
    return SHARD_TOKENIZER.decode_bytes(token_ids).decode()


def predictor(seed):
    """Return a function that predicts an answer's first choice, with none, some or all of its letters wrong."""
    rng = random.Random(seed)

    def predict(choices):
        wrong_share = rng.choice([0, 0.1, 0.1, 1])
        return "".join("?" if rng.random() < wrong_share else letter for letter in spelled(ids_of(choices[0])))

    return predict


def kept_and_rejected(simulation):
    tokens = [token for step in simulation.steps for token in step.tokens]
    return sum(bool(token.drafted_from) for token in tokens), sum(len(token.rejected_from) for token in tokens)


def tokens_by_step(simulation):
    return [len(step.tokens) for step in simulation.steps if step.tokens]


@pytest.mark.parametrize("seed", seeds(range(100, 120)))
def test_rows_that_bring_several_tokens_and_keep_some_get_the_same_answers(seed):
    spoiler = Spoiler(seed)
    run_at_random(seed, ScriptedDrafter(spoiler), spoiler.answers.append)
    assert spoiler.drafts.keys() == {"right", "partly right", "wrong"}


@pytest.mark.parametrize("run", [run_at_random, run_with_crashes], ids=["cancels and evictions", "crashes"])
@pytest.mark.parametrize("seed", seeds(range(200, 212)))
def test_the_real_drafter_changes_no_answer(seed, run):
    simulation = run(seed, Drafter(32, AS_ON_A_GPU, SHARD_TOKENIZER), predictor(seed))
    assert min(kept_and_rejected(simulation)) > 0


def test_a_step_keeps_a_draft_as_far_as_it_is_right_and_one_token_more():
    request = [text(0, PAGE_SIZE - 4)], params(30)
    (expected,) = alone(*request)
    ids = ids_of(expected)
    drafts = {1: [*ids[1:3], NEVER_CHOSEN, *ids[4:9]], 4: [NEVER_CHOSEN, *ids[5:9]], 5: ids[5:9], 10: [*ids[10:], 1, 1]}
    simulation = Simulation(drafter=ScriptedDrafter(lambda row: drafts[len(row.generated)]))
    generation = simulation.submit(*request)
    simulation.run()
    assert tokens_by_step(simulation) == [1, 3, 1, 5, 20]
    assert [step.drafted_tokens for step in simulation.steps if step.tokens] == [0, 8, 5, 4, 19]
    assert answer(generation) == [expected]
    assert (generation.drafts.accepted_predicted, generation.drafts.rejected_predicted) == (2 + 4 + 19, 6 + 5)
    (cached_page,) = simulation.shard.running.kv_cache.pool.evictable
    assert NEVER_CHOSEN not in simulation.runner.cache[cached_page, :, 0]


def test_a_stop_string_inside_a_draft_ends_the_answer_and_its_counts_there():
    (whole,) = alone([text(0, 10)], params(40))
    ids = ids_of(whole)
    request = [text(0, 10)], params(40, stop=[spelled(ids[7:10])])
    simulation = Simulation(drafter=ScriptedDrafter(lambda row: ids[len(row.generated) :]))
    generation = simulation.submit(*request)
    simulation.run()
    assert answer(generation) == alone(*request)
    assert (generation.generated_tokens, generation.drafts.accepted) == (10, 9)


def test_nobody_is_preempted_for_a_draft():
    simulation = Simulation(pages=4, drafter=ScriptedDrafter(lambda row: [1] * 99))
    generations = [simulation.submit([text(seed, 10)], params(50)) for seed in range(2)]
    simulation.run()
    assert all(generation.choices[0].finish for generation in generations)
    assert not any(step.preempted for step in simulation.steps)


def run_predicted(wrong, tokens=300, cost=AS_ON_A_CPU, max_tokens=32, **options):
    """Run one request whose prediction has other letters at the `wrong` indexes."""
    (expected,) = alone([text(0, 10)], params(tokens))
    letters = spelled(ids_of(expected))
    prediction = "".join("?" if index in wrong else letter for index, letter in enumerate(letters))
    simulation = Simulation(drafter=Drafter(max_tokens, cost, SHARD_TOKENIZER), **options)
    generation = simulation.submit([text(0, 10)], params(tokens, prediction=prediction))
    simulation.run()
    assert answer(generation) == [expected]
    return simulation


@pytest.mark.parametrize("max_tokens", [3, 32])
def test_drafts_that_keep_being_right_grow_to_their_bound(max_tokens):
    drafted = [step.drafted_tokens for step in run_predicted((), max_tokens=max_tokens).steps if step.drafted_tokens]
    assert drafted[0] <= 3 and max(drafted) == max_tokens


def test_a_wrong_prediction_is_soon_left_alone_and_taken_up_again_where_it_becomes_right():
    tokens = [token for step in run_predicted(range(300)).steps for token in step.tokens]
    assert not any(pb.DRAFT_SOURCE_PREDICTION in token.rejected_from for token in tokens[5:])
    assert sum(len(token.rejected_from) for token in tokens[150:]) < 15  # the answer's history has chance matches
    kept, _ = kept_and_rejected(run_predicted(range(150)))
    assert kept > 120


def test_in_a_crowd_a_row_with_a_thinking_budget_sleeps_like_any_other():
    def follows(**thinking):
        running = RunningRequests(pages=0, prefix_caching=False)
        rows = []
        for seed in range(5):
            message = made_up_request(seed, 10, pb.Sampling(), new_tokens=300)
            message.MergeFrom(pb.NewRequest(**thinking))
            rows.append(
                running.admit(RowGroup(message), ThinkingMatcher.begin(message, None, 9999) if thinking else None)
            )
        drafter = Drafter(32, AS_ON_A_CPU, SHARD_TOKENIZER)
        with patch.object(Guesser, "follow", autospec=True, side_effect=Guesser.follow) as follow:
            for token_id in range(100, 200):
                for row in rows:
                    row.append(token_id)
                drafter.drafts(rows, has_prompt_work=False)
        return follow.call_count

    assert follows(thinking=pb.Thinking(open_id=1, close_id=2, is_open=True, budget=200)) == follows() < 5 * 100


def test_in_a_crowd_a_row_that_has_slept_finds_the_place_where_its_prediction_becomes_right():
    (expected,) = alone([text(0, 10)], params(300))
    simulation = Simulation(drafter=Drafter(32, AS_ON_A_CPU, SHARD_TOKENIZER))
    generation = simulation.submit([text(0, 10)], params(300, prediction=spelled(ids_of(expected))[100:]))
    others = [simulation.submit([text(seed, 10)], params(300)) for seed in range(1, 5)]
    simulation.run(until=lambda: others[0].generated_tokens > 60)
    assert any(row.guesser.may_sleep(len(row.generated)) for row in simulation.shard.running.rows.values())
    simulation.run()
    assert answer(generation) == [expected] and generation.drafts.accepted_predicted > 60


def first_drafts(rows, drafting, chance, prompt_work=False):
    """Return how many tokens the first step drafts that has all the rows, of which only some have guesses."""
    script = ScriptedDrafter(lambda row: [1] * 99 * (row.group.id < drafting), AS_ON_A_CPU, chance, max_tokens=32)
    simulation = Simulation(drafter=script)
    for seed in range(rows):
        simulation.submit([text(seed, 1)], params(200), Ticket(0))
    if prompt_work:
        simulation.submit([text(99, 5000)], params(1))
    simulation.run(until=lambda: any(step.decoded_rows == rows for step in simulation.steps))
    return next(step.drafted_tokens for step in simulation.steps if step.decoded_rows == rows)


def test_the_fuller_a_step_is_the_surer_a_guess_must_be():
    assert first_drafts(rows=1, drafting=1, chance=0.6) == 2
    assert first_drafts(rows=4, drafting=4, chance=0.6) == 4
    assert first_drafts(rows=16, drafting=16, chance=0.6) == 0
    assert first_drafts(rows=16, drafting=16, chance=0.9) >= 16
    assert first_drafts(rows=1, drafting=1, chance=0.6, prompt_work=True) == 0
    assert first_drafts(rows=1, drafting=1, chance=0.9, prompt_work=True) > 0


def test_one_rows_sure_guesses_do_not_double_its_neighbours_step():
    assert first_drafts(rows=1, drafting=1, chance=1) == 32
    assert 0 < first_drafts(rows=2, drafting=1, chance=1) < AS_ON_A_CPU.weights + 2
    assert first_drafts(rows=4, drafting=4, chance=1) == AS_ON_A_CPU.max_drafts


def test_the_rows_of_a_large_batch_are_not_even_followed():
    simulation = Simulation(drafter=Drafter(32, AS_ON_A_GPU, SHARD_TOKENIZER))
    simulation.submit([text(0, 1)], params(50, n=MAX_DRAFTING_ROWS, prediction="abc"))
    simulation.submit([text(1, 1)], params(50))
    simulation.run(until=lambda: len(simulation.steps) > 10)
    assert {row.guesser for row in simulation.shard.running.rows.values()} == {None}


def test_one_rows_right_prediction_does_not_stop_the_overlap_for_many_others():
    (expected,) = alone([text(0, 10)], params(100))
    simulation = Simulation(overlap_scheduling=True, drafter=Drafter(32, AS_ON_A_GPU, SHARD_TOKENIZER))
    simulation.submit([text(0, 10)], params(100, prediction=spelled(ids_of(expected))))
    simulation.submit([text(1, 10)], params(100, n=15))
    simulation.run()
    assert simulation.runner.steps_ahead > 0.8 * simulation.runner.steps


def test_steps_overlap_while_there_is_nothing_to_draft_and_stop_overlapping_for_good_drafts():
    hopeless = run_predicted(range(300), cost=AS_ON_A_GPU, overlap_scheduling=True).runner
    assert hopeless.steps_ahead > 0.9 * hopeless.steps
    right_from_the_middle = run_predicted(range(150), cost=AS_ON_A_GPU, overlap_scheduling=True).runner
    assert right_from_the_middle.steps_ahead > 120 and right_from_the_middle.steps < 190
