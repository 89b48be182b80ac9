"""`make gpu-check`. It needs no network. `make test` runs the same checks on the CPU, so that they cannot rot."""

import numpy as np
import pytest
import torch

from tests.support.engines import chat, greedy, outcome, running, together
from tests.support.oracle import Oracle
from tests.support.pictures import picture
from tests.support.twins import TWINS
from trifocal_kernels.check import AttentionShape, compare_with_reference
from trifocal_kernels.select import tuned_kernels
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_router.params import Params
from trifocal_router.request import Request

SHAPES = [
    AttentionShape(9, 3, 64, 32, causal=True),  # SmolVLM-256M
    AttentionShape(12, 12, 64, 128, causal=False),
    AttentionShape(12, 2, 128, 32, causal=True),  # Qwen2-VL-2B
    AttentionShape(28, 4, 128, 32, causal=True),  # Qwen2-VL-7B
    AttentionShape(16, 16, 80, 128, causal=False),
    AttentionShape(32, 8, 128, 32, causal=True, is_normed=True),  # Qwen3-VL-4B
]


@pytest.fixture(scope="module")
def device(request):
    name = request.config.getoption("--device")
    if name == "cuda" and not torch.cuda.is_available():
        pytest.exit("torch finds no GPU", returncode=1)
    return name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_kernels_match_the_reference(device, dtype):
    results = list(compare_with_reference(tuned_kernels(torch.device(device), dtype), SHAPES))
    assert [result for result in results if not result.passed] == []


@pytest.mark.parametrize("family", TWINS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.15)])
async def test_twins_match_transformers(device, family, dtype, tolerance, request):
    """transformers scores the tokens that we chose, so that a near tie in 16 bits does not derail the comparison."""
    folder = request.getfixturevalue(family)
    prompts = [chat("Tell a story."), chat(picture(1, 210, 120), "What?"), chat(picture(2), "and", picture(3, 70, 190))]
    requests = [greedy(prompt, 40, ignore_eos=True, logit_bias=no_markers(folder)) for prompt in prompts]
    requests += [
        Request(prompts[1], Params(max_tokens=40, seed=1, top_k=20, top_p=0.9, n=3, logit_bias=no_markers(folder))),
        greedy(prompts[1], 20, beam_width=3, n=3, logit_bias=no_markers(folder)),
    ]
    async with running(folder, device, dtype=dtype, max_batch_total_tokens=4096, max_batch_prefill_tokens=50) as engine:
        generations = await together(engine, requests)
    oracle = Oracle(folder)
    for asked, generation in zip(requests, generations, strict=True):
        for choice in generation.choices:
            expected = oracle.score(asked.prompt, choice.token_ids)[-len(choice.tokens) :]
            np.testing.assert_allclose([token.logprob for token in choice.tokens], expected, atol=tolerance, rtol=0)


def no_markers(folder):
    """transformers would look for an image behind a generated marker."""
    config = Checkpoint(folder).config
    return {config[name]: -100 for name in ("image_token_id", "video_token_id") if name in config}


async def test_graphs_match_eager_decoding(device, qwen):
    """In float32, where rounding that depends on the padded size is too small to change a token."""
    requests = [
        greedy(chat(picture(seed), "What?"), 20 + 30 * seed, ignore_eos=True, repetition_penalty=1.1)
        for seed in range(11)
    ]
    outcomes = []
    for eager in True, False:
        async with running(
            qwen, device, not eager, dtype="float32", enforce_eager=eager, max_batch_total_tokens=8192
        ) as engine:
            outcomes.append([np.array(outcome(generation)) for generation in await together(engine, requests)])
    for eager, graphed in zip(*outcomes, strict=True):
        np.testing.assert_allclose(graphed, eager, atol=1e-3, rtol=0)


async def test_two_ranks_match_one(device, qwen):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    outcomes = []
    for ranks in 1, 2:
        async with running(qwen, device, True, dtype="float32", num_shard=ranks, max_batch_total_tokens=4096) as engine:
            outcomes.append(outcome((await together(engine, [greedy(chat(picture(0), "What?"), 30, n=3)]))[0]))
    np.testing.assert_allclose(outcomes[1], outcomes[0], atol=1e-3, rtol=0)
