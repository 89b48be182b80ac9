import asyncio
import threading

import pytest
import torch

from tests.support.simulation import Simulation, text
from trifocal_proto import generate_pb2 as pb
from trifocal_router.params import Params
from trifocal_router.scheduling.new_request import new_request
from trifocal_shard.server.model_thread import ModelThread
from trifocal_shard.server.service import ShardService


async def test_jobs_run_in_the_order_of_their_numbers_and_in_inference_mode():
    thread, ran = ModelThread(0), []

    def job(number):
        ran.append(number)
        yield torch.is_inference_mode_enabled()

    results = await asyncio.gather(*(thread.call(number, lambda n=number: job(n)) for number in [3, 1, 0, 2]))
    assert ran == [0, 1, 2, 3] and all(results)
    assert not torch.is_inference_mode_enabled()


async def test_an_error_in_a_step_drops_its_requests_and_the_shard_goes_on(monkeypatch):
    simulation = Simulation()
    service = ShardService(pb.ShardInfo(), lambda call: (simulation.shard, simulation.info), exit_process=None)
    await service.Warmup(pb.WarmupCall(), None)

    def prefill(number):
        request = new_request(simulation.submit([text(0, 40)], Params(max_tokens=1)), number)
        return service.Prefill(pb.PrefillCall(number=number, new_batch_id=1, requests=[request], idle_flops=1e9), None)

    with monkeypatch.context() as patch:
        patch.setattr(simulation.runner, "forward", lambda *args: 1 / 0)
        failed = await prefill(0)
    assert (failed.suspects, failed.error) == ([0], "ZeroDivisionError: division by zero")
    assert failed.free_pages == simulation.info.pages
    assert len((await prefill(1)).tokens) == 1


@pytest.mark.parametrize(("ranks", "steps"), [(1, 3), (2, 20)])
async def test_only_a_lone_rank_ends_a_decode_when_the_next_call_arrives(ranks, steps):
    simulation = Simulation()
    simulation.info.ranks = ranks
    service = ShardService(pb.ShardInfo(), lambda call: (simulation.shard, simulation.info), exit_process=None)
    await service.Warmup(pb.WarmupCall(), None)
    request = new_request(simulation.submit([text(0, 40)], Params(max_tokens=99, ignore_eos=True)), 0)
    await service.Prefill(pb.PrefillCall(number=0, new_batch_id=1, requests=[request], idle_flops=1e9), None)

    loop = asyncio.get_running_loop()
    next_calls = []
    has_arrived = threading.Event()

    def call_next():
        next_calls.append(loop.create_task(service.Filter(pb.FilterCall(number=2), None)))
        loop.call_soon(has_arrived.set)  # after the task's first turn

    def call_next_in_third_decode_step():
        if simulation.runner.steps == 3:
            loop.call_soon_threadsafe(call_next)
            has_arrived.wait()
        return False

    simulation.runner.should_fail = call_next_in_third_decode_step
    replies = [reply async for reply in service.Decode(pb.DecodeCall(number=1, batch_id=1, steps=20), None)]
    await asyncio.gather(*next_calls)
    assert [len(reply.tokens) for reply in replies] == [1] * steps
