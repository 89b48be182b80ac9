"""A thought's budget, and the grammar after it, give the same bits however the shard gets to them."""

import pytest

from tests.support.engines import chat, finished, one_by_one, outcome, running, together
from tests.support.thinking import template, write_thinking_twin
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_router.params import Params
from trifocal_router.request import Request
from trifocal_router.structured.formats import Format
from trifocal_router.text.tokenizer import Tokenizer

BUDGET = 45
ANSWER = Format(regex="The answer is [a-z]{20}")


def whole_text(generation):
    return generation.tokenizer.decode(generation.choices[0].token_ids)


@pytest.fixture(scope="module", params=["always", "if the model likes"])
async def case(request, qwen, qwen3_5, tmp_path_factory):
    """A folder, some requests, and their answers with no drafts."""
    twin = qwen if request.param == "always" else qwen3_5
    folder = write_thinking_twin(twin, tmp_path_factory.mktemp("thinks"), template(request.param))
    encode = Tokenizer(Checkpoint(folder)).encode
    letters = encode("q") + encode("x") + encode("z")
    bias = dict.fromkeys(letters, 20) | dict.fromkeys(encode("<think>"), 60)
    shared = {"max_tokens": 100, "thinking_token_budget": BUDGET, "logit_bias": bias}
    shared["bad_words"] = ["<think><think>", "q<think>", "x<think>", "z<think>"]  # so that it only opens a thought
    settings = [
        {"seed": 1},
        {"seed": 2, "format": ANSWER, "n": 2},
        {"temperature": 0, "format": ANSWER},
        {"beam_width": 2, "format": ANSWER},
    ]
    requests = [Request(chat(f"Question {index}"), Params(**shared | own)) for index, own in enumerate(settings)]
    async with running(folder, speculate=0) as engine:
        plain = await one_by_one(engine, requests)
    for generation in plain:
        assert generation.reasoning_tokens == BUDGET * len(generation.choices)
        assert generation.choices[0].text.startswith("The answer is ") == bool(generation.grammar)
    return folder, requests, plain


def changed(request, **params):
    return Request(request.prompt, request.params.model_copy(update=params))


@pytest.mark.slow
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
async def test_drafts_and_preemptions_change_nothing(case, as_on_a_gpu):
    folder, requests, plain = case
    async with running(folder, as_on_a_gpu=as_on_a_gpu, max_batch_total_tokens=10 * 32) as engine:
        right = [whole_text(generation).removeprefix("<think>") for generation in plain]
        for texts in right, [text.replace("</think>", "qqq") for text in right]:  # which goes past the budget
            predicted = [changed(request, prediction=text) for request, text in zip(requests, texts, strict=True)]
            for send in one_by_one, together:
                generations = await send(engine, predicted)
                assert list(map(outcome, generations)) == list(map(outcome, plain))
                assert generations[0].drafts.accepted and generations[2].drafts.accepted
        assert (await engine.health()).preemptions


@pytest.mark.slow
@pytest.mark.parametrize("case", ["always"], indirect=True)
async def test_a_thought_goes_on_after_a_crash(case):
    folder, requests, _ = case
    request = changed(requests[1], thinking_token_budget=800, max_tokens=900)
    spawned = []
    async with running(folder, spawned=spawned, speculate=0) as engine:
        undisturbed = await finished(engine, request)
        generation = await engine.start(request)
        await anext(aiter(generation))
        spawned[0].kill()
        await generation.result()
        assert (await engine.health()).prompt_tokens_computed > len(generation.prompt)  # the new shard's
    assert outcome(generation) == outcome(undisturbed) and generation.reasoning_tokens == 2 * 800
