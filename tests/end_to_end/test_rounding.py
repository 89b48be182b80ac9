"""`--quantize int8` and `int4`."""

import numpy as np
import pytest
import torch

from tests.support import twins
from tests.support.engines import chat, greedy, one_by_one, outcome, running, together
from tests.support.oracle import Oracle
from tests.support.pictures import picture
from trifocal_kernels.quantization import quantize_int4

# With seed 1, the two likeliest tokens of one rounded twin are 2e-6 apart.
REQUESTS = [greedy(chat(picture(seed), "What?" * seed), 12, prompt_logprobs=0) for seed in range(2, 5)]


def round_in_place(weight, quantize, parts):
    """Each rank has its own scales for its part of a row."""
    for part in weight.data.chunk(parts, dim=1):
        if quantize == "int4":
            part.copy_(quantize_int4(part, torch.float32).widened())
        else:
            scale = part.abs().amax(1, keepdim=True) / 127
            part.copy_((part / scale).round() * scale)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize(("ranks", "tied"), [(1, True), (2, False)])
async def test_answers_are_those_of_transformers_with_the_same_rounding(tmp_path, ranks, tied, quantize):
    folder = twins.write_qwen2_vl(tmp_path, tie_word_embeddings=tied)
    oracle = Oracle(folder)
    unrounded = oracle.score(REQUESTS[0].prompt)
    for name, layer in oracle.model.named_modules():
        if isinstance(layer, torch.nn.Linear) and "visual" not in name:
            parts = ranks if name.endswith(("o_proj", "down_proj")) else 1
            round_in_place(layer.weight, "int8" if name == "lm_head" else quantize, parts)
    async with running(folder, dtype="float32", quantize=quantize, num_shard=ranks) as engine:
        alone = await one_by_one(engine, REQUESTS)
        crowded = await together(engine, REQUESTS)
    assert list(map(outcome, alone)) == list(map(outcome, crowded))
    for request, generation in zip(REQUESTS, alone, strict=True):
        assert generation.choices[0].token_ids == oracle.greedy(request.prompt, 12)[1]
        np.testing.assert_allclose(generation.prompt_logprobs, oracle.score(request.prompt), atol=1e-3, rtol=0)
    assert np.abs(np.subtract(alone[0].prompt_logprobs, unrounded)).max() > 1e-2
