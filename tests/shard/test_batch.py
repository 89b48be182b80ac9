"""Merging and filtering, call by call, at every size where a transposed tensor could pass for the right one."""

import numpy as np
import pytest
import torch

from tests.support.engines import chat
from tests.support.oracle import Oracle
from tests.support.pictures import picture
from tests.support.prompts import build_prompt
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_proto import generate_pb2 as pb
from trifocal_router.generation import Generation
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.params import Params
from trifocal_router.scheduling.new_request import new_request
from trifocal_shard.startup.config import ShardConfig
from trifocal_shard.startup.warmup import warm_up
from trifocal_shard.state.batch import VlmBatch


@pytest.fixture(scope="module")
def core(qwen):
    with torch.inference_mode():
        core, _ = warm_up(ShardConfig(Checkpoint(qwen), "cpu", "float32"), pb.WarmupCall(max_batch_prefill_tokens=4096))
        yield core


@pytest.mark.parametrize("size", [1, 2, 3, 4, 9])
def test_rows_join_one_a_step_and_one_leaves(qwen, core, size):
    builder, oracle = PromptBuilder(Checkpoint(qwen)), Oracle(qwen)
    prompts = [chat(picture(seed, 60 + 40 * seed, 200 - 15 * seed), "What?") for seed in range(size)]
    tokens = []
    for number, prompt in enumerate(prompts):
        generation = Generation(
            build_prompt(builder, prompt), Params(max_tokens=14, temperature=0), builder.tokenizer, []
        )
        image = generation.prompt.images[0][1]
        call = pb.PrefillCall(
            batch_id=0, new_batch_id=1, requests=[new_request(generation, number)], flops=1e18, idle_flops=1e18
        )
        call.pixels.add(digest=image.digest, data=image.pixels.tobytes())
        tokens += next(core.prefill(call)).tokens
        next(core.concatenate(pb.ConcatenateCall(batch_ids=[0, 1])))
        assert core.running.batches[0].position_ids.shape == (3, number + 1)
    tokens += next(core.decode(pb.DecodeCall(batch_id=0, steps=1))).tokens
    next(core.filter(pb.FilterCall(rows=[pb.FilterCall.Rows(request_id=1)])))
    tokens += [token for reply in core.decode(pb.DecodeCall(batch_id=0, steps=99)) for token in reply.tokens]

    for number, prompt in enumerate(prompts):
        ours = [token for token in tokens if token.request_id == number]
        _, ids, logprobs = oracle.greedy(prompt, size if number == 1 else 14, eos_token_id=None)
        assert [token.id for token in ours] == ids
        np.testing.assert_allclose([token.logprob for token in ours], logprobs, atol=1e-3, rtol=0)


def test_concatenate_and_filter_work_along_the_rows():
    positions = np.arange(9).reshape(3, 3)
    numbers = np.arange(3)
    halves = slice(0, 1), slice(1, 3)
    parts = [VlmBatch(list("abc")[part], 10 + numbers[part], numbers[part], positions[:, part]) for part in halves]
    merged = VlmBatch.concatenate(parts)
    assert merged.position_ids.tolist() == positions.tolist()
    kept = merged.filter([2, 0])
    assert kept.slots.tolist() == [12, 10]
    assert (kept.rows, kept.input_ids.tolist(), kept.position_ids.tolist()) == (
        ["c", "a"],
        [2, 0],
        [[2, 0], [5, 3], [8, 6]],
    )


def test_calls_that_rest_on_stale_replies_are_harmless(core):
    next(core.filter(pb.FilterCall(rows=[pb.FilterCall.Rows(request_id=77, choice=3)])))
    next(core.concatenate(pb.ConcatenateCall(batch_ids=[40, 41])))
    (reply,) = core.decode(pb.DecodeCall(batch_id=42, steps=5))
    assert not reply.tokens and reply.free_pages == core.running.kv_cache.pool.size
