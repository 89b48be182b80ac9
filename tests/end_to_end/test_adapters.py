"""An adapter for each request: its answers are PEFT's, whatever shares the batch and the caches with it."""

import logging
import shutil
from dataclasses import replace
from functools import partial
from itertools import combinations
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.end_to_end.test_parity import TOLERANCE, assert_matches
from tests.support.adapters import NAMES, Adapted, adapted
from tests.support.engines import chat, finished, greedy, one_by_one, outcome, running, staggered, together, until
from tests.support.forked_shards import ForkedShard
from tests.support.pictures import picture
from tests.support.quantized_twins import write_quantized
from tests.support.quantizers import awq, block_fp8, gptq
from tests.support.twins import TWINS
from trifocal.runtime import processes, supervisor
from trifocal.runtime.launcher import launch, resolve
from trifocal_kernels.quantization import quantize_int4, quantize_int8
from trifocal_router.errors import UnavailableError
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.options import Options
from trifocal_router.params import Params
from trifocal_router.request import Request

PHOTO = picture(1, 150, 120)
QUESTION = chat(PHOTO, "What is in the picture? Describe it, and leave nothing out. " * 3)
OTHER_QUESTION = chat("Look.", PHOTO, "And this?")  # which parts from the first before its image
LENGTH = 8


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def for_each_model(request):
    return [replace(request, model=name, ticket=Ticket()) for name in NAMES]


def serve(model, dtype="float32", **options):
    return running(model.base, dtype=dtype, lora_modules=model.folders, **options)


def expected_answers(model, prompt):
    """Return PEFT's answer for each of `NAMES`, having checked that no two models could be taken for each other."""
    answers = [model.oracles[name].greedy(prompt, LENGTH) for name in NAMES]
    for (_, ids, logprobs), (_, other_ids, other_logprobs) in combinations(answers, 2):
        assert ids != other_ids or np.abs(np.subtract(logprobs, other_logprobs)).max() > 10 * TOLERANCE
    return answers


async def assert_each_gets_its_own_answer(model, **options):
    """Ask at once, then from the prefix cache, and then something else, which only the encoder cache helps with."""
    async with serve(model, **options) as engine:
        first = await together(engine, for_each_model(greedy(QUESTION, LENGTH)))
        again = await together(engine, for_each_model(greedy(QUESTION, LENGTH)))
        other = await together(engine, for_each_model(greedy(OTHER_QUESTION, LENGTH)))
        health = await engine.health()
    for generations, prompt in (first, QUESTION), (other, OTHER_QUESTION):
        for generation, expected in zip(generations, expected_answers(model, prompt), strict=True):
            assert_matches(generation, expected)
    assert list(map(outcome, again)) == list(map(outcome, first))
    assert not any(generation.cached_tokens for generation in first)
    assert all(generation.cached_tokens <= generation.prompt.images[0].start for generation in other)
    assert all(generation.cached_tokens for generation in again)
    assert health.images_encoded == 3  # the adapter that leaves the tower alone shares the base model's embeddings


@pytest.mark.parametrize("family", [each if each in ("qwen", "qwen3_5") else slow(each) for each in TWINS])
async def test_adapters_and_the_base_at_once_and_then_from_the_caches(family, request):
    await assert_each_gets_its_own_answer(adapted(request.getfixturevalue(family)))


@pytest.mark.parametrize("family", ["qwen3", slow("qwen3_5")])
async def test_on_two_ranks(family, request):
    await assert_each_gets_its_own_answer(adapted(request.getfixturevalue(family)), num_shard=2)


def round_as_int4_does(model):
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and "visual" not in name:
            quantize = quantize_int8 if name == "lm_head" else quantize_int4
            layer.weight.data = quantize(layer.weight.data, torch.float32).widened()


@pytest.mark.slow
async def test_over_weights_that_are_rounded_as_they_load(qwen, tmp_path):
    await assert_each_gets_its_own_answer(Adapted(qwen, tmp_path, round_as_int4_does), quantize="int4")


@pytest.mark.parametrize(
    ("twin", "quantize", "ranks"),
    [
        ("qwen", partial(awq.quantize, modules_to_not_convert=()), 1),
        slow("qwen3_5", partial(gptq.quantize, sym=False, desc_act=True), 2),
        slow("qwen3", block_fp8.quantize, 1),
    ],
    ids=["awq", "gptq", "fp8"],
)
async def test_over_a_quantised_checkpoint(twin, quantize, ranks, tmp_path):
    (tmp_path / "base").mkdir()
    model = Adapted(write_quantized(tmp_path / "base", twin, quantize), tmp_path)
    await assert_each_gets_its_own_answer(model, num_shard=ranks)


@pytest.mark.parametrize("family", ["qwen", slow("qwen3_5")])
async def test_one_after_another_none_finds_what_the_others_have_left(family, request):
    model = adapted(request.getfixturevalue(family))
    async with serve(model) as engine:
        generations = await one_by_one(engine, for_each_model(greedy(QUESTION, LENGTH)))
        beams = await together(engine, for_each_model(greedy(QUESTION, 5, beam_width=3, n=3, prompt_logprobs=0)))
    assert not any(generation.cached_tokens for generation in generations)
    for generation, expected in zip(generations, expected_answers(model, QUESTION), strict=True):
        assert_matches(generation, expected)
    for generation, name in zip(beams, NAMES, strict=True):
        oracle = model.oracles[name]
        assert [beam.token_ids for beam in generation.choices] == [ids for ids, _ in oracle.beams(QUESTION, 3, 5)]
        np.testing.assert_allclose(generation.prompt_logprobs, oracle.score(QUESTION), atol=TOLERANCE, rtol=0)


def mixed_requests():
    sampled = Request(chat("Tell a story."), Params(max_tokens=40, seed=2, n=2, ignore_eos=True))
    return [
        *for_each_model(greedy(OTHER_QUESTION, 36, ignore_eos=True)),
        *for_each_model(sampled),
        replace(greedy(chat("Hi"), 9, beam_width=2, n=2), model="both"),
    ]


@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen", "bfloat16"), slow("qwen", "float32"), slow("qwen3_5", "bfloat16")]
)
async def test_the_bits_depend_on_no_neighbour_chunk_draft_or_preemption(family, dtype, request):
    model = adapted(request.getfixturevalue(family))
    async with serve(model, dtype, prefix_caching=False, image_cache_mb=0, speculate=0) as engine:
        alone = await one_by_one(engine, mixed_requests())
    solo = list(map(outcome, alone))
    one_caller = Ticket()
    predicted = [
        replace(each, params=each.params.model_copy(update={"prediction": answer.choices[0].text}), ticket=one_caller)
        for each, answer in zip(mixed_requests(), alone, strict=True)
    ]
    small = {"max_batch_total_tokens": 12 * 32, "max_batch_prefill_tokens": 19, "max_stall_ms": 1}
    async with serve(model, dtype, as_on_a_gpu=True, **small) as engine:
        assert list(map(outcome, await staggered(engine, mixed_requests()))) == solo
        crowded = await together(engine, predicted)
        assert list(map(outcome, crowded)) == solo
        assert (await engine.health()).preemptions
        drafted = await one_by_one(engine, predicted[:4])
        assert list(map(outcome, drafted)) == solo[:4]
    assert any(generation.drafts.accepted for generation in drafted[1:3])  # whose adapters change the decoder


async def test_the_base_model_answers_as_on_a_server_with_no_adapters(qwen):
    request = greedy(QUESTION, 20, ignore_eos=True)
    async with running(qwen, dtype="bfloat16") as engine:
        plain = await finished(engine, request)
    async with serve(adapted(qwen), "bfloat16") as engine:
        base, *_ = await together(engine, for_each_model(request))
    assert outcome(base) == outcome(plain)


async def test_the_log_names_the_adapter(qwen, caplog):
    async with serve(adapted(qwen)) as engine:
        with caplog.at_level(logging.INFO):
            await one_by_one(engine, for_each_model(greedy(chat("Hi"), 1)))
    assert [record.fields.get("adapter") for record in caplog.records if record.message == "Request ended"] == NAMES


@pytest.mark.slow
async def test_after_a_crash_answers_go_on_with_the_same_adapters_or_not_at_all(qwen, tmp_path):
    model = adapted(qwen)
    folders = model.folders | {"text": shutil.copytree(model.folders["text"], tmp_path / "text")}
    requests = for_each_model(greedy(QUESTION, 300, ignore_eos=True))
    spawned = []

    async def across_a_crash(engine):
        generations = [await engine.start(request) for request in requests]
        await until(lambda: all(generation.has_started for generation in generations))
        spawned[-1].kill()
        for generation in generations:
            await generation.result()
        return list(map(outcome, generations))

    def spawn(*arguments):
        spawned.append(ForkedShard(*arguments))
        return spawned[-1]

    options = Options(str(qwen), device="cpu", dtype="float32", lora_modules=folders)
    with patch.object(processes, "spawn_shard", spawn), patch.object(supervisor, "_CRASH_LOOP_LIMIT", 1):
        async with launch(*resolve(options)) as (engine, _):
            undisturbed = list(map(outcome, await together(engine, requests)))
            assert await across_a_crash(engine) == undisturbed
            assert len(spawned) == 2
            shutil.copytree(model.folders["both"], folders["text"], dirs_exist_ok=True)
            with pytest.raises(UnavailableError, match="an adapter's files have changed"):
                await across_a_crash(engine)
