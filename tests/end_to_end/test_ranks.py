"""Tensor parallelism, on CPU ranks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.engines import chat, finished, greedy, one_by_one, outcome, running, staggered, together
from tests.support.pictures import picture
from tests.support.twins import TWINS
from trifocal_kernels.reference import Kernels
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import ModelConfig
from trifocal_models.ranks import Ranks
from trifocal_models.vision.budget import FlopsBudget
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_router.params import Params
from trifocal_router.request import Request

A, B, C = picture(1, 200, 150), picture(2, 60, 150), picture(3, 90, 90)


def requests():
    return [
        greedy(chat("Compare these three pictures, one by one.", A, B, C), 20, ignore_eos=True, prompt_logprobs=0),
        Request(
            chat(B, "Describe it, and leave nothing out."),
            Params(max_tokens=30, seed=1, top_p=0.9, repetition_penalty=1.2, ignore_eos=True),
        ),
        Request(chat("Tell a story."), Params(max_tokens=36, seed=2, n=3, ignore_eos=True)),
        greedy(chat(A, "And this?"), 12, beam_width=3, n=3),
    ]


def assert_close(generations, expected):
    for generation, other in zip(generations, expected, strict=True):
        for ours, theirs in zip(outcome(generation), outcome(other), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)  # ids too, which then are equal
        np.testing.assert_allclose(generation.prompt_logprobs, other.prompt_logprobs, atol=1e-3, rtol=0)


# Ranks that share two cores with other tests wait for each other at every layer, so only one case is quick.
SLOW_SPLITS = [("qwen", 4), *((family, 2) for family in TWINS if family != "qwen3")]


@pytest.mark.parametrize(
    ("family", "ranks"), [("qwen3", 2), *(pytest.param(*split, marks=pytest.mark.slow) for split in SLOW_SPLITS)]
)
async def test_ranks_give_the_answers_of_one(family, ranks, request):
    folder = request.getfixturevalue(family)
    async with running(folder, dtype="float32") as engine:
        expected = await one_by_one(engine, requests())
        whole = engine.info.decoder_bytes
    # Room for the largest request, and little more.
    tokens = max(len(g.prompt) + 32 + g.params.rows * (g.params.max_tokens + 32) for g in expected)
    options = {"max_batch_prefill_tokens": 19, "max_batch_total_tokens": tokens, "max_stall_ms": 1}
    async with running(folder, dtype="float32", num_shard=ranks, **options) as engine:
        joined = await staggered(engine, requests())
        # Each of these outgrows the pages that it is admitted with.
        hungry = greedy(chat("Hi"), 90, n=engine.info.pages // 5, ignore_eos=True)
        # One caller's requests go in order. Lighter callers would go ahead, and might keep the hungry ones apart.
        crowded = await together(engine, [replace(each, ticket=hungry.ticket) for each in [hungry] * 3 + requests()])
        await finished(engine, requests()[1])
        cached = await finished(engine, requests()[1])
        health = await engine.health()
        assert whole / ranks <= engine.info.decoder_bytes < 1.2 * whole / ranks  # 4 ranks share 2 key heads
    assert_close(joined, expected)
    assert list(map(outcome, [*crowded[3:], cached])) == list(map(outcome, [*joined, joined[1]]))
    assert health.merges and health.preemptions and cached.cached_tokens


@pytest.mark.slow
async def test_the_real_model_on_three_ranks(smolvlm):
    asked = [greedy(chat(A, B, "What is in these pictures?"), 6), greedy(chat("Name a colour."), 4, beam_width=2, n=2)]
    async with running(smolvlm, dtype="float32") as engine:
        expected = await together(engine, asked)
    async with running(smolvlm, dtype="float32", num_shard=3) as engine:
        assert_close(await together(engine, asked), expected)


def test_each_rank_encodes_only_its_own_frames_and_all_pause_alike(idefics, monkeypatch):
    tower = ModelConfig(Checkpoint(idefics)).load(Kernels(torch.device("cpu"), torch.float32)).tower
    monkeypatch.setattr(Ranks, "all_reduce", lambda self, x: x)
    images = [torch.randint(256, (frames, 54, 54, 3), dtype=torch.uint8) for frames in (3, 2)]

    def encode(ranks):
        budget, slices = FlopsBudget(), 0
        progress = DataParallelEncoder(tower, ranks).encode(images, budget)
        try:
            while True:
                if budget.left <= 0:
                    budget.left, slices = tower.flops([1, 54, 54, 3]) / 4, slices + 1
                next(progress)
        except StopIteration as end:
            return torch.cat(end.value).unflatten(0, (5, -1)), slices

    parts, slices = zip(*(encode(Ranks(index, 3)) for index in range(3)), strict=True)
    assert [int(part.flatten(1).any(1).sum()) for part in parts] == [2, 2, 1]
    assert len(set(slices)) == 1 and 8 <= slices[0] <= 9
    torch.testing.assert_close(sum(parts), encode(Ranks())[0], atol=1e-4, rtol=0)
