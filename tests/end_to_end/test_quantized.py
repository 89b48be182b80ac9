"""A quantised checkpoint answers as transformers does on the same values, widened by the format's own library."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from tests.end_to_end.test_parity import TOLERANCE, assert_matches
from tests.support.engines import chat, finished, greedy, one_by_one, outcome, running, staggered, together
from tests.support.oracle import Oracle, load_model
from tests.support.pictures import picture
from tests.support.quantized_twins import write_quantized
from tests.support.quantizers import awq, block_fp8, compressed, gptq
from tests.support.quantizers.compressed import scheme

FP8 = {"num_bits": 8, "type": "float"}
PER_TOKEN = {"strategy": "token", "dynamic": True}
W4A16_WITH_ZEROS = scheme(num_bits=4, strategy="group", group_size=32, symmetric=False)
W8A8 = scheme(num_bits=8, strategy="channel", activations={"num_bits": 8} | PER_TOKEN)
FP8_DYNAMIC = scheme(**FP8, strategy="channel", activations=FP8 | PER_TOKEN)
FORMATS = {
    "awq": ("internvl", partial(awq.quantize, modules_to_not_convert=())),
    "gptq-4": ("qwen3_5_moe", partial(gptq.quantize, sym=False, desc_act=True)),
    "gptq-8-v2": ("qwen", partial(gptq.quantize, bits=8, sym=False, format="gptq_v2", lm_head=True)),
    "pack-quantized": ("qwen3_5_moe", partial(compressed.quantize, schemes=[W4A16_WITH_ZEROS])),
    "int-quantized": ("idefics", partial(compressed.quantize, schemes=[W8A8])),
    "float-quantized": ("qwen2_5", partial(compressed.quantize, schemes=[FP8_DYNAMIC], ignore=["lm_head"])),
    "block-fp8": ("qwen3_moe_inputs_first", block_fp8.quantize),
}
QUICK = [("awq", 2), ("pack-quantized", 1)]


def requests():
    wide = picture(1, 210, 120)
    tall = picture(2, 70, 190)
    return [
        greedy(chat(wide, "What is in the picture?"), 24, prompt_logprobs=0),
        greedy(chat("Tell a long story."), 20),
        greedy(chat("Compare ", tall, " with ", wide), 8),
        greedy(chat("Why is the sky blue? " * 8), 12),
        greedy(chat("Hi"), 16),
    ]


async def alone_and_in_crowds(folder, **options):
    """Return the answers to `requests()`, once it is certain that a crowd changes none of their bits."""
    async with running(folder, prefix_caching=False, image_cache_mb=0, **options) as engine:
        alone = await one_by_one(engine, requests())
        for send in together, staggered:
            assert list(map(outcome, await send(engine, requests()))) == list(map(outcome, alone))
    return alone


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        pytest.param(name, ranks, marks=() if (name, ranks) in QUICK else pytest.mark.slow)
        for name in FORMATS
        for ranks in (1, 2)
    ],
)
async def test_answers_are_those_of_transformers_alone_and_in_a_crowd(tmp_path, name, ranks):
    folder = write_quantized(tmp_path, *FORMATS[name])
    generations = await alone_and_in_crowds(folder, dtype="float32", num_shard=ranks)
    oracle = Oracle(folder)
    for request, generation in zip(requests(), generations, strict=True):
        assert_matches(generation, oracle.greedy(request.prompt, request.params.max_tokens))
    expected = oracle.score(requests()[0].prompt)
    np.testing.assert_allclose(generations[0].prompt_logprobs, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
async def test_in_bfloat16_a_crowd_changes_no_bit(tmp_path, name):
    """A CPU has other kernels for this dtype. Rounding can change a token's experts, so only the mean error is held."""
    folder = write_quantized(tmp_path, *FORMATS[name])
    first, *_ = await alone_and_in_crowds(folder, dtype="bfloat16")
    errors = np.subtract(first.prompt_logprobs, Oracle(folder).score(requests()[0].prompt))
    assert np.abs(errors).mean() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    "each_layer", [scheme(num_bits=4, strategy="group", group_size=64), FP8_DYNAMIC], ids=["4 bits", "FP8"]
)
async def test_the_real_model_as_compressed_tensors_and_transformers_save_it(smolvlm, tmp_path, each_layer):
    shutil.copytree(smolvlm, tmp_path, ignore=shutil.ignore_patterns("*.safetensors", "onnx"), dirs_exist_ok=True)
    widened = compressed.save_pretrained(load_model(smolvlm, torch.bfloat16), tmp_path, [each_layer])
    oracle = Oracle(smolvlm)
    for name, weight in widened.items():
        oracle.model.get_submodule(name).weight.data = weight
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse([48, 48, 208, 208], "red")
    prompt = chat(image, "What colour is the circle?")
    async with running(tmp_path, dtype="float32") as engine:
        generation = await finished(engine, greedy(prompt, 10))
    assert "red" in generation.choices[0].text.lower()
    assert_matches(generation, oracle.greedy(prompt, 10))
