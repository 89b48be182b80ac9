"""Checkpoints that the formats' own libraries packed give what the same values give in plain float32."""

from functools import partial

import pytest
import torch

from tests.support.pictures import picture
from tests.support.quantized_twins import read_tensors, replace_tensors, write_quantized
from tests.support.quantizers import awq, block_fp8, compressed, gptq
from tests.support.quantizers.compressed import scheme
from tests.support.thread_ranks import on_ranks
from trifocal_kernels.operands import NO_STATE, AttentionMetadata, StateMetadata
from trifocal_kernels.reference import Kernels
from trifocal_kernels.select import tuned_kernels
from trifocal_models.layers.decoder import ForwardBatch
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import ModelConfig
from trifocal_models.vision.budget import FlopsBudget
from trifocal_router.intake.prompt import PromptBuilder

CPU = torch.device("cpu")
TOLERANCE = 1e-3


def awq_without(*parts, **settings):
    return partial(awq.quantize, modules_to_not_convert=parts, **settings)


def compressed_by(*schemes, **settings):
    return partial(compressed.quantize, schemes=schemes, **settings)


def gptq_with(**settings):
    return partial(gptq.quantize, **settings)


def fp8_with(**settings):
    return partial(block_fp8.quantize, **settings)


AWQ = {
    "plain": ("qwen", awq.quantize),
    "one group": ("qwen", partial(awq.quantize, group_size=-1)),
    "a tied head": ("qwen_tied", awq.quantize),
    "the tower too": ("qwen3", awq_without()),
    "k_proj and up_proj skipped": ("qwen", awq_without("visual", "k_proj", "up_proj")),
    "settings in llm_config": ("internvl", awq_without()),
    "experts": ("qwen3_moe", awq.quantize),
    "DeltaNet": ("qwen3_5", awq_without("visual", "in_proj_a", "in_proj_b")),
    "only routed experts, from the second layer": (
        "qwen3_5_moe",
        awq_without("visual", "linear_attn", "self_attn", "shared_expert", "layers.0."),
    ),
}

INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
INT8 = {"num_bits": 8, "strategy": "channel"}
FP8 = {"num_bits": 8, "type": "float"}
PER_TOKEN = {"strategy": "token", "dynamic": True}
STATIC = {"strategy": "tensor"}
FP8_DYNAMIC = partial(scheme, activations=FP8 | PER_TOKEN, **FP8)
WITHOUT_GATES = (*compressed.DECODER_ONLY, "re:.*in_proj_[ab]$", "re:.*shared_expert_gate")
COMPRESSED_TENSORS = {
    "4 bits": ("qwen", compressed.quantize),
    "4 bits with zeros": ("qwen3", compressed_by(scheme(**INT4, symmetric=False))),
    "4 bits in groups of 16": ("qwen", compressed_by(scheme(**INT4 | {"group_size": 16}))),
    "4 bits by channel, ending inside a word": ("idefics", compressed_by(scheme(num_bits=4, strategy="channel"))),
    "4 bits by channel with zeros, every layer": (
        "idefics",
        compressed_by(scheme(num_bits=4, strategy="channel", symmetric=False), ignore=()),
    ),
    "4 bits with g_idx": ("qwen", compressed_by(scheme(**INT4, actorder="group"))),
    "4 bits with g_idx and zeros, experts": (
        "qwen3_moe",
        compressed_by(scheme(**INT4, actorder="group", symmetric=False)),
    ),
    "4 bits with an order that changes nothing": ("qwen", compressed_by(scheme(**INT4, actorder="weight"))),
    "4 bits, the tower and the head too": ("qwen", compressed_by(scheme(**INT4), ignore=())),
    "4 bits, DeltaNet and experts": ("qwen3_5_moe", compressed_by(scheme(**INT4), ignore=WITHOUT_GATES)),
    "4 bits with zeros, the gates too": ("qwen3_5_moe", compressed_by(scheme(**INT4, symmetric=False))),
    "packed 8 bits by channel": ("idefics", compressed_by(scheme(**INT8))),
    "packed 8 bits in groups with zeros": ("qwen3_5", compressed_by(scheme(**INT4 | {"num_bits": 8}, symmetric=False))),
    "int8": ("qwen3_moe", compressed_by(scheme(**INT8, activations=INT8 | PER_TOKEN))),
    "int8 with zeros": ("qwen", compressed_by(scheme(**INT8, symmetric=False, activations=INT8 | PER_TOKEN))),
    "int8 by tensor, static inputs with zeros": (
        "qwen2_5",
        compressed_by(scheme(**INT8 | STATIC, activations=INT8 | STATIC | {"symmetric": False})),
    ),
    "4 bits stored in int8": ("qwen", compressed_by(scheme(**INT4, activations=INT8 | PER_TOKEN))),
    "FP8 by channel, every layer": ("qwen2_5", compressed_by(FP8_DYNAMIC(strategy="channel"), ignore=())),
    "FP8 by channel, experts": ("qwen3_5_moe", compressed_by(FP8_DYNAMIC(strategy="channel"), ignore=WITHOUT_GATES)),
    "FP8 by tensor, static inputs": ("qwen3_5_moe", compressed_by(scheme(**FP8, **STATIC, activations=FP8 | STATIC))),
    "FP8 by block": ("qwen3_moe", compressed_by(FP8_DYNAMIC(strategy="block", block_structure=[128, 128]))),
    "FP8 by oblong block": ("qwen3_5", compressed_by(FP8_DYNAMIC(strategy="block", block_structure=[32, 64]))),
    "FP8 without activations": ("qwen", compressed_by(scheme(**FP8, strategy="channel"))),
    "FP8 attention and 4-bit MLPs": (
        "qwen3_moe",
        compressed_by(FP8_DYNAMIC(["re:.*self_attn"], strategy="channel"), scheme(["re:.*mlp"], **INT4)),
    ),
    "three formats in one fused layer": (
        "qwen",
        compressed_by(
            scheme(**INT4),
            scheme(["model.layers.0.self_attn.k_proj"], **INT8),
            scheme(["re:.*v_proj"], **FP8, **STATIC),
        ),
    ),
    "in_proj_z and a gated q_proj skipped": (
        "qwen3_5",
        compressed_by(scheme(**INT4), ignore=(*WITHOUT_GATES, "re:.*in_proj_z", "re:.*q_proj")),
    ),
}

BLOCK_FP8 = {
    "plain": ("qwen3", fp8_with(skip_list="ignored_layers")),
    "inputs-first experts": ("qwen3_moe_inputs_first", fp8_with(skip_list="ignored_layers")),
    "inputs-first experts, small blocks": ("qwen3_moe_inputs_first", fp8_with(block=(32, 32))),
    "DeltaNet and a tensor for each expert": ("qwen3_5_moe", block_fp8.quantize),
    "oblong blocks, every layer": ("qwen3_5_moe", fp8_with(block=(32, 64), skip=())),
    "odd widths": ("idefics", fp8_with(skip=("lm_head",))),
}

OVERRIDES = {
    r"-:.*\.1\.self_attn\.v_proj": {},
    r"+:.*\.0\.mlp\.": {"bits": 8, "group_size": 16},
    r".*\.down_proj": {"group_size": -1, "sym": False},  # in the second layer only, since the first match wins
    r".*\.0\.self_attn\.k_proj": {"bits": 8},
    r"self_attn": {"bits": 8},  # which matches nothing, since a pattern is anchored at the start
}
GPTQ = {
    "4 bits": ("qwen", gptq.quantize),
    "4 bits with zeros that borrow": ("qwen", gptq_with(sym=False)),
    "4 bits, v2": ("qwen3", gptq_with(sym=False, format="gptq_v2")),
    "8 bits": ("qwen", gptq_with(bits=8)),
    "8 bits with zeros that borrow": ("qwen", gptq_with(bits=8, sym=False)),
    "8 bits, v2, desc_act": ("qwen3_5", gptq_with(bits=8, sym=False, format="gptq_v2", desc_act=True)),
    "desc_act": ("qwen", gptq_with(desc_act=True)),
    "one group": ("qwen_tied", gptq_with(group_size=-1, sym=False)),
    "one group and desc_act": ("qwen", gptq_with(group_size=-1, desc_act=True)),
    "a short last group": ("qwen", gptq_with(group_size=64)),
    "a short last group and desc_act": ("qwen2_5", gptq_with(desc_act=True, sym=False)),
    "a width that ends inside a word": ("idefics", gptq_with(sym=False, dynamic={"-:.*vision_model": {}})),
    "dynamic": ("qwen", gptq_with(dynamic=OVERRIDES)),
    "the head too": ("qwen", gptq_with(lm_head=True, desc_act=True)),
    "settings in llm_config": ("internvl", gptq.quantize),
    "experts": ("qwen3_moe", gptq_with(sym=False)),
    "experts and DeltaNet with desc_act": (
        "qwen3_5_moe",
        gptq_with(desc_act=True, dynamic={"-:.*(in_proj_[ab]|shared_expert_gate)$": {}}),
    ),
    "desc_act, but for an expert that calibration missed": (
        "qwen3_moe",
        gptq_with(desc_act=True, dynamic={r".*\.experts\.1\.": {"desc_act": False}}),
    ),
    "the gates too": ("qwen3_5_moe", gptq_with(sym=False)),
}


def cases(format_name, table, marks=()):
    return [pytest.param(*case, id=f"{format_name}: {name}", marks=marks) for name, case in table.items()]


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def encode(tower, pixels):
    progress = tower.encode([pixels], FlopsBudget(2**60))
    while True:
        try:
            next(progress)
        except StopIteration as finished:
            return finished.value[0]


def log_probabilities(folder, pixels, backend, ranks):
    """Return [tokens, vocabulary] for a made-up prompt with an image."""
    model = ModelConfig(Checkpoint(folder), ranks).load(backend(CPU, torch.float32))
    embeddings = encode(model.tower, pixels)[:9]
    generator = torch.Generator().manual_seed(0)
    batch = ForwardBatch(
        input_ids=torch.randint(300, [40], generator=generator).int(),
        position_ids=torch.arange(40).int().repeat(3, 1),
        slot_mapping=torch.arange(40).int(),
        attention=AttentionMetadata(integers([0, 40]), integers([40]), integers([[0, 1]]), 40, causal=True),
        image_tokens=torch.arange(3, 3 + len(embeddings)),
        image_embeddings=embeddings,
        states=StateMetadata(*map(integers, [[0, 40], [NO_STATE], [0], [0, 0], [NO_STATE] * 40]), running_count=0),
    )
    hidden = model.decoder.forward(batch, model.decoder.new_cache(2, 32, states=1, drafted_tokens=1))
    return model.decoder.logits(hidden).log_softmax(-1)


def assert_equal_to_the_widened(folder, splits=((Kernels, 1), (Kernels, 2), (tuned_kernels, 1), (tuned_kernels, 2))):
    pixels = torch.tensor(PromptBuilder(Checkpoint(folder)).processor.prepare(picture(0, 90, 60)).pixels)
    (expected,) = on_ranks(1, partial(log_probabilities, folder / "oracle", pixels, Kernels))
    for backend, count in splits:
        for ours in on_ranks(count, partial(log_probabilities, folder, pixels, backend)):
            assert (ours - expected).abs().max() < TOLERANCE, f"{backend.__name__} on {count} ranks"


@pytest.mark.parametrize(
    ("twin", "quantize"),
    [
        *cases("AWQ", AWQ),
        *cases("compressed-tensors", COMPRESSED_TENSORS, pytest.mark.slow),
        *cases("block FP8", BLOCK_FP8, pytest.mark.slow),
        *cases("GPTQ", GPTQ, pytest.mark.slow),
    ],
)
def test_a_checkpoint_gives_what_its_widened_values_give(tmp_path, twin, quantize):
    assert_equal_to_the_widened(write_quantized(tmp_path, twin, quantize))


def test_four_ranks_that_share_key_heads(tmp_path):
    folder = write_quantized(tmp_path, "qwen3_moe", compressed_by(scheme(**INT4, actorder="group", symmetric=False)))
    assert_equal_to_the_widened(folder, [(tuned_kernels, 4)])


@pytest.mark.slow
def test_gptq_with_a_bias_of_zeros_in_every_layer_as_autogptq_saves_it(tmp_path):
    folder = write_quantized(tmp_path, "qwen3_moe", gptq.quantize)
    tensors = read_tensors(folder)
    scales = {name: tensor for name, tensor in tensors.items() if name.endswith(".scales")}
    biases = {name.replace(".scales", ".bias"): torch.zeros_like(tensor[0]) for name, tensor in scales.items()}
    replace_tensors(folder, tensors | biases)
    assert_equal_to_the_widened(folder)


def test_the_comparison_would_notice_one_wrong_zero_point(tmp_path):
    folder = write_quantized(tmp_path, "qwen", awq.quantize)
    tensors = read_tensors(folder)
    tensors["model.layers.0.mlp.down_proj.qzeros"][2, 3] ^= 1
    replace_tensors(folder, tensors)
    with pytest.raises(AssertionError, match="on 1 ranks"):
        assert_equal_to_the_widened(folder)
