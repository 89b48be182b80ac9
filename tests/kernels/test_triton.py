"""What can be shown of the Triton kernels without a GPU."""

import pytest
import torch

from tests.support.cubins import compile_launch
from tests.support.interpreter import run_interpreted
from tests.support.launches import META, note_launches
from trifocal_kernels.check import AttentionShape
from trifocal_kernels.gpu.backend import TritonKernels
from trifocal_kernels.gpu.card import Card
from trifocal_kernels.operands import Activation, AttentionMetadata, Norm, QkNorm, Rotation
from trifocal_kernels.patch_attention import PatchSequences

pytestmark = pytest.mark.slow

SHARED_MEMORY = {75: 64 << 10, 80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
MAX_SPILLED_BYTES = 32  # a few values
REAL_SHAPES = [
    AttentionShape(28, 4, 128, 32, causal=True),  # Qwen2-VL-7B
    AttentionShape(16, 16, 80, 128, causal=False),
    AttentionShape(32, 8, 128, 32, causal=True, is_normed=True),  # Qwen3-VL-8B
    AttentionShape(16, 16, 72, 128, causal=False),
    AttentionShape(9, 3, 64, 32, causal=True),  # SmolVLM-256M
    AttentionShape(12, 2, 128, 32, causal=True),  # Qwen2-VL-2B
    AttentionShape(8, 1, 128, 32, causal=True),  # Qwen2-VL-72B, on each of 8 ranks
]


@pytest.mark.parametrize("dtype", ["float32", "float16"])  # the interpreter's bfloat16 `dot` is wrong
def test_interpreted_kernels_match_the_reference(dtype):
    run_interpreted("tests.kernels.interpreted", "check_the_start_up_cases", dtype)


def test_any_mix_of_sequences_is_planned_rightly():
    run_interpreted("tests.kernels.interpreted", "check_random_steps")


def test_every_int8_tile_multiplies_rightly():
    run_interpreted("tests.kernels.interpreted", "check_int8_tiles")


def test_nearly_all_programs_work_and_none_has_a_long_row_to_itself():
    run_interpreted("tests.kernels.interpreted", "check_programs")


@pytest.fixture
def launches(monkeypatch):
    return note_launches(monkeypatch)


def launch_everything(kernels, shapes):
    def empty(*shape, dtype=kernels.dtype):
        return torch.empty(shape, dtype=dtype, device=META)

    def integers(*shape):
        return empty(*shape, dtype=torch.int32)

    tokens = 300
    for shape in shapes:
        qkv = empty(tokens, shape.qkv_width)
        half = shape.head_dim // 2
        rotation = Rotation(integers(3, tokens), empty(half, dtype=torch.float32), integers(half))
        if shape.causal:
            cache = kernels.new_cache(9, shape.page_size, shape.kv_heads, shape.head_dim, kernels.dtype)
            norm = QkNorm(empty(2, shape.head_dim), 1e-6) if shape.is_normed else None
            kernels.rotate_and_cache(qkv, rotation, cache, integers(tokens), norm)
            mixed_step = AttentionMetadata(integers(3), integers(2), integers(2, 99), tokens - 1, True, decode_count=1)
            kernels.attend(qkv, cache, mixed_step)
        else:
            frames = PatchSequences([tokens])
            attention = kernels.new_patch_attention([frames], shape.heads, shape.head_dim, shape.page_size)
            attention.store(qkv, rotation, frames, slice(0, tokens))
    gate_up = kernels.pack(empty(2 * 29568, 8192), None, Activation.GATED_SILU)
    kernels.linear(empty(5, 8192), gate_up, Norm(empty(8192), None, 1e-6))
    for outputs in 1536, 37888:  # packing launches each tile
        kernels.pack(empty(outputs, 3584, dtype=torch.int8), empty(outputs), scale=empty(outputs))
    for width in 20, 152064:
        kernels.cutoff(*[empty(5, width, dtype=torch.float32)] * 2, empty(5, dtype=torch.float32))
    logits = empty(5, 152064, dtype=torch.float32)
    kernels.penalize(logits, empty(8, 152064, dtype=torch.int16), integers(5, 2), empty(5, 3, dtype=torch.float32))
    kernels.mask_logits(logits, integers(5), empty(5, 152064 // 8, dtype=torch.uint8))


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
    products = {"attend", "multiply_int8"}
    others = {"plan_attention", "join_splits", "rotate_and_cache", "rms_norm", "gated_silu", "cutoff"}
    others |= {"penalize", "mask_logits"}
    assert {launch.kernel.__name__ for launch in launches} == products | others
    for launch in launches:
        cubin = compile_launch(launch, capability)
        assert cubin.shared_bytes <= SHARED_MEMORY[capability], launch
        assert cubin.spilled_bytes <= MAX_SPILLED_BYTES, launch
        if launch.kernel.__name__ in products:
            # If a later Triton does use a T4's tensor cores, the tiles should be chosen anew.
            is_fast = capability >= 80 and dtype != torch.float32
            assert (cubin.uses_tensor_cores, cubin.prefetches) == (is_fast, is_fast), launch
