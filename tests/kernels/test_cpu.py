import logging
import os
import platform
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trifocal_kernels.check import AttentionShape, compare_with_reference
from trifocal_kernels.cpu import target
from trifocal_kernels.cpu.backend import CpuKernels
from trifocal_kernels.cpu.pairs import round_to_shorts
from trifocal_kernels.cpu.simd import at
from trifocal_kernels.operands import Activation, Norm, Sequences, quantized
from trifocal_kernels.reference import Kernels
from trifocal_kernels.select import select_kernels

CPU = torch.device("cpu")
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SHAPES = [
    AttentionShape(9, 3, 64, 32, causal=True),
    AttentionShape(28, 4, 128, 32, causal=True),
    AttentionShape(4, 2, 24, 32, causal=True, is_normed=True),
    AttentionShape(2, 2, 80, 128, causal=False),
    AttentionShape(2, 2, 72, 128, causal=False),
]
REFERENCE = Kernels(CPU, torch.float32)


@numba.njit
def as_shorts(out, units, x):
    for row in range(len(x)):
        units[row] = round_to_shorts(at(out[row], 0), at(x[row], 0), x.shape[1])


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.fixture(scope="module", params=DTYPES, ids=str)
def kernels(request):
    return CpuKernels(CPU, request.param)


def test_every_kernel_matches_the_reference(kernels):
    assert [result for result in compare_with_reference(kernels, SHAPES) if not result.passed] == []


@settings(max_examples=40, deadline=None, derandomize=True, database=None)  # also run outside pytest
@given(
    st.integers(1, 200),
    st.integers(1, 2100),
    st.integers(1, 70),
    st.sampled_from(Activation),
    st.booleans(),
    st.booleans(),
)
def test_linear_of_any_shape_is_right_and_ignores_other_rows(
    kernels, rows, inputs, half_outputs, activation, normed, int8
):
    torch.manual_seed(0)
    weight = (torch.randn(2 * half_outputs, inputs) / inputs**0.5).to(kernels.dtype)
    x, norm = torch.randn(rows, inputs), Norm(torch.randn(inputs), None, 1e-6) if normed else None
    weight, scale = quantized(weight, kernels.dtype) if int8 else (weight, None)
    layer = kernels.pack(weight, None, activation, scale)
    whole = kernels.linear(x, layer, norm)
    entering = (
        (kernels.normalize(x, norm) if normed else x).to(torch.float32 if int8 else kernels.product_dtype).float()
    )
    if int8:
        unit = np.empty(rows, np.float32)
        shorts = np.empty((rows, inputs), np.int16)
        as_shorts(shorts, unit, entering.numpy())
        assert np.abs(shorts * unit[:, None] - entering.numpy()).max() <= entering.abs().max() / 32766
        entering = torch.from_numpy(shorts * unit[:, None])
    expected = REFERENCE.linear(entering, REFERENCE.pack(weight, None, activation, scale))
    torch.testing.assert_close(whole, expected, atol=5e-5, rtol=1e-5)
    for part in slice(0, 1), slice(0, 2), slice(rows // 2, rows), slice(rows - 1, rows):
        assert torch.equal(kernels.linear(x[part], layer, norm), whole[part])


@pytest.mark.parametrize("activation", [Activation.GELU, Activation.GELU_TANH, Activation.QUICK_GELU])
def test_activations_far_from_zero(kernels, activation):
    x = torch.cat([torch.linspace(-20, 20, 4001), torch.tensor([-1e10, -300, 300, 1e10])])[:, None]
    x = x.to(kernels.product_dtype).float()
    actual = kernels.linear(x, kernels.pack(torch.ones(1, 1), None, activation))
    torch.testing.assert_close(actual, REFERENCE.activate(x, activation), atol=1e-6, rtol=1e-6)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=5))
def test_attention_ignores_chunking_and_what_pages_held_before(kernels, sizes):
    torch.manual_seed(0)
    qkv = torch.randn(sum(sizes), (6 + 2 * 2) * 40)

    def attend(chunks, garbage):
        cache = kernels.new_cache(12, 32, 2, 40, kernels.dtype)
        cache.keys.fill_(garbage), cache.values.fill_(garbage)
        done, outputs = 0, []
        for chunk in qkv.split(chunks):
            kernels.rotate_and_cache(
                chunk, None, cache, torch.arange(done, done := done + len(chunk), dtype=torch.int32)
            )
            layout = Sequences(
                integers([0, len(chunk)]), integers([done]), integers([list(range(12))]), len(chunk), True
            )
            outputs.append(kernels.attend(chunk, cache, layout))
        return torch.cat(outputs)

    assert torch.equal(attend(sizes, torch.nan), attend(1, 0))


def test_int8_sums_do_not_overflow_and_keep_a_nan(kernels):
    layer = kernels.pack(torch.full((1, 30_000), 127, dtype=torch.int8), scale=torch.ones(1))
    x = torch.tensor([1.0, 0.0, torch.nan])[:, None].repeat(1, 30_000)
    expected = torch.tensor([127 * 30_000, 0, torch.nan])
    torch.testing.assert_close(kernels.linear(x, layer)[:, 0], expected, rtol=1e-3, atol=0, equal_nan=True)


def test_a_wrong_kernel_is_noticed_and_replaced(monkeypatch, caplog):
    correct = CpuKernels.attend
    monkeypatch.setattr(CpuKernels, "attend", lambda *args: correct(*args) * 1.001)
    with caplog.at_level(logging.ERROR):
        assert select_kernels(CPU, torch.float32, SHAPES[:1]).name == "reference"
    assert "attention" in caplog.text


OTHER_TARGET = """
import sys, torch
from trifocal_kernels.cpu import target
exec(sys.argv[1])
target.NAME, target.PANEL = sys.argv[1], target.LANES * target.VECTORS
from tests.kernels.test_cpu import *
kernels = CpuKernels(CPU, torch.bfloat16)
results = list(compare_with_reference(kernels, SHAPES, int8=False))
assert results and all(result.passed for result in results), results
test_linear_of_any_shape_is_right_and_ignores_other_rows(kernels)
"""
TARGETS = {
    "Zen 4": "target.LANES, target.VECTORS, target.ROWS, target.MULTIPLIES_PAIRS = 16, 2, 8, True",
    "NEON": "target.LANES, target.VECTORS, target.ROWS, target.MULTIPLIES_PAIRS = 4, 4, 5, False",
}


@pytest.mark.parametrize("name", TARGETS)
def test_the_tiles_of_other_processors(name):
    """LLVM splits or pads vectors of any width, so every processor's blocking and packing can run on this one."""
    change = f"{TARGETS[name]}; target.HAS_PAIR_PRODUCT = False"
    subprocess.run([sys.executable, "-c", OTHER_TARGET, change], check=True)


@pytest.mark.skipif("avx512f" not in target.FEATURES, reason="only where AVX2 is not the best that there is")
def test_compiled_for_avx2_only():
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi2"}
    subprocess.run(
        [sys.executable, "-c", OTHER_TARGET, "assert target.NAME == 'AVX2'"], env=os.environ | haswell, check=True
    )


PAIR_PRODUCT = """
import numba, numpy as np
from trifocal_kernels.cpu.panel import multiply_two
from trifocal_kernels.cpu.simd import at
@numba.njit
def product(out, x, panels):
    multiply_two(len(x), at(out, 0), at(x, 0), at(panels, 0), 8, 256)
for kind, instruction in ("int32", "vdpbf16ps"), ("int8", "vpdpwssd"):
    product.compile(f"(float32[::1], float32[::1], {kind}[::1])")
    code = product.inspect_asm(product.signatures[-1])
    assert code.count(instruction) > 100 and "vfmadd" not in code, instruction
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM here knows only this machine's architecture")
def test_the_bfloat16_and_vnni_products_compile_for_zen_4():
    features = "+avx,+avx2,+fma,+f16c,+sse4a,+avx512f,+avx512vl,+avx512bw,+avx512dq,+avx512bf16,+avx512vnni"
    zen = {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", PAIR_PRODUCT], env=os.environ | zen, check=True)
