import asyncio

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
