"""Recurrent states in the simulation: through every feature, and where their snapshots are kept."""

import numpy as np
import pytest

from tests.shard.test_drafting import AS_ON_A_GPU, Spoiler, ids_of, predictor
from tests.shard.test_simulation import alone, answer, has_begun, params, run_at_random, run_with_crashes, seeds
from tests.support.drafts import ScriptedDrafter
from tests.support.simulation import NEVER_CHOSEN, SHARD_TOKENIZER, Simulation, image, text
from trifocal_proto import generate_pb2 as pb
from trifocal_router.errors import InvalidRequestError
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.intake.limits import check_rows
from trifocal_router.options import Options
from trifocal_shard.speculation.drafter import Drafter

PICTURE = [text(0, 5), image(0, 256)]


def states_for(seed):
    return [4, 5, 9, 40, 400][seed % 5]


@pytest.mark.parametrize("seed", seeds(range(300, 340)))
def test_every_request_has_its_own_state_and_every_state_comes_back(seed):
    spoiler = Spoiler(seed)
    drafter = ScriptedDrafter(spoiler) if seed // 2 % 2 else None
    run_at_random(seed, drafter, spoiler.answers.append, states_for(seed))


@pytest.mark.parametrize("seed", seeds(range(400, 420)))
def test_states_are_rebuilt_after_crashes(seed):
    run_with_crashes(seed, Drafter(32, AS_ON_A_GPU, SHARD_TOKENIZER), predictor(seed), states_for(seed))


def ask(simulation, pieces, max_tokens=1, **more):
    generation = simulation.submit(pieces, params(max_tokens, **more))
    simulation.run()
    assert answer(generation) == alone(pieces, params(max_tokens, **more))
    return generation


def answer_tokens(generation):
    return np.array(generation.choices[0].token_ids, np.int32)


def test_a_question_resumes_after_each_image_that_it_shares():
    simulation = Simulation(states=16)
    second = [text(1, 40), image(1, 100)]
    ask(simulation, [*PICTURE, *second, text(2, 90)])
    assert ask(simulation, [*PICTURE, *second, text(3, 90)]).cached_tokens == 384
    assert ask(simulation, [*PICTURE, text(4, 90)]).cached_tokens == 256
    assert len(simulation.tower.group_sizes) <= 2


@pytest.mark.parametrize("length", [96, 97, 100, 110, 127])
def test_a_prompt_resumes_at_its_end_even_if_its_last_tokens_have_changed(length):
    simulation = Simulation(states=16)
    prompt = text(0, length)
    ask(simulation, [prompt])
    assert ask(simulation, [prompt]).cached_tokens == (length - 1) // 32 * 32
    assert ask(simulation, [prompt[:-5], text(1, 50)]).cached_tokens == (length - 5) // 32 * 32
    assert ask(simulation, [prompt, text(2, 50)]).cached_tokens == 96


@pytest.mark.parametrize("overlap_scheduling", [False, True])
@pytest.mark.parametrize("is_drafted", [False, True])
def test_the_next_turn_resumes_at_the_answers_end_and_an_answer_holds_one_snapshot(overlap_scheduling, is_drafted):
    (expected,) = alone([text(0, 20)], params(190))
    ids = ids_of(expected)
    drafter = ScriptedDrafter(lambda row: [*ids[len(row.generated) :][:9], NEVER_CHOSEN]) if is_drafted else None
    simulation = Simulation(states=16, overlap_scheduling=overlap_scheduling, drafter=drafter)
    first = ask(simulation, [text(0, 20)], 190)
    assert len(simulation.shard.running.states.evictable) == 1
    assert ask(simulation, [text(0, 20), answer_tokens(first), text(1, 30)]).cached_tokens == 192


def test_where_two_prompts_have_branched_the_third_resumes():
    simulation = Simulation(states=16)
    cached = [ask(simulation, [text(0, 300), text(seed, 100)]).cached_tokens for seed in (1, 2, 3)]
    assert cached == [0, 0, 288]


@pytest.mark.parametrize("chunk", [50, 4096])
def test_questions_that_arrive_together_compute_their_image_once(chunk):
    simulation = Simulation(states=16, max_prefill_tokens=chunk)
    generations = [simulation.submit([*PICTURE, text(seed, 40)], params(1)) for seed in range(1, 6)]
    simulation.run()
    assert sorted(generation.cached_tokens for generation in generations) == [0, 256, 256, 256, 256]


def test_prompts_that_arrive_together_compute_their_shared_text_at_most_twice():
    simulation = Simulation(states=40)
    ask(simulation, [text(0, 900)])  # from which the router learns the pace
    before = simulation.shard.health().prompt_tokens_computed
    for seed in range(2, 12):
        simulation.submit([text(1, 500), text(seed, 50)], params(1))
    simulation.run()
    assert simulation.shard.health().prompt_tokens_computed - before <= 2 * 480 + 10 * 70


def test_the_next_turns_of_many_chats_resume_although_their_template_drops_the_prompts_end():
    simulation = Simulation(states=56)
    chats = [[text(seed, 5), image(seed, 64), text(seed, 60)] for seed in range(14)]
    for turn in range(3):
        lengths = [80 + 7 * index for index in range(len(chats))]
        generations = [
            simulation.submit([*pieces, text(99, 4)], params(length))
            for pieces, length in zip(chats, lengths, strict=True)
        ]
        simulation.run()
        for pieces, generation, length in zip(chats, generations, lengths, strict=True):
            last_prompt = len(generation.prompt) - length - 20
            assert not turn or generation.cached_tokens > last_prompt - 8 - 32
            pieces += [answer_tokens(generation), text(turn, 20)]


def test_many_choices_leave_others_their_snapshots():
    simulation = Simulation(states=56)
    for seed in range(12):
        ask(simulation, [image(seed, 64), text(0, 10)])
    simulation.submit([text(1, 10)], params(100, n=26))
    simulation.run()
    assert [ask(simulation, [image(seed, 64), text(2, 10)]).cached_tokens for seed in range(12)] == [64] * 12


def test_a_prompt_with_many_images_leaves_others_their_snapshots():
    simulation = Simulation(states=16)
    ask(simulation, [*PICTURE, text(1, 10)])
    simulation.submit([image(seed, 40) for seed in range(1, 40)], params(1))
    simulation.run()
    assert ask(simulation, [*PICTURE, text(2, 10)]).cached_tokens == 256


def test_the_least_recently_used_snapshot_makes_room():
    simulation = Simulation(states=4)
    for seed in 0, 1, 2, 0, 3:
        ask(simulation, [text(seed, 50)])
    assert [ask(simulation, [text(seed, 50)]).cached_tokens for seed in (0, 3, 1)] == [32, 32, 0]


def test_a_preempted_answer_resumes_from_its_snapshot():
    simulation = Simulation(states=16)
    request = [text(0, 40)], params(400)
    generation = simulation.submit(*request)
    for seed in range(1, 21):  # others come and go, and leave more snapshots than there are states
        simulation.submit([text(seed, 40)], params(1))
        simulation.run(until=lambda: len(generation.choices[0].tokens) > 12 * seed)  # noqa: B023
    before = simulation.shard.health().prompt_tokens_computed
    reply = pb.StepReply()
    simulation.shard._scheduler.preempt([0], reply)
    simulation.replies.append(reply)
    simulation.run()
    assert reply.preempted == [0] and answer(generation) == alone(*request)
    assert simulation.shard.health().prompt_tokens_computed - before < 2 * 32


def test_a_suspect_lends_no_rows_for_which_there_are_no_states():
    simulation = Simulation(states=16)
    suspect = simulation.submit([text(0, 10)], params(100, n=12))
    simulation.run(until=lambda: len(suspect.choices[0].tokens) > 50)
    simulation.crash()
    for seed in range(1, 10):
        simulation.submit([text(seed, 10)], params(100), Ticket(seed))
    simulation.run(until=lambda: not simulation.scheduler.quarantine)
    assert simulation.shard.health().preemptions == 0


def test_admission_counts_states():
    simulation = Simulation(states=8)
    generations = [simulation.submit([text(seed, 10)], params(40, n=2)) for seed in range(9)]
    simulation.run(until=has_begun(generations[-1]))
    assert max(step.decoded_rows for step in simulation.steps) == 6
    assert not any(step.preempted for step in simulation.steps)
    with pytest.raises(InvalidRequestError, match=r"7 choices or beams, and at most 6 .*--state-cache-mb"):
        check_rows(params(1, n=7), simulation.info, Options())
