"""In float32 the answers are transformers', whatever else is in the batch."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import twins
from tests.support.engines import chat, finished, greedy, one_by_one, running, staggered, together
from tests.support.oracle import Oracle
from tests.support.pictures import picture
from tests.support.twins import TWINS
from trifocal_router.request import FrameSampling, RawPrompt, VideoItem
from trifocal_router.scheduling import scheduler
from trifocal_router.scheduling.new_request import new_request

TOLERANCE = 1e-3


def cases():
    wide = picture(1, 210, 120)
    tall = picture(2, 70, 190)
    tiny = picture(3, 30, 33)
    prompts = [
        chat(wide, "What is in the picture?"),
        chat("Tell a long story."),
        chat("Compare ", tall, " with ", wide, tiny, "in detail."),
        chat(tall, "Describe it."),
        chat("Count from 1 to   20,\n\n1 at a time."),
        chat(tiny, "Which colours are there? 색깔 🎨"),
        chat("Hi"),
        chat("What is this?", wide),
        chat("Why is the sky blue? " * 12),
    ]
    return [greedy(prompt, length) for prompt, length in zip(prompts, [40, 33, 12, 25, 9, 17, 30, 1, 21], strict=True)]


def assert_matches(generation, expected):
    prompt_ids, ids, logprobs = expected
    assert generation.prompt.token_ids.tolist() == prompt_ids
    assert generation.choices[0].token_ids == ids
    np.testing.assert_allclose(
        [token.logprob for token in generation.choices[0].tokens], logprobs, atol=TOLERANCE, rtol=0
    )


@pytest.fixture(scope="module", params=[*TWINS, pytest.param("smolvlm", marks=pytest.mark.slow)])
def folder(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)


@pytest.fixture(scope="module")
def expected(oracle):
    return [oracle.greedy(case.prompt, case.params.max_tokens) for case in cases()]


@pytest.fixture(scope="module")
async def engine(folder):
    async with running(folder, dtype="float32", prefix_caching=False) as engine:
        yield engine


async def test_alone(engine, expected):
    for generation, answer in zip(await one_by_one(engine, cases()), expected, strict=True):
        assert_matches(generation, answer)


@pytest.mark.parametrize("size", [3, 9])
async def test_in_a_batch_that_rows_join_and_leave(engine, expected, size):
    """Three rows are as many as M-RoPE has axes. Nine end one by one, so their batch passes through every size."""
    merges = (await engine.health()).merges
    # A twin's row can end before the next arrives, and nothing would be merged: so the first outlasts the others.
    first = greedy(cases()[0].prompt, 1000, ignore_eos=True)
    long = await engine.start(first)
    await anext(aiter(long))
    generations = await staggered(engine, cases()[1:size])
    long.end()
    for generation, answer in zip(generations, expected[1:], strict=False):
        assert_matches(generation, answer)
    assert (await engine.health()).merges > merges
    for generation, answer in zip(await together(engine, cases()[:size]), expected, strict=False):
        assert_matches(generation, answer)


async def test_in_a_crowd_in_chunks_of_24_tokens(folder, expected):
    async with running(folder, dtype="float32", max_batch_prefill_tokens=24) as engine:
        for generation, answer in zip(await together(engine, cases()), expected, strict=True):
            assert_matches(generation, answer)


async def test_prompt_logprobs(engine, oracle):
    prompt = chat("Look: ", picture(1, 210, 120), "What is in the picture? " * 20)
    generation = await finished(engine, greedy(prompt, 1, prompt_logprobs=0))
    np.testing.assert_allclose(generation.prompt_logprobs, oracle.score(prompt), atol=TOLERANCE, rtol=0)


async def test_video_images_and_text_in_one_batch(engine, oracle):
    if not oracle.is_qwen:
        pytest.skip("this family has no video")
    slow = VideoItem([picture(n, 150, 100) for n in range(7)], FrameSampling(fps=0.3))
    quick = VideoItem([picture(9, 70, 130)] * 2, FrameSampling(fps=4))
    prompts = [chat(slow, "What happens?"), chat(picture(1), "Compare", quick, slow), chat("Hi"), chat(picture(2), "?")]
    for prompt, generation in zip(prompts, await together(engine, [greedy(p, 12) for p in prompts]), strict=True):
        assert_matches(generation, oracle.greedy(prompt, 12))


async def test_a_photo_on_the_real_model(smolvlm):
    case = greedy(cases()[0].prompt, 6)
    async with running(smolvlm, dtype="float32") as engine:
        assert_matches(await finished(engine, case), Oracle(smolvlm).greedy(case.prompt, 6))


@pytest.mark.slow
async def test_a_tiled_photo_on_the_real_model(smolvlm_as_published):
    prompt = chat(picture(4, 900, 400), "What is in the picture?")
    expected = Oracle(smolvlm_as_published, size={"longest_edge": 1024}).greedy(prompt, 12)
    async with running(smolvlm_as_published, dtype="float32", max_pixels=1024**2) as engine:
        assert_matches(await finished(engine, greedy(prompt, 12)), expected)


async def test_a_tied_head(tmp_path):
    folder = twins.write_qwen2_vl(tmp_path, tie_word_embeddings=True)
    prompt = RawPrompt("What is <|vision_start|><|image_pad|><|vision_end|>?", [picture(5)])
    async with running(folder, dtype="float32") as engine:
        assert_matches(await finished(engine, greedy(prompt, 12)), Oracle(folder).greedy(prompt, 12))


@pytest.mark.parametrize("axes", [[0, 1, 1], [0, 2, 1], [1, 1, 2]], ids=["no width", "transposed", "no time"])
async def test_the_twin_would_notice_wrong_positions(qwen, monkeypatch, axes):
    def with_wrong_positions(generation, request_id):
        generation.prompt = replace(generation.prompt, position_ids=generation.prompt.position_ids[axes])
        return new_request(generation, request_id)

    monkeypatch.setattr(scheduler, "new_request", with_wrong_positions)
    case = cases()[0]
    async with running(qwen, dtype="float32") as engine:
        generation = await finished(engine, case)
    with pytest.raises(AssertionError):
        assert_matches(generation, Oracle(qwen).greedy(case.prompt, case.params.max_tokens))
