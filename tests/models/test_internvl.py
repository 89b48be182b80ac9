"""What InternVL has beyond the suite that all families pass."""

import json
import math

import pytest
import torch

from tests.end_to_end.test_parity import assert_matches
from tests.support import twins
from tests.support.engines import chat, finished, greedy, running
from tests.support.oracle import Oracle
from tests.support.pictures import picture
from tests.support.prompts import build_prompt
from trifocal import LLM, BeamSearchParams, SamplingParams
from trifocal_kernels.reference import Kernels
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError
from trifocal_models.loading.hub import find_checkpoint
from trifocal_models.loading.weights import Weights
from trifocal_models.model import ModelConfig
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.request import RawPrompt


async def test_the_layout_of_transformers_with_a_llama_decoder_and_the_large_towers_norms(tmp_path):
    folder = twins.write_internvl_hf(tmp_path, "llama", norm_type="rms_norm", use_qk_norm=True, attention_bias=False)
    prompt = chat(picture(1, 200, 90), "What?")
    async with running(folder, dtype="float32") as engine:
        assert_matches(await finished(engine, greedy(prompt, 12)), Oracle(folder).greedy(prompt, 12))


@pytest.mark.slow
def test_the_python_example_with_the_real_tokenizer(real_metadata, forked_shards):
    folder = real_metadata("InternVL2-1B")
    for name in "config.json", "preprocessor_config.json":
        (folder / name).unlink()
    oracle = Oracle(twins.write_internvl(folder))
    prompt = "<|im_start|>user\n<image>\n#include this: what is it?<|im_end|>\n<|im_start|>assistant\n"
    images = [picture(seed, 60 + 20 * seed, 70) for seed in range(5)]
    inputs = [{"prompt": prompt, "multi_modal_data": {"image": image}} for image in images]
    with LLM(model=folder, trust_remote_code=True, max_num_seqs=5, enforce_eager=True, dtype="float32") as llm:
        outputs = llm.generate(inputs, SamplingParams(max_tokens=6, temperature=0.0))
        searches = llm.beam_search(inputs, BeamSearchParams(beam_width=3, max_tokens=6, temperature=0.0))
    for image, output, search in zip(images, outputs, searches, strict=True):
        prompt_ids, ids, _ = oracle.greedy(asked := RawPrompt(prompt, [image]), 6)
        assert (output.prompt_token_ids, output.outputs[0].token_ids) == (prompt_ids, ids)
        assert [beam.tokens for beam in search.sequences] == [ids for ids, _ in oracle.beams(asked, 3, 6)]
        assert output.outputs[0].text and search.sequences[0].text


@pytest.fixture(scope="module")
def real_builder(real_metadata):
    return PromptBuilder(Checkpoint(real_metadata("InternVL2-1B")))


@pytest.mark.parametrize(("size", "tiles"), [((633, 633), 1), ((634, 634), 5), ((640, 480), 13), ((1920, 1080), 9)])
def test_the_real_tiling(real_builder, size, tiles):
    prompt = build_prompt(real_builder, RawPrompt("<image>", [picture(0, *size)]), 9999)
    assert prompt.token_ids.tolist() == [151646, *[151648] * 256 * tiles, 151647]


def test_a_spelled_marker_in_a_chat_is_text(internvl):
    assert len(build_prompt(PromptBuilder(Checkpoint(internvl)), chat(picture(0), "<image> <IMG_CONTEXT>")).images) == 1


@pytest.mark.parametrize("name", ["InternVL2-1B", "Qwen3-VL-4B-Instruct"])
def test_real_configs_without_an_index_take_the_weights_of_transformers(real_metadata, name, monkeypatch):
    folder = real_metadata(name)
    config = json.loads((folder / "config.json").read_text())
    if is_original := "llm_config" in config:
        config = {"model_type": "internvl", "text_config": config["llm_config"] | {"_attn_implementation": None}}
        config |= {"vision_config": {"attention_bias": True}, "tie_word_embeddings": False}
    with torch.device("meta"):
        tensors = dict(
            twins.AutoModelForImageTextToText.from_config(twins.AutoConfig.for_model(**config)).named_parameters()
        )
    tensors = twins.original_internvl_weights(tensors) if is_original else tensors
    twins.write_json(folder, "model.safetensors.index.json", {"weight_map": dict.fromkeys(tensors, "")})
    sizes, usual = [], Weights.tensor
    monkeypatch.setattr(
        Weights, "tensor", lambda *args, **part: sizes.append(math.prod(args[2:])) or usual(*args, **part)
    )
    ModelConfig(Checkpoint(folder)).load(Kernels(torch.device("meta"), torch.bfloat16))
    assert sorted(sizes) == sorted(tensor.numel() for tensor in tensors.values())
    assert not is_original or len(sizes) == 637


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"llm_config": {"model_type": "internlm2"}}, "decoder 'internlm2'"),
        ({"ps_version": "v1"}, "ps_version 'v1'"),
        ({"force_image_size": 1400}, "force_image_size of 1400"),
    ],
)
def test_a_sibling_that_is_not_covered_is_refused_from_its_config(internvl, tmp_path, change, message):
    twins.write_json(tmp_path, "config.json", Checkpoint(internvl).config | change)
    with pytest.raises(CheckpointError, match=message):
        find_checkpoint(str(tmp_path))
