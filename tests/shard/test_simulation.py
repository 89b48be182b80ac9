import itertools
import random

import pytest

from tests.support.simulation import POISON, TOKEN_FLOPS, Simulation, image, text
from trifocal_proto import generate_pb2 as pb
from trifocal_router.errors import InvalidRequestError
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.intake.limits import fit
from trifocal_router.intake.pieces import join_pieces
from trifocal_router.options import Options
from trifocal_router.params import Params
from trifocal_router.scheduling.new_request import new_request
from trifocal_shard.cache.page_pool import PAGE_SIZE
from trifocal_shard.scheduling.encoder_planner import MAX_PAUSED_JOBS


def seeds(numbers):
    """The first quarter run in `make test`, and the others with the slow tests."""
    quick = len(numbers) // 4
    return [*numbers[:quick], *(pytest.param(seed, marks=pytest.mark.slow) for seed in numbers[quick:])]


def random_request(rng):
    """Drawn from few texts and images, so that prefixes are often shared."""
    pieces = [text(rng.randrange(2), rng.choice([1, 31, 32, 33, 70]))]
    for _ in range(rng.choice([0, 0, 1, 1, 2])):
        pieces += [image(rng.randrange(3), rng.choice([2, 40])), text(rng.randrange(2), rng.choice([0, 5, 24]))]
    fork = rng.choice([{}, {}, {"n": 3}, {"beam_width": 3, "n": 2}])
    stop = rng.choice([[], [], ["b"], ["cd", "e"]])
    return pieces, Params(
        max_tokens=rng.randint(1, 70), seed=rng.randrange(2), ignore_eos=rng.random() < 0.7, stop=stop, **fork
    )


def random_ticket(rng):
    return rng.choice([Ticket(), Ticket(rng.randrange(3), rng.choice([0, 0, -1, 5]))])


def answer(generation):
    return [[(token.id, token.logprob, token.finish) for token in choice.tokens] for choice in generation.choices]


def alone(pieces, params, adapter=None):
    """Return the answer that a request must get in any crowd."""
    simulation = Simulation(pages=30, prefix_caching=False, embedding_bytes=0, is_audited=False)
    generation = simulation.submit(pieces, params, adapter=adapter)
    simulation.run()
    return answer(generation)


def run_at_random(seed, drafter=None, predict=lambda answer: None, states=0, adapters=(None,), max_running=None):
    """Random callers, priorities, cancels and evictions, with the router and the shard moving at random.

    `predict` is given the answer of each request that is submitted, and returns its prediction.
    """
    rng = random.Random(seed)
    pages, chunk = rng.choice([6, 9, 14, 60]), rng.choice([7, 32, 4096])
    caches = rng.random() < 0.8, rng.choice([0, 400, 1 << 20])
    max_rows = [3, 7, 128][seed % 3]
    simulation = Simulation(pages, *caches, chunk, seed % 2, drafter, max_rows, states=states, max_running=max_running)
    simulation.seconds_per_row = 0.03 * (seed % 4 < 2)  # at which rows take turns
    expected, cancelled = {}, set()
    next_adapters = itertools.cycle(adapters)
    for _ in range(600):
        event = rng.random()
        if event < 0.05:
            pieces, params = random_request(rng)
            try:
                fitted = fit(join_pieces(pieces), params, simulation.info, Options())
            except InvalidRequestError:
                assert pages < 60
                continue
            adapter = next(next_adapters)
            own_answer = alone(pieces, params, adapter)
            fitted = fitted.model_copy(update={"prediction": predict(own_answer)})
            expected[simulation.submit(pieces, fitted, random_ticket(rng), adapter)] = own_answer
        elif event < 0.06 and (going := [generation for generation in expected if not generation.ended]):
            cancelled.add(victim := rng.choice(going))
            victim.end()
        elif event < 0.4:
            simulation.shard_moves()
        else:
            simulation.router_moves()
    simulation.run()

    assert all(generation.ended for generation in expected)
    for generation in expected.keys() - cancelled:
        assert answer(generation) == expected[generation]
    assert simulation.is_shard_empty()
    assert simulation.runner.most_prompt_tokens <= chunk
    return simulation


@pytest.mark.parametrize("seed", seeds(range(60)))
def test_every_request_ends_with_its_own_answer_and_every_page_comes_back(seed):
    run_at_random(seed)


@pytest.mark.parametrize("seed", seeds(range(16)))
def test_no_cache_serves_one_adapters_values_to_another(seed):
    run_at_random(seed, states=12 * (seed % 3 == 0), adapters=[None, 0, 1, 2])


@pytest.mark.parametrize("seed", seeds(range(30)))
def test_crashes_and_errors_cost_only_the_culprit_its_answer(seed):
    run_with_crashes(seed)


@pytest.mark.parametrize("seed", seeds(range(12)))
def test_a_limit_on_running_requests_holds_and_costs_nobody_an_answer(seed):
    run = run_with_crashes if seed % 2 else run_at_random
    run(seed // 2, max_running=[1, 2, 4][seed // 4 % 3])


def run_with_crashes(seed, drafter=None, predict=lambda answer: None, states=0, max_running=None):
    rng = random.Random(seed)
    simulation = Simulation(
        rng.choice([20, 60]),
        max_prefill_tokens=rng.choice([32, 4096]),
        overlap_scheduling=seed % 2,
        drafter=drafter,
        max_rows=[4, 8, 128][seed % 3],
        states=states,
        max_running=max_running,
    )
    # Errors that are nobody's fault. Like a crash, one in a trial would be blamed on its suspect.
    errors = random.Random(seed)
    simulation.runner.should_fail = lambda: not simulation.scheduler.quarantine and errors.random() < 0.01
    asked, poisoned = {}, []
    for _ in range(800):
        event = rng.random()
        if event < 0.03:
            pieces, params = random_request(rng)
            own_answer = alone(pieces, params)
            predicting = params.model_copy(update={"prediction": predict(own_answer)})
            asked[simulation.submit(pieces, predicting, random_ticket(rng))] = own_answer
        elif event < 0.035:
            poisoned.append(simulation.submit([text(0, 9)], Params(max_tokens=9, seed=POISON, ignore_eos=True)))
        elif event < 0.045 and not simulation.scheduler.quarantine:  # a crash during a trial would be blamed on it
            simulation.crash()
        elif event < 0.05 and (going := [generation for generation in asked if not generation.ended]):
            asked.pop(victim := rng.choice(going))
            victim.end()
        elif event < 0.4:
            simulation.shard_moves()
        else:
            simulation.router_moves()
    simulation.run()

    assert all("failed twice" in str(generation.error) for generation in poisoned)
    for generation, own_answer in asked.items():
        assert answer(generation) == own_answer
    assert simulation.is_shard_empty()
    return simulation


def params(max_tokens, **more):
    return Params(max_tokens=max_tokens, ignore_eos=True, seed=0, **more)


def has_begun(generation):
    return lambda: bool(generation.choices[0].tokens)


def test_steps_stay_near_the_stall_limit_while_an_image_is_encoded():
    simulation = Simulation()
    stream = simulation.submit([text(0, 10)], params(5000))
    simulation.run(until=has_begun(stream))
    simulation.steps.clear()
    simulation.run(until=has_begun(simulation.submit([image(0, 400), text(0, 5)], params(1))))
    assert all(step.decoded_rows == 1 for step in simulation.steps)
    seconds = sorted(step.seconds for step in simulation.steps if step.prompt_flops)
    assert 0.1 < seconds[len(seconds) // 2] <= seconds[-1] < 0.15 * 1.5


def test_slices_are_larger_when_nobody_waits_for_them():
    simulation = Simulation()
    simulation.run(until=has_begun(simulation.submit([image(0, 400)], params(1))))
    assert max(step.seconds for step in simulation.steps) > 0.3


@pytest.mark.parametrize("long", [[text(0, 5000)], [image(0, 500)]], ids=["text", "image"])
def test_a_short_prompt_does_not_wait_behind_a_long_one(long):
    simulation = Simulation()
    slow = simulation.submit(long, params(1))
    simulation.run(until=lambda: len(simulation.steps) > 5)
    before = len(simulation.steps)
    simulation.run(until=has_begun(simulation.submit([text(1, 10)], params(1))))
    assert len(simulation.steps) - before <= 5 and not slow.ended


def test_a_long_prompt_is_not_starved():
    simulation = Simulation()
    slow = simulation.submit([text(0, 3000)], params(1))
    for seed in range(1, 500):
        simulation.submit([text(seed, 200)], params(1))  # more than a slice, for every slice
        simulation.run(until=lambda: len(simulation.steps) >= seed)  # noqa: B023
        if slow.ended:
            break
    assert slow.ended and simulation.shard.running.prefilling


def test_few_large_images_are_in_the_tower_at_once_and_a_small_one_still_passes():
    simulation = Simulation()
    for seed in range(5):  # each shorter than the last, and so more urgent
        simulation.submit([image(seed, 900 - 150 * seed)], params(1))
        simulation.run(until=lambda: len(simulation.steps) > 4 * (seed + 1))  # noqa: B023
    simulation.run(until=has_begun(simulation.submit([image(9, 2)], params(1))))
    assert len(simulation.tower.group_sizes) == MAX_PAUSED_JOBS + 1
    simulation.run()
    assert len(simulation.tower.group_sizes) == 6


def test_a_request_goes_on_with_the_paused_images_that_others_have_left():
    simulation, leavers = Simulation(), []
    for seed in range(MAX_PAUSED_JOBS):
        leavers.append(simulation.submit([image(seed, 900 - 150 * seed)], params(1)))
        simulation.run(until=lambda: len(simulation.tower.group_sizes) == len(leavers))
    heir = simulation.submit([image(9, 500), *(each.prompt.images[0][1] for each in leavers)], params(1))
    simulation.run(until=lambda: len(simulation.shard.running.prefilling) > MAX_PAUSED_JOBS)
    for leaver in leavers:
        leaver.end()
    simulation.run(limit=2000)
    assert heir.choices[0].finish and len(simulation.tower.group_sizes) == MAX_PAUSED_JOBS + 1


def test_an_image_that_requests_share_is_counted_as_encoded_once():
    simulation = Simulation()
    generations = [simulation.submit([text(seed, 5), image(0, 40)], params(1)) for seed in range(3)]
    simulation.run()
    assert sum(generation.images_encoded for generation in generations) == 1


def test_small_images_of_several_requests_are_encoded_together():
    simulation = Simulation()
    simulation.submit([text(0, 1000)], params(1))  # from which the router learns the pace
    simulation.run()
    for seed in range(4):
        simulation.submit([image(seed, 2), text(0, 3)], params(1))
    simulation.run()
    assert simulation.tower.group_sizes == [4]


def test_images_are_encoded_together_only_with_the_same_adapter():
    simulation = Simulation()
    simulation.submit([text(0, 1000)], params(1))  # from which the router learns the pace
    simulation.run()
    for seed, adapter in enumerate([None, 1, 0, 1, None]):  # the adapter 0 leaves the tower alone
        simulation.submit([image(seed, 2), text(0, 3)], params(1), adapter=adapter)
    simulation.run()
    assert simulation.tower.group_sizes == [3, 2]


@pytest.mark.parametrize(("priorities", "in_order"), [([0, 0, 0], [0, 1, 2]), ([7, 3, 5], [1, 2, 0])], ids=str)
def test_admission_is_by_use_and_the_first_in_the_order_is_never_preempted(priorities, in_order):
    simulation = Simulation(pages=8)
    generations = [
        simulation.submit([text(seed, 10)], params(7 * PAGE_SIZE), Ticket(0, priority))
        for seed, priority in enumerate(priorities)
    ]
    simulation.run()
    assert max(step.decoded_rows for step in simulation.steps) == 3
    assert {request_id for step in simulation.steps for request_id in step.preempted} == set(in_order[1:])
    assert [token.request_id for step in simulation.steps for token in step.tokens if token.finish] == in_order
    assert all(len(generation.choices[0].tokens) == 7 * PAGE_SIZE for generation in generations)


def test_an_error_is_not_blamed_on_a_request_that_an_earlier_step_of_the_call_preempted():
    """The router may have sent that request again already, and would then admit it twice."""
    simulation = Simulation(pages=3)
    simulation.submit([text(0, PAGE_SIZE - 2)], Params(max_tokens=9, seed=POISON, ignore_eos=True))
    simulation.submit([text(1, PAGE_SIZE - 1)], params(9))
    simulation.submit([text(2, PAGE_SIZE - 1)], params(9))
    simulation.run(until=lambda: any(step.error for step in simulation.steps))
    preempted = {request_id for step in simulation.steps for request_id in step.preempted}
    assert 2 in preempted and 0 in simulation.steps[-1].suspects and 2 not in simulation.steps[-1].suspects


def test_a_request_that_can_never_fit_is_refused():
    info, prompt = Simulation(pages=8).info, join_pieces([text(0, 70)])
    assert fit(prompt, Params(n=3), info, Options()).max_tokens == 58
    with pytest.raises(InvalidRequestError, match="3 sequences of 59 tokens"):
        fit(prompt, Params(n=3, max_tokens=59), info, Options())


def test_steps_are_launched_ahead_across_calls():
    simulation = Simulation(overlap_scheduling=True)
    generation = simulation.submit([text(0, 10)], params(200))
    simulation.run()
    assert answer(generation) == alone([text(0, 10)], params(200))
    assert simulation.runner.steps_ahead >= 196  # although a call has five steps here


def test_a_launched_step_outlives_a_filter_and_a_merge():
    """The filtered row's slot and pages go to a new request before that step is committed."""
    simulation = Simulation(pages=3, overlap_scheduling=True)
    shard, tokens = simulation.shard, []
    requests = [([text(seed, 10)], params(12)) for seed in range(3)]
    messages = [new_request(simulation.submit(*request), number) for number, request in enumerate(requests)]
    for method, call in [
        (shard.prefill, pb.PrefillCall(new_batch_id=1, requests=messages[:2], idle_flops=1e9, flops=1e9)),
        (shard.decode, pb.DecodeCall(batch_id=1, steps=2)),
        (shard.filter, pb.FilterCall(rows=[pb.FilterCall.Rows(request_id=0)])),
        (shard.concatenate, pb.ConcatenateCall(batch_ids=[5, 1])),
        (shard.prefill, pb.PrefillCall(batch_id=5, new_batch_id=1, requests=messages[2:], flops=1e9)),
        (shard.decode, pb.DecodeCall(batch_id=5, steps=2)),
        (shard.concatenate, pb.ConcatenateCall(batch_ids=[1, 5])),
        (shard.decode, pb.DecodeCall(batch_id=1, steps=99)),
    ]:
        tokens += [token for reply in method(call) for token in getattr(reply, "tokens", [])]
        simulation.audit()
    for number, length in enumerate([2, 12, 12]):
        (expected,) = alone(*requests[number])
        assert [token.id for token in tokens if token.request_id == number] == [id_ for id_, _, _ in expected[:length]]
    assert simulation.is_shard_empty()


def test_a_last_token_that_outlives_its_call_does_not_wait_for_an_idle_servers_slice():
    simulation = Simulation(overlap_scheduling=True)
    ending = new_request(simulation.submit([text(0, 10)], params(3)), 0)
    long = new_request(simulation.submit([text(1, 2000)], params(1)), 1)
    budgets = {"flops": 50 * TOKEN_FLOPS, "idle_flops": 1000 * TOKEN_FLOPS}
    list(simulation.shard.prefill(pb.PrefillCall(new_batch_id=1, requests=[ending], **budgets)))
    list(simulation.shard.decode(pb.DecodeCall(batch_id=1, steps=2)))
    (reply,) = simulation.shard.prefill(pb.PrefillCall(batch_id=1, new_batch_id=2, requests=[long], **budgets))
    assert [token.finish for token in reply.tokens] == [pb.FINISH_LENGTH]
    (reply,) = simulation.shard.decode(pb.DecodeCall(batch_id=1, steps=1))  # which reports that slice
    assert 0 < reply.prompt_flops < 100 * TOKEN_FLOPS


@pytest.mark.parametrize("slices_before", range(1, 5))
def test_a_newcomer_never_waits_for_another_callers_long_slice_once_it_is_admitted(slices_before):
    simulation = Simulation(pages=1000)
    long = new_request(simulation.submit([text(0, 10_000)], params(1)), 0)
    short = new_request(simulation.submit([text(1, 10)], params(1)), 1)
    long.caller, long.order_key = 1, 1
    short.caller, short.order_key = 2, 2

    def prefill(*requests):
        budgets = {"flops": 20 * TOKEN_FLOPS, "idle_flops": 200 * TOKEN_FLOPS}
        (reply,) = simulation.shard.prefill(pb.PrefillCall(new_batch_id=1, requests=requests, **budgets))
        return reply

    alone = [prefill(long), *(prefill() for _ in range(slices_before - 1))]
    assert all(reply.prompt_flops > 100 * TOKEN_FLOPS for reply in alone)
    shared = [prefill(short)]
    while not shared[-1].tokens:
        shared.append(prefill())
    assert sum(reply.prompt_flops for reply in shared) < 100 * TOKEN_FLOPS


def test_beams_hold_the_prompt_once():
    simulation = Simulation(pages=100)
    simulation.submit([image(0, 10 * PAGE_SIZE)], params(PAGE_SIZE, beam_width=3))
    least_free = 100
    while simulation.router_moves() | simulation.shard_moves():
        least_free = min(least_free, simulation.free_pages)
    assert simulation.tower.group_sizes == [1]
    assert 10 < 100 - least_free <= 10 + 3
