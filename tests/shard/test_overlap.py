"""Overlap scheduling: a step is launched before the one before is read, whatever it holds."""

import pytest

from tests.shard.test_simulation import alone, answer, params
from tests.support.simulation import Simulation, image, text
from trifocal_proto import generate_pb2 as pb


def run_steps(simulation, count):
    goal = simulation.runner.steps + count
    simulation.run(until=lambda: simulation.runner.steps >= goal)


@pytest.mark.parametrize("more", [{}, {"n": 3}, {"beam_width": 3}], ids=str)
def test_steps_overlap_through_prompts_images_and_beams(more):
    simulation = Simulation(overlap_scheduling=True, max_prefill_tokens=32)
    stream = simulation.submit([text(0, 10)], params(2000))
    requests = [([text(seed, 50), image(seed, 40)], params(6, **more)) for seed in range(1, 9)]
    generations = []
    for request in requests:
        generations.append(simulation.submit(*request))
        run_steps(simulation, 7)
    simulation.run(until=lambda: all(generation.ended for generation in generations))

    assert not stream.ended
    assert simulation.runner.steps_ahead == simulation.runner.steps - 1
    assert simulation.shard.health().overlapped_steps == simulation.runner.steps_ahead
    assert [answer(generation) for generation in generations] == [alone(*request) for request in requests]


def test_a_row_decodes_in_the_step_after_its_prompt_and_no_step_follows_its_last_token():
    simulation = Simulation(overlap_scheduling=True)
    simulation.submit([text(0, 10)], params(5, n=2))
    simulation.run()
    assert (simulation.runner.steps, simulation.runner.steps_ahead) == (5, 4)


def test_beams_alone_sit_no_step_out():
    simulation = Simulation(overlap_scheduling=True)
    simulation.submit([text(0, 10)], params(20, beam_width=3))
    simulation.run()
    assert [step.decoded_rows for step in simulation.steps if step.decoded_rows] == [3] * 19


def preemptions_beside_a_row_that_ends(prompt_tokens):
    simulation = Simulation(pages=3, overlap_scheduling=True, prefix_caching=False)
    simulation.submit([text(0, 30)], params(4))  # has two pages at its end
    simulation.submit([text(1, prompt_tokens)], params(20))
    simulation.run()
    return sum(len(step.preempted) for step in simulation.steps)


def test_nobody_is_preempted_for_a_page_that_a_pending_token_frees():
    assert preemptions_beside_a_row_that_ends(30) == 0  # needs its second page while the other's last token is pending
    assert preemptions_beside_a_row_that_ends(31) == 1  # needs it a step sooner


def test_no_call_waits_behind_a_launched_slice_and_the_next():
    """A newcomer would wait for three slices."""
    simulation = Simulation(overlap_scheduling=True)
    stream = simulation.submit([text(0, 10)], params(2000))
    simulation.run(until=lambda: stream.has_started)
    simulation.submit([text(1, 5000)], params(1))
    simulation.run(until=lambda: simulation.scheduler._last_reply.prefilling_rows)
    while simulation.router_moves():
        pass
    calls = simulation.scheduler.next_calls()
    assert [type(call) for call in calls] == [pb.PrefillCall, pb.ConcatenateCall]
    assert simulation.scheduler.next_calls() == []


def test_no_step_outlives_its_call_while_there_are_suspects():
    simulation = Simulation(overlap_scheduling=True)
    for seed in range(2):
        simulation.submit([text(seed, 10)], params(100))
    run_steps(simulation, 10)
    simulation.crash()
    simulation.steps.clear()
    simulation.submit([text(2, 10)], params(100))
    simulation.run(until=lambda: not simulation.scheduler.quarantine)
    assert len(simulation.steps) > 30 and not any(step.is_step_launched for step in simulation.steps[:-1])
