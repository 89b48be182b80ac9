"""The router gives a lone rank long `Decode` calls, and cuts them short with the next call."""

import pytest

from tests.support.simulation import Simulation, text
from trifocal_proto import generate_pb2 as pb
from trifocal_router.params import Params

ENDLESS = Params(max_tokens=1000, ignore_eos=True)
USUAL_STEPS = 5
LONG_STEPS = 50


def in_a_decode(ranks, requests=1, **limits):
    """Return a simulation whose only call in flight is a `Decode` without replies yet, that call, and the requests."""
    simulation = Simulation(**limits)
    simulation.info.ranks = ranks
    simulation.scheduler.reset(simulation.info)
    generations = [simulation.submit([text(seed, 10)], ENDLESS) for seed in range(requests)]
    simulation.run(until=lambda: generations[0].generated_tokens > 3)
    while simulation.calls:
        simulation.shard_moves()
    while simulation.router_moves():
        pass
    (call,) = simulation.scheduler.next_calls()
    assert simulation.scheduler.next_calls() == []
    return simulation, call, generations


@pytest.mark.parametrize(("ranks", "requests", "steps"), [(1, 1, LONG_STEPS), (2, 1, USUAL_STEPS), (1, 2, USUAL_STEPS)])
def test_a_decode_is_long_on_one_rank_while_nobody_waits(ranks, requests, steps):
    _, call, _ = in_a_decode(ranks, requests, max_running=1)
    assert call.steps == steps


def test_a_newcomer_is_sent_in_the_middle_of_a_long_decode():
    simulation, _, _ = in_a_decode(ranks=1)
    simulation.submit([text(1, 10)], ENDLESS)
    assert [type(call) for call in simulation.scheduler.next_calls()] == [pb.PrefillCall, pb.ConcatenateCall]


def test_a_cancellation_is_sent_in_the_middle_of_a_long_decode():
    simulation, _, (generation,) = in_a_decode(ranks=1)
    generation.end()
    assert [type(call) for call in simulation.scheduler.next_calls()] == [pb.FilterCall]
