"""What can be shown of the Triton kernels without a GPU."""

import os
import subprocess
import sys

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.support.launches import META, note_launches
from trifocal_kernels.check import AttentionShape
from trifocal_kernels.gpu.backend import TritonKernels
from trifocal_kernels.operands import Activation, AttentionMetadata, Norm, QkNorm, Rotation

pytestmark = pytest.mark.slow

SHARED_MEMORY = {80: 163 << 10, 90: 227 << 10}
REAL_SHAPES = [
    AttentionShape(9, 3, 64, 32, causal=True),  # SmolVLM-256M
    AttentionShape(12, 12, 64, 128, causal=False),
    AttentionShape(28, 4, 128, 32, causal=True),  # Qwen2-VL-7B
    AttentionShape(16, 16, 80, 128, causal=False),
    AttentionShape(12, 2, 128, 32, causal=True),  # Qwen2-VL-2B
    AttentionShape(32, 8, 128, 32, causal=True, is_normed=True),  # Qwen3-VL-4B
    AttentionShape(8, 1, 128, 32, causal=True),  # Qwen2-VL-72B, on each of 8 ranks
]

INTERPRETED = """
import sys, torch
from tests.support.varlen_attention import varlen_attention_on_the_cpu
from trifocal_kernels.check import AttentionShape, compare_with_reference
from trifocal_kernels.gpu.backend import TritonKernels
shapes = [AttentionShape(6, 2, 24, 32, True, True), AttentionShape(1, 1, 80, 128, False)]
with varlen_attention_on_the_cpu():
    results = list(compare_with_reference(TritonKernels(torch.device("cpu"), getattr(torch, sys.argv[1])), shapes))
assert results and all(result.passed for result in results), results
"""


@pytest.mark.parametrize("dtype", ["float32", "float16"])  # the interpreter's bfloat16 `dot` is wrong
def test_interpreted_kernels_match_the_reference(dtype):
    subprocess.run([sys.executable, "-c", INTERPRETED, dtype], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.fixture
def launches(monkeypatch):
    return note_launches(monkeypatch)


def launch_everything(kernels, shapes):
    def empty(*shape, dtype=kernels.dtype):
        return torch.empty(shape, dtype=dtype, device=META)

    def integers(*shape):
        return empty(*shape, dtype=torch.int32)

    for shape in shapes:
        for tokens, pages in [(1, 1), (1, 1024), (300, 10)] if shape.causal else [(300, 3)]:
            qkv, half = empty(tokens, (shape.heads + 2 * shape.kv_heads) * shape.head_dim), shape.head_dim // 2
            cache = kernels.new_cache(9, shape.page_size, shape.kv_heads, shape.head_dim, kernels.dtype)
            rotary = Rotation(integers(3, tokens), empty(half, dtype=torch.float32), integers(half))
            for rotation in [rotary] if shape.causal else [rotary, None]:
                kernels.rotate_and_cache(
                    qkv,
                    rotation,
                    cache,
                    integers(tokens),
                    QkNorm(empty(2, 2 * half), 1e-6) if shape.is_normed else None,
                )
            kernels.attend(
                qkv, cache, AttentionMetadata(integers(2), integers(1), integers(1, pages), tokens, shape.causal)
            )
    gate_up = kernels.pack(empty(2 * 29568, 8192), None, Activation.GATED_SILU)
    kernels.linear(empty(5, 8192), gate_up, Norm(empty(8192), None, 1e-6))
    for outputs, rows in (1536, 1), (37888, 64):
        kernels.linear(
            empty(rows, 3584),
            kernels.pack(empty(outputs, 3584, dtype=torch.int8), empty(outputs), scale=empty(outputs)),
        )
    kernels.cutoff(*[empty(5, 152064, dtype=torch.float32)] * 2, empty(5, dtype=torch.float32))


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize(
    ("dtype", "shapes"), [(torch.bfloat16, REAL_SHAPES), (torch.float32, REAL_SHAPES[2:3])], ids=["bf16", "f32"]
)
def test_every_kernel_compiles_and_fits(launches, capability, dtype, shapes):
    launch_everything(TritonKernels(META, dtype), shapes)
    assert {kernel.__name__ for kernel, *_ in launches} == {
        "attend",
        "join_splits",
        "rotate_and_cache",
        "rms_norm",
        "gated_silu",
        "cutoff",
        "multiply_int8",
    }
    for kernel, signature, constants, options in launches:
        # At a real launch Triton sees that the pointers are aligned, and so pipelines loads through shared memory.
        aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind.startswith("*")}
        compiled = triton.compile(
            ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32), options
        )
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY[capability]
