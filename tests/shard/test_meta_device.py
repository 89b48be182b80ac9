"""A step on the device that has no values."""

import pytest
import torch

from tests.support.engines import chat
from tests.support.launches import META, note_launches
from tests.support.meta_outputs import make_up_tokens
from tests.support.pictures import picture
from tests.support.prompts import build_prompt
from tests.support.twins import TWINS
from trifocal_kernels.gpu.backend import TritonKernels
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import ModelConfig
from trifocal_models.ranks import ONE_RANK
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_proto import generate_pb2 as pb
from trifocal_router.generation import Generation
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.params import Params
from trifocal_router.scheduling.new_request import new_request
from trifocal_shard.core import EngineCore
from trifocal_shard.execution.model_runner import ModelRunner


@pytest.fixture
def launches(monkeypatch):
    return note_launches(monkeypatch)


@pytest.mark.parametrize("family", TWINS)
def test_the_model_runs_on_the_meta_device(launches, family, request, monkeypatch):
    """There, reading a value back raises, and so does mixing in a tensor that was left on the CPU.

    Only the commit may read, so it is given made-up values.
    """
    outputs = make_up_tokens(monkeypatch)
    checkpoint = Checkpoint(request.getfixturevalue(family))
    model = ModelConfig(checkpoint).load(TritonKernels(META, torch.bfloat16))
    builder = PromptBuilder(checkpoint)
    prompt = build_prompt(builder, chat(picture(0), "What?"))
    generation = Generation(
        prompt, Params(max_tokens=9, n=2, prompt_logprobs=0, repetition_penalty=1.1), builder.tokenizer, []
    )
    ((_, image),) = prompt.images

    runner = ModelRunner(model.decoder, 64)
    config = pb.WarmupCall(max_batch_prefill_tokens=4096, overlap_scheduling=True)
    core = EngineCore(runner, DataParallelEncoder(model.tower, ONE_RANK), 64, config)
    pixels = [pb.Pixels(digest=image.digest, data=image.pixels.tobytes())]
    for number in range(2):  # the second is a mixed step, in which the first request's rows copy their shared page
        requests = [new_request(generation, number)]
        next(
            core.prefill(pb.PrefillCall(new_batch_id=1, requests=requests, pixels=pixels, flops=1e18, idle_flops=1e18))
        )
        next(core.concatenate(pb.ConcatenateCall(batch_ids=[0, 1])))
    list(core.decode(pb.DecodeCall(steps=1)))
    runner.capture_graphs(64)
    list(core.decode(pb.DecodeCall(steps=2)))

    devices, lengths = zip(*outputs, strict=True)
    assert set(devices) == {META} and sum(lengths) == 2 + 3 * 4 + 2 * (len(prompt) - 1)  # samples, and prompt scores
    logits = model.decoder.logits(torch.empty(3, model.decoder.config.hidden_size, dtype=torch.bfloat16, device=META))
    assert (logits.device, logits.shape) == (META, (3, model.decoder.config.vocab_size))
    assert {"attend", "rotate_and_cache", "rms_norm", "gated_silu"} < {kernel.__name__ for kernel, *_ in launches}
