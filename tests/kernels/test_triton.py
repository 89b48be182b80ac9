"""What can be shown of the Triton kernels without a GPU."""

import pytest
import torch

from tests.support.cubins import compile_launch
from tests.support.interpreter import run_interpreted
from tests.support.launches import META, note_launches
from trifocal_kernels.check import AttentionShape, DeltaShape, ExpertsShape
from trifocal_kernels.gpu.backend import TritonKernels
from trifocal_kernels.gpu.card import Card
from trifocal_kernels.operands import (
    Activation,
    AttentionMetadata,
    DeltaRule,
    Experts,
    LoraFactors,
    Norm,
    QkNorm,
    Rotation,
    StateMetadata,
)
from trifocal_kernels.patch_attention import PatchSequences
from trifocal_kernels.quantization import QuantizedWeight

pytestmark = pytest.mark.slow

SHARED_MEMORY = {75: 64 << 10, 80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
MAX_SPILLED_BYTES = 32  # a few values
TOKENS = 300
REAL_SHAPES = [
    AttentionShape(28, 4, 128, 32, causal=True),  # Qwen2-VL-7B
    AttentionShape(16, 16, 80, 128, causal=False),
    AttentionShape(32, 8, 128, 32, causal=True, is_normed=True),  # Qwen3-VL-8B
    AttentionShape(16, 16, 72, 128, causal=False),
    AttentionShape(9, 3, 64, 32, causal=True),  # SmolVLM-256M
    AttentionShape(12, 2, 128, 32, causal=True),  # Qwen2-VL-2B
    AttentionShape(8, 1, 128, 32, causal=True),  # Qwen2-VL-72B, on each of 8 ranks
]
WEIGHT_PRODUCTS = {"multiply_quantized", "multiply_experts"}
LOOPED_PRODUCTS = WEIGHT_PRODUCTS | {"attend", "scan_chunks", "shrink"}
PRODUCTS = LOOPED_PRODUCTS | {"solve_chunks", "expand"}


@pytest.mark.parametrize("dtype", ["float32", "float16"])  # the interpreter's bfloat16 `dot` is wrong
def test_interpreted_kernels_match_the_reference(dtype):
    run_interpreted("tests.kernels.interpreted", "check_the_start_up_cases", dtype)


def test_any_mix_of_sequences_is_planned_rightly():
    run_interpreted("tests.kernels.interpreted", "check_random_steps")


@pytest.mark.parametrize(
    "check",
    ["check_every_code", "check_product_tiles", "check_the_range_of_float16", "check_expert_tiles", "check_adapters"],
)
def test_interpreted_quantized_weights_and_adapters_match_the_reference(check):
    run_interpreted("tests.kernels.interpreted_quantized", check)


@pytest.mark.parametrize("check", ["check_the_start_up_cases", "check_logits_that_are_not_finite"])
def test_interpreted_hybrids_and_experts_match_the_reference(check):
    run_interpreted("tests.kernels.interpreted_hybrids", check)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 3 * 2**-10)])
def test_any_mix_of_sequences_leaves_the_references_states(dtype, tolerance):
    run_interpreted("tests.kernels.interpreted_hybrids", "check_random_steps", dtype, tolerance)


def test_nearly_all_programs_work_and_none_has_a_long_row_to_itself():
    run_interpreted("tests.kernels.interpreted", "check_programs")


@pytest.fixture
def launches(monkeypatch):
    return note_launches(monkeypatch)


def floats(*shape):
    return torch.empty(shape, device=META)


def integers(*shape):
    return torch.empty(shape, dtype=torch.int32, device=META)


def quantized(*shape, dtype, group_size=None, has_order=False):
    """Return a weight with codes of this dtype, where uint8 stands for 4 bits."""
    *rows, inputs = shape
    groups = inputs // (group_size or inputs)
    codes = floats(*rows, inputs // 2 if dtype == torch.uint8 else inputs).to(dtype)
    zeros = floats(*rows, groups).char() if dtype == torch.uint8 else None
    order = integers(*rows[:-1], inputs) if has_order else None
    return QuantizedWeight(codes, floats(*rows, groups), zeros, group_size or inputs, inputs, order)


def launch_attention(kernels, shape):
    qkv = floats(TOKENS, shape.qkv_width).to(kernels.dtype)
    rotation = Rotation(integers(3, TOKENS), floats(shape.rotary_pairs), integers(shape.rotary_pairs))
    if shape.causal:
        cache = kernels.new_cache(9, shape.page_size, shape.kv_heads, shape.head_dim, kernels.dtype)
        norm = QkNorm(floats(2, shape.head_dim), 1e-6) if shape.is_normed else None
        kernels.rotate_and_cache(qkv, rotation, cache, integers(TOKENS), norm)
        mixed_step = AttentionMetadata(integers(3), integers(2), integers(2, 99), TOKENS - 1, True, decode_count=1)
        kernels.attend(qkv, cache, mixed_step)
    else:
        frames = PatchSequences([TOKENS])
        attention = kernels.new_patch_attention([frames], shape.heads, shape.head_dim, shape.page_size)
        attention.store(qkv, rotation, frames, slice(0, TOKENS))


def launch_delta(kernels, shape):
    norm = Norm(floats(shape.value_dim), None, 1e-6)
    rule = DeltaRule(shape, floats(shape.taps, shape.channels), *[floats(shape.value_heads)] * 2, norm)
    mixed_step = StateMetadata(integers(3), integers(2), integers(2), integers(3), integers(TOKENS), running_count=1)
    x = floats(TOKENS, shape.input_width).to(kernels.dtype)
    cache = kernels.new_state_cache(4, shape, 8)
    out = kernels.gated_delta(x, rule, cache, mixed_step)
    kernels.sigmoid_gate(out, out)
    kernels.copy_states([cache], [0], [1])


def launch_experts(kernels, shape):
    """Packing launches each tile. The layers' sizes are no constants, so these stand for any multiples of 16."""
    hidden, width = 2048, 512
    x = floats(TOKENS, hidden).to(kernels.dtype)
    sizes = (shape.count, 2 * width, hidden), (shape.count, hidden, width)
    for gate_up, down in (
        [floats(*size) for size in sizes],
        [
            quantized(*sizes[0], dtype=torch.uint8, group_size=32, has_order=True),
            quantized(*sizes[1], dtype=torch.int8),
        ],
        [quantized(*size, dtype=torch.float8_e4m3fn, group_size=128) for size in sizes],
    ):
        stacks = kernels.pack_stack(gate_up, Activation.GATED_SILU), kernels.pack_stack(down)
        experts = Experts(*stacks, shape.count, shape.active)
        kernels.mix_experts(x, floats(TOKENS, shape.count).to(kernels.dtype), experts, residual=x.clone())
    kernels.sigmoid_gate(x, x[:, :1].clone())


def launch_everything(kernels, shapes):
    def empty(*shape, dtype=kernels.dtype):
        return torch.empty(shape, dtype=dtype, device=META)

    for shape in shapes:
        launch_attention(kernels, shape)
    gate_up = kernels.pack(empty(2 * 29568, 8192), None, Activation.GATED_SILU)
    kernels.linear(empty(5, 8192), gate_up, Norm(floats(8192), None, 1e-6))
    # Packing launches each tile.
    kernels.pack(quantized(1536, 3584, dtype=torch.int8), empty(1536))
    kernels.pack(quantized(1536, 3584, dtype=torch.uint8, group_size=128, has_order=True))
    kernels.pack(quantized(1536, 3584, dtype=torch.float8_e4m3fn, group_size=128))
    if kernels.card.capability == 89:  # which has the least shared memory, and these need most
        kernels.pack(quantized(1536, 3584, dtype=torch.int8, group_size=16))
    kernels.pack_lora([[LoraFactors(empty(8, 3584), empty(512, 8), 1.0, 1024)]], 3584, 1536)
    for width in 20, 152064:
        kernels.cutoff(*[empty(5, width, dtype=torch.float32)] * 2, empty(5, dtype=torch.float32))
    logits = empty(5, 152064, dtype=torch.float32)
    kernels.penalize(logits, empty(8, 152064, dtype=torch.int16), integers(5, 2), empty(5, 3, dtype=torch.float32))
    kernels.mask_logits(logits, integers(5), empty(5, 152064 // 8, dtype=torch.uint8))


def assert_all_fit(launches, capability, dtype):
    # If a later Triton does use a T4's tensor cores, the tiles should be chosen anew.
    is_fast = capability >= 80 and dtype != torch.float32
    for launch in launches:
        cubin = compile_launch(launch, capability)
        assert cubin.shared_bytes <= SHARED_MEMORY[capability], launch
        assert cubin.spilled_bytes <= MAX_SPILLED_BYTES, launch
        if launch.kernel.__name__ in PRODUCTS:
            assert cubin.uses_tensor_cores == is_fast, launch
        if launch.kernel.__name__ in LOOPED_PRODUCTS:
            assert cubin.prefetches == is_fast, launch
        if launch.kernel.__name__ in WEIGHT_PRODUCTS:
            assert not cubin.stores_in_its_loop, launch


@pytest.mark.parametrize(
    ("capability", "dtype", "shapes"),
    [
        (90, torch.bfloat16, REAL_SHAPES),
        (89, torch.bfloat16, REAL_SHAPES[:4]),
        (80, torch.bfloat16, REAL_SHAPES[:2]),
        (75, torch.float16, REAL_SHAPES[:2]),
        (89, torch.float32, REAL_SHAPES[:2]),
    ],
    ids=["H100", "L4", "A100", "T4", "L4 in float32"],
)
def test_every_kernel_compiles_and_fits(launches, capability, dtype, shapes):
    launch_everything(TritonKernels(META, dtype, Card(capability, multiprocessors=100)), shapes)
    names = {"attend", "plan_attention", "join_splits", "rotate_and_cache", "rms_norm", "gated_silu"}
    names |= {"multiply_quantized", "gather_inputs", "shrink", "expand"}
    if capability < 80 or dtype == torch.float32:
        names.add("widen")
    assert {launch.kernel.__name__ for launch in launches} == names | {"cutoff", "penalize", "mask_logits"}
    assert_all_fit(launches, capability, dtype)


@pytest.mark.parametrize(
    ("card", "dtype"),
    [(Card(90, 132), torch.bfloat16), (Card(89, 58), torch.bfloat16), (Card(75, 40), torch.float16)],
    ids=["H100", "L4", "T4"],  # an A100 has an L4's tiles and more shared memory, and float32 has a T4's
)
def test_every_kernel_of_a_hybrid_with_experts_compiles_and_fits(launches, card, dtype):
    """The sizes are those of Qwen3.5-35B-A3B."""
    kernels = TritonKernels(META, dtype, card)
    launch_attention(kernels, AttentionShape(16, 2, 256, 32, causal=True, is_normed=True, rotary_dim=64))
    launch_delta(kernels, DeltaShape(16, 32, 128, 128, taps=4))
    launch_experts(kernels, ExpertsShape(256, 8))
    names = {"attend", "plan_attention", "join_splits", "rotate_and_cache", "sigmoid_gate"}
    names |= {"recur", "convolve_chunks", "solve_chunks", "scan_chunks", "gate_chunks", "save_inputs", "copy_states"}
    names |= {"route", "gather_inputs", "multiply_experts", "sum_experts"}
    assert {launch.kernel.__name__ for launch in launches} == names
    assert_all_fit(launches, card.capability, dtype)
