"""Whole requests on the device: beside transformers, and beside eager, unoverlapped, lone or one-rank answers."""

from dataclasses import replace
from functools import partial
from itertools import cycle

import numpy as np
import pytest
import torch

from tests.support.engines import chat, finished, greedy, outcome, running, staggered, together
from tests.support.oracle import Oracle
from tests.support.pictures import picture
from tests.support.quantized_twins import write_quantized
from tests.support.random_adapters import write_random_adapter
from tests.support.twins import TWINS
from trifocal.runtime import supervisor
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_router.params import Params
from trifocal_router.request import Request
from trifocal_router.structured.formats import Format


@pytest.fixture(params=["qwen3", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)])
def folder(request):
    """A model with attention alone, and a hybrid with experts."""
    return request.getfixturevalue(request.param)


async def test_graphs_match_eager_decoding(device, folder):
    """In float32, where rounding that depends on the padded size is too small to change a token."""
    requests = [
        greedy(chat(picture(seed), "What?"), 20 + 30 * seed, ignore_eos=True, repetition_penalty=1.1)
        for seed in range(11)
    ]

    async def outcomes(**options):
        async with running(folder, device, dtype="float32", max_batch_total_tokens=8192, **options) as engine:
            return [outcome(generation) for generation in await together(engine, requests)]

    eager = await outcomes(enforce_eager=True)
    graphed = await outcomes(as_on_a_gpu=True)
    for actual, expected in zip(graphed, eager, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=0)


def requests_of_every_kind():
    """Each kind takes its own way through the sampler, and the first runs for as long as the others arrive."""

    def sampled(prompt, max_tokens, **params):
        return Request(prompt, Params(max_tokens=max_tokens, seed=max_tokens, **params))

    return [
        sampled(chat("Tell a story."), 90, temperature=0.7, top_k=20, top_p=0.8, ignore_eos=True),
        sampled(chat(picture(1, 210, 120), "What?"), 30, format=Format(regex="([a-z]{2,5} ){30}")),
        sampled(chat(picture(2), "And?"), 31, n=3, top_p=0.9, frequency_penalty=0.5, ignore_eos=True, top_logprobs=2),
        greedy(chat("Go on."), 32, repetition_penalty=1.3, presence_penalty=0.5, ignore_eos=True, prompt_logprobs=1),
        greedy(chat(picture(3, 70, 190), "Describe it."), 12, beam_width=3, n=3),
        sampled(chat("Stop soon."), 33, n=2, min_p=0.05, typical_p=0.9, stop_token_ids=range(0, 300, 9)),
    ]


async def test_overlapped_steps_match_steps_that_wait(device, folder, monkeypatch):
    """Only a GPU really runs behind the host, so only there can a step read what the host has already changed."""

    async def serve(**options):
        async with running(folder, device, dtype="float32", max_batch_total_tokens=4096, **options) as engine:
            generations = await staggered(engine, requests_of_every_kind())
            return [choice for generation in generations for choice in outcome(generation)], await engine.health()

    def warmup_call_without_overlap(*args, usual=supervisor.warmup_call):
        call = usual(*args)
        call.overlap_scheduling = False
        return call

    overlapped, overlapped_health = await serve(as_on_a_gpu=True)
    monkeypatch.setattr(supervisor, "warmup_call", warmup_call_without_overlap)
    waiting, waiting_health = await serve(enforce_eager=True)
    for actual, expected in zip(overlapped, waiting, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=0)
    assert waiting_health.overlapped_steps == 0 < overlapped_health.overlapped_steps


async def test_drafts_match_plain_decoding(device, folder):
    """A bias makes one answer nearly a loop, so that its drafts are both kept and rejected, beside prompts too."""
    loops = Params(max_tokens=200, seed=1, logit_bias={70: 9}, frequency_penalty=0.001, ignore_eos=True, top_logprobs=2)
    requests = [Request(chat(picture(4), "Again."), loops), *requests_of_every_kind()]

    async def serve(**options):
        settings = {"dtype": "float32", "max_batch_total_tokens": 4096, "as_on_a_gpu": True}
        async with running(folder, device, **settings, **options) as engine:
            return [await finished(engine, requests[0]), *await staggered(engine, requests)]

    drafted = await serve()
    for generation, plain in zip(drafted, await serve(speculate=0), strict=True):
        for actual, expected in zip(outcome(generation), outcome(plain), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=0)
    assert 100 < drafted[0].drafts.accepted < 195


def crowd_of(rows, request):
    """Return copies of a request with so many choices in all."""
    counts = [min(64, rows - start) for start in range(0, rows, 64)]
    return [replace(request, params=request.params.model_copy(update={"n": count})) for count in counts]


@pytest.mark.parametrize("quantize", ["int8", pytest.param("int4", marks=pytest.mark.slow)])
async def test_quantized_weights_at_many_rows_match_one_row(device, qwen, quantize):
    """A bias fixes the tokens, so that a near tie does not derail the comparison. Log-probabilities ignore it."""
    request = greedy(chat("Tell a story."), 6, logit_bias={70: 100})
    options = {"quantize": quantize, "max_batch_rows": 512, "max_batch_total_tokens": 32_768}
    async with running(qwen, device, as_on_a_gpu=True, **options) as engine:
        (expected,) = outcome(await finished(engine, request))
        assert all(logprob < -1 for _, logprob in expected)
        for rows in 40, 100, 300:
            generations = await together(engine, crowd_of(rows, request))
            choices = [choice for generation in generations for choice in outcome(generation)]
            np.testing.assert_allclose(choices, [expected] * rows, atol=0.15, rtol=0)  # in bfloat16


@pytest.mark.slow
async def test_an_fp8_checkpoint_matches_transformers(device, tmp_path):
    """Its experts are FP8 too. The other formats' libraries are not on a GPU machine."""
    block_fp8 = pytest.importorskip("tests.support.quantizers.block_fp8", exc_type=ImportError)
    folder = write_quantized(tmp_path, "qwen3_moe", partial(block_fp8.quantize, block=(32, 32)))
    request = greedy(chat(picture(1), "What?"), 20, ignore_eos=True, logit_bias=bias_against_markers(folder))
    async with running(folder, device, dtype="float32", as_on_a_gpu=True, max_batch_total_tokens=4096) as engine:
        (choice,) = (await finished(engine, request)).choices
    expected = Oracle(folder).score(request.prompt, choice.token_ids)[-len(choice.tokens) :]
    np.testing.assert_allclose([token.logprob for token in choice.tokens], expected, atol=1e-3, rtol=0)


def write_adapters(folder, base):
    return {f"rank{rank}": write_random_adapter(folder / str(rank), base, rank) for rank in (3, 24)}


@pytest.mark.slow
async def test_adapters_in_one_batch_match_merged_ones(device, qwen3, tmp_path):
    adapters = write_adapters(tmp_path, qwen3)
    request = greedy(chat(picture(1), "What?"), 20, ignore_eos=True, n=2)
    options = {"dtype": "float32", "max_batch_total_tokens": 4096}
    modules = [f"{name}={path}" for name, path in adapters.items()]
    async with running(qwen3, device, as_on_a_gpu=True, lora_modules=modules, **options) as engine:
        base, *adapted = await together(engine, [replace(request, model=name) for name in (None, *adapters)])
    assert outcome(adapted[0]) != outcome(base) != outcome(adapted[1])
    for generation, path in zip(adapted, adapters.values(), strict=True):
        async with running(qwen3, device, enforce_eager=True, lora=str(path), **options) as engine:
            expected = outcome(await finished(engine, request))
        np.testing.assert_allclose(outcome(generation), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", TWINS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.15), ("float32", 1e-3)])
async def test_twins_match_transformers(device, family, dtype, tolerance, request, sparse_twins, tmp_path):
    """transformers scores the tokens that we chose, so that a near tie in 16 bits does not derail the comparison."""
    if device == "cpu" and dtype == "float32" and family != "qwen3_5_moe":
        pytest.skip("test_parity.py and test_beams.py compare every family on a CPU in float32")
    folder = request.getfixturevalue(family)
    if family.endswith("moe") and dtype == "bfloat16":  # nor may one between experts, so all are chosen
        write = sparse_twins.write_qwen3_vl_moe if family == "qwen3_moe" else sparse_twins.write_qwen3_5_moe
        folder = write(tmp_path, num_experts_per_tok=sparse_twins.EXPERTS["num_experts"])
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


@pytest.mark.parametrize("quantize", [None, "int4"])
async def test_triton_compiles_nothing_after_the_warm_up(device, folder, quantize, tmp_path, monkeypatch):
    """The shard starts with an empty cache of Triton's, in which each compile leaves files. A CPU leaves none.

    With int4 the head is int8, and there are adapters too.
    """
    cache = tmp_path / "triton"
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache))
    request = Request(chat("Tell a story."), Params(max_tokens=3, temperature=0.7, top_k=20, top_p=0.8, seed=0))
    options = {"quantize": quantize, "max_batch_rows": 512, "max_batch_total_tokens": 32_768}
    models = [None]
    if quantize:
        adapters = write_adapters(tmp_path, folder)
        options["lora_modules"] = [f"{name}={path}" for name, path in adapters.items()]
        models += adapters
    async with running(folder, device, as_on_a_gpu=True, **options) as engine:
        after_warm_up = set(cache.rglob("*.*"))
        assert any(file.suffix == ".cubin" for file in after_warm_up) == (device == "cuda")
        drafted = greedy(chat("Again."), 400, logit_bias={70: 100})
        requests = [drafted, *requests_of_every_kind(), greedy(chat("1" * 1500), 3)]
        await staggered(engine, [replace(each, model=model) for each, model in zip(requests, cycle(models))])
        for rows, model in zip([1, 16, 17, 65, 300], cycle(models)):
            await together(engine, crowd_of(rows, replace(request, model=model)))
        assert sorted(file.name for file in set(cache.rglob("*.*")) - after_warm_up) == []


async def test_two_ranks_match_one(device, folder):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")

    async def outcome_on(ranks):
        options = {"dtype": "float32", "num_shard": ranks, "max_batch_total_tokens": 4096}
        async with running(folder, device, as_on_a_gpu=True, **options) as engine:
            return outcome(await finished(engine, greedy(chat(picture(0), "What?"), 30, n=3)))

    np.testing.assert_allclose(await outcome_on(2), await outcome_on(1), atol=1e-3, rtol=0)
