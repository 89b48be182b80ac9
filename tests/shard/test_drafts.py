"""Steps in which a row brings a draft, on the real model and sampler."""

import pytest
import torch

from tests.support.drafts import ScriptedDrafter
from tests.support.engines import chat
from tests.support.pictures import picture
from tests.support.prompts import build_prompt
from trifocal_kernels.select import tuned_kernels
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

PAGES, TOKENS = 40, 40
SETTINGS = [
    {"temperature": 0, "top_logprobs": 2},
    {"seed": 1, "n": 2, "top_p": 0.9, "repetition_penalty": 1.3, "processed_logprobs": True},
    {"seed": 2, "top_k": 3, "frequency_penalty": -1.5, "presence_penalty": 0.4},
]


@pytest.fixture(scope="module", params=["qwen", "qwen3_5_moe"])
def run(request):
    """Returns a function that gives the tokens by request and choice, and the number of steps that they took."""
    checkpoint = Checkpoint(request.getfixturevalue(request.param))
    model = ModelConfig(checkpoint).load(tuned_kernels(torch.device("cpu"), torch.float32))
    builder = PromptBuilder(checkpoint)
    prompt = build_prompt(builder, chat(picture(0), "What?"))
    ((_, image),) = prompt.images
    call = pb.PrefillCall(new_batch_id=1, flops=1e18, idle_flops=1e18)
    call.pixels.add(digest=image.digest, data=image.pixels.tobytes())
    for number, settings in enumerate(SETTINGS):
        generation = Generation(prompt, Params(max_tokens=TOKENS, **settings), builder.tokenizer, [])
        call.requests.append(new_request(generation, number))

    @torch.inference_mode()
    def run(drafter=None, graphs=False):
        runner = ModelRunner(model.decoder, PAGES)
        if graphs:
            runner.capture_graphs(PAGES)
        config = pb.WarmupCall(max_batch_prefill_tokens=4096)
        core = EngineCore(runner, DataParallelEncoder(model.tower, ONE_RANK), PAGES, config, drafter=drafter)
        replies = [*core.prefill(call), *core.decode(pb.DecodeCall(batch_id=1, steps=TOKENS))]
        assert core.health().free_pages == PAGES
        answers = {}
        for reply in replies:
            for token in reply.tokens:
                token.ClearField("drafted_from")
                token.ClearField("rejected_from")
                answers.setdefault((token.request_id, token.choice), []).append(token)
        return answers, len(replies)

    return run


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("right", [0, 2, 4])
def test_a_draft_changes_only_the_number_of_steps(run, right, graphs):
    expected, _ = run()

    def drafter(row):
        coming = expected[row.group.id, row.choice][len(row.generated) :]
        return [token.id if index < right else token.id ^ 1 for index, token in enumerate(coming[:4])]

    answers, steps = run(ScriptedDrafter(drafter), graphs)
    assert answers == expected
    assert steps == 1 + -(-(TOKENS - 1) // (1 + right))
