"""Whole requests on the device, beside transformers, beside eager decoding, and on two ranks beside one."""

import numpy as np
import pytest
import torch

from tests.support.engines import chat, finished, greedy, outcome, running, together
from tests.support.oracle import Oracle
from tests.support.pictures import picture
from tests.support.twins import TWINS
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_router.params import Params
from trifocal_router.request import Request


async def test_graphs_match_eager_decoding(device, qwen):
    """In float32, where rounding that depends on the padded size is too small to change a token."""
    requests = [
        greedy(chat(picture(seed), "What?"), 20 + 30 * seed, ignore_eos=True, repetition_penalty=1.1)
        for seed in range(11)
    ]

    async def outcomes(**options):
        async with running(qwen, device, dtype="float32", max_batch_total_tokens=8192, **options) as engine:
            return [outcome(generation) for generation in await together(engine, requests)]

    eager = await outcomes(enforce_eager=True)
    graphed = await outcomes(as_on_a_gpu=True)
    for actual, expected in zip(graphed, eager, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", TWINS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.15), ("float32", 1e-3)])
async def test_twins_match_transformers(device, family, dtype, tolerance, request):
    """transformers scores the tokens that we chose, so that a near tie in 16 bits does not derail the comparison."""
    folder = request.getfixturevalue(family)
    bias = bias_against_markers(folder)
    prompts = [chat("Tell a story."), chat(picture(1, 210, 120), "What?"), chat(picture(2), "and", picture(3, 70, 190))]
    requests = [greedy(prompt, 40, ignore_eos=True, logit_bias=bias) for prompt in prompts]
    requests += [
        Request(prompts[1], Params(max_tokens=40, seed=1, top_k=20, top_p=0.9, n=3, logit_bias=bias)),
        greedy(prompts[1], 20, beam_width=3, n=3, logit_bias=bias),
    ]
    async with running(folder, device, dtype=dtype, max_batch_total_tokens=4096, max_batch_prefill_tokens=50) as engine:
        generations = await together(engine, requests)
    oracle = Oracle(folder)
    for asked, generation in zip(requests, generations, strict=True):
        for choice in generation.choices:
            expected = oracle.score(asked.prompt, choice.token_ids)[-len(choice.tokens) :]
            np.testing.assert_allclose([token.logprob for token in choice.tokens], expected, atol=tolerance, rtol=0)


def bias_against_markers(folder):
    """Return a logit bias that forbids the media markers, behind which transformers would look for an image."""
    config = Checkpoint(folder).config
    return {config[name]: -100 for name in ("image_token_id", "video_token_id") if name in config}


async def test_two_ranks_match_one(device, qwen):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")

    async def outcome_on(ranks):
        options = {"dtype": "float32", "num_shard": ranks, "max_batch_total_tokens": 4096}
        async with running(qwen, device, as_on_a_gpu=True, **options) as engine:
            return outcome(await finished(engine, greedy(chat(picture(0), "What?"), 30, n=3)))

    np.testing.assert_allclose(await outcome_on(2), await outcome_on(1), atol=1e-3, rtol=0)
