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

from trifocal_kernels.check import AttentionShape, DeltaShape, compare_with_reference
from trifocal_kernels.cpu import target
from trifocal_kernels.cpu.backend import CpuKernels
from trifocal_kernels.cpu.fixed_point import LONGEST, longest_beside_int8, round_row
from trifocal_kernels.cpu.simd import at
from trifocal_kernels.operands import Activation, AttentionMetadata, Norm
from trifocal_kernels.quantization import QuantizedWeight, WeightFormat, quantize_int8
from trifocal_kernels.reference import Kernels
from trifocal_kernels.select import select_kernels

CPU = torch.device("cpu")
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SHAPES = [
    AttentionShape(9, 3, 64, 32, causal=True),
    AttentionShape(28, 4, 128, 32, causal=True),
    AttentionShape(4, 2, 24, 32, causal=True, is_normed=True),
    AttentionShape(8, 2, 256, 32, causal=True, is_normed=True, rotary_dim=64),
    AttentionShape(4, 2, 24, 32, causal=True, rotary_dim=6),
    AttentionShape(2, 2, 80, 128, causal=False),
    AttentionShape(2, 2, 72, 128, causal=False),
    DeltaShape(key_heads=2, value_heads=4, key_dim=128, value_dim=128, taps=4),
]
REFERENCE = Kernels(CPU, torch.float32)


@numba.njit
def round_rows(out, units, x, longest):
    rows, count = x.shape
    for row in range(rows):
        units[row] = round_row(at(out, row * count), at(x, row * count), count, longest)


def rounded(x, longest=LONGEST):
    """As it enters a fixed-point product."""
    shorts, units = np.empty(x.shape, np.int16), np.empty(len(x), np.float32)
    round_rows(shorts, units, x.float().numpy(), longest)
    return torch.from_numpy(shorts * units[:, None])


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.fixture(scope="module", params=DTYPES, ids=str)
def kernels(request):
    return CpuKernels(CPU, request.param)


def test_every_kernel_matches_the_reference(kernels):
    formats = [WeightFormat.INT8] if kernels.dtype == torch.bfloat16 else []  # each takes a compile
    results = compare_with_reference(kernels, [*SHAPES, *formats])
    assert [result for result in results if not result.passed] == []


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
    weight = quantize_int8(weight, kernels.dtype) if int8 else weight
    layer = kernels.pack(weight, None, activation)
    whole = kernels.linear(x, layer, norm)
    entering = kernels.normalize(x, norm) if normed else x
    if int8:
        exact, entering = entering, rounded(entering, longest_beside_int8.py_func(inputs))
        assert (entering - exact).abs().max() <= exact.abs().max() / 32766
    elif kernels.is_fixed_point:
        sizes = torch.from_numpy(layer.weight.column_sizes)
        entering, weight = rounded(entering * sizes), rounded(weight * (1 / sizes))
    expected = REFERENCE.linear(entering, REFERENCE.pack(weight, None, activation))
    torch.testing.assert_close(whole, expected, atol=5e-5, rtol=1e-5)
    for part in slice(0, 1), slice(0, 2), slice(rows // 2, rows), slice(rows - 1, rows):
        assert torch.equal(kernels.linear(x[part], layer, norm), whole[part])


@pytest.mark.parametrize("activation", [Activation.GELU, Activation.GELU_TANH, Activation.QUICK_GELU])
def test_activations_far_from_zero(kernels, activation):
    x = torch.cat([torch.linspace(-20, 20, 4001), torch.tensor([-1e10, -300, 300, 1e10])])[:, None]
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
            layout = AttentionMetadata(
                integers([0, len(chunk)]), integers([done]), integers([list(range(12))]), len(chunk), True
            )
            outputs.append(kernels.attend(chunk, cache, layout))
        return torch.cat(outputs)

    assert torch.equal(attend(sizes, torch.nan), attend(1, 0))


@pytest.mark.parametrize("depth", [1, 2, 3, 30_000, 200_000])
@pytest.mark.parametrize("int8", [False, True])
def test_sums_do_not_overflow_and_keep_a_nan(kernels, depth, int8):
    """No sum is larger than that of two rows that point the same way."""
    value = -128 if int8 else 64
    weight = torch.full((1, depth), value, dtype=torch.int8 if int8 else kernels.dtype)
    if int8:
        weight = QuantizedWeight(weight, torch.ones(1, 1), zeros=None, group_size=depth, inputs=depth)
    x = torch.tensor([1.0, -1.0, 0.0, torch.nan])[:, None].repeat(1, depth)
    actual = kernels.linear(x, kernels.pack(weight))[:, 0]
    tolerance = 1e-3 if int8 and depth <= 30_000 else 2**-7  # equal values are all rounded the same way
    torch.testing.assert_close(actual, x[:, 0] * depth * value, rtol=tolerance, atol=0, equal_nan=True)


@pytest.mark.parametrize(("depth", "outlier"), [(576, 1), (576, 5000), (8960, 1), (8960, 100), (29_568, 1)])
def test_a_product_loses_less_than_bfloat16_activations_would(kernels, depth, outlier):
    torch.manual_seed(0)
    weight, x = torch.randn(64, depth).to(kernels.dtype), torch.randn(32, depth)
    x[:, 7] *= outlier
    exact = x.double() @ weight.double().T
    in_bfloat16 = x.bfloat16().double() @ weight.double().T
    assert (kernels.linear(x, kernels.pack(weight)) - exact).norm() < (in_bfloat16 - exact).norm()


@pytest.mark.parametrize("column_size", [0, 1e-4, 1, 1e4])
@pytest.mark.parametrize("input_size", [1e-4, 1, 1e4])
def test_outliers_of_any_size_lose_less_than_in_bfloat16(kernels, input_size, column_size):
    """One row is large too, as in the layer that makes the next one's outliers. One has NaN, and one only zeros."""
    torch.manual_seed(0)
    weight, x = torch.randn(200, 576), torch.randn(32, 576)
    x[:, [7, 300, 301]] *= input_size
    weight[:, [7, 300, 301]] *= column_size
    weight[:3] *= torch.tensor([1e4, torch.nan, 0])[:, None]
    weight = weight.to(kernels.dtype)
    exact = x.double() @ weight.double().T
    in_bfloat16 = x.bfloat16().double() @ weight.double().T
    error = kernels.linear(x, kernels.pack(weight)) - exact
    assert error[:, 3:].norm() < (in_bfloat16 - exact)[:, 3:].norm() / 2


@pytest.mark.parametrize("input_size", [1, 100, 2000])
@pytest.mark.parametrize("layout", ["one large weight", "columns of one row"])
def test_a_few_unusual_weights_leave_every_output_finer_than_bfloat16(kernels, layout, input_size):
    torch.manual_seed(0)
    weight, x = torch.randn(2048, 512), torch.randn(64, 512)
    x[:, 3] *= input_size
    weight[:, 3] = weight[:, 3].sign()
    if layout == "one large weight":
        weight[0, 3] = 1000
    else:
        weight[1:, 256:] = 0
    weight = weight.to(kernels.dtype)
    exact = x.double() @ weight.double().T
    in_bfloat16 = x.bfloat16().double() @ weight.double().T
    error = kernels.linear(x, kernels.pack(weight)) - exact
    assert (error.norm(dim=0) < (in_bfloat16 - exact).norm(dim=0)).all()


def test_log_softmax_of_a_large_vocabulary_keeps_its_tail_and_what_is_not_finite():
    torch.manual_seed(0)
    logits = torch.randn(5, 151_941)
    logits[0, 3] = 18  # beside which each of the others is less than float32's last bit
    logits[1, 5:] = -torch.inf
    logits[2] = -torch.inf
    logits[3, 77] = torch.nan
    actual = CpuKernels(CPU, torch.float32).log_softmax(logits)
    torch.testing.assert_close(actual, logits.double().log_softmax(-1).float(), atol=2e-6, rtol=2**-22, equal_nan=True)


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
from tests.kernels.test_cpu_delta import test_delta_rule_of_any_shape_is_right_in_any_chunks
from tests.kernels.test_cpu_experts import test_experts_of_any_shape_are_right_and_ignore_other_rows
from tests.kernels.test_cpu_patch_attention import test_any_division_is_right_and_ignores_pauses_and_neighbours
from tests.kernels.test_cpu_quantized import GROUPED_FORMATS, test_any_shape_is_right_and_ignores_other_rows
del CpuKernels.fuse  # which has no tile of its own, and is slow to compile
kernels = CpuKernels(CPU, torch.bfloat16)
results = list(compare_with_reference(kernels, SHAPES))
assert results and all(result.passed for result in results), results
test_linear_of_any_shape_is_right_and_ignores_other_rows(kernels)
test_any_division_is_right_and_ignores_pauses_and_neighbours()
test_delta_rule_of_any_shape_is_right_in_any_chunks(kernels)
test_experts_of_any_shape_are_right_and_ignore_other_rows((torch.bfloat16, None, None))
for format in GROUPED_FORMATS:
    test_any_shape_is_right_and_ignores_other_rows(kernels, format)
    test_any_shape_is_right_and_ignores_other_rows(CpuKernels(CPU, torch.float32), format)
"""
TARGETS = {"AVX-512": (16, 2, 8, True), "NEON": (4, 4, 5, False)}


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_the_tiles_of_other_processors(name):
    """LLVM splits or pads vectors of any width, so every processor's blocking and packing can run on this one."""
    change = f"target.LANES, target.VECTORS, target.ROWS, target.FIXED_POINT = {TARGETS[name]}"
    subprocess.run([sys.executable, "-c", OTHER_TARGET, change], check=True)


@pytest.mark.slow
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
from trifocal_kernels.cpu.target import ROWS, VECTORS
@numba.njit
def product(out, x, panels):
    multiply_two(len(x), at(out, 0), at(x, 0), at(panels, 0), len(out), 256)
for kind in "int32", "int8":
    product.compile(f"(float32[::1], float32[::1], {kind}[::1])")
    code = product.inspect_asm(product.signatures[-1])
    assert code.count("vpdpwssd") > 100 and "vpmaddwd" not in code and "vfmadd" not in code, kind
    loops = [block for block in code.split("\\n.LBB") if block.count("vpdpwssd") == 4 * ROWS * VECTORS]
    spills = [line for loop in loops for line in loop.splitlines() if "mm" in line and "(%rsp)" in line]
    assert loops and not spills, spills
from trifocal_kernels.cpu.grouped_panel import multiply_groups
in_groups = numba.njit(multiply_groups)
in_groups.compile("(int64, CPointer(float32), CPointer(float32), uint32[:, :, :, ::1], int64, int64)")
code = in_groups.inspect_asm(in_groups.signatures[0])
assert code.count("vpdpwssd") > 100 and "vpmaddwd" not in code
"""
AVX512_VNNI = "+avx512f,+avx512vl,+avx512bw,+avx512dq,+avx512vnni"


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM here knows only this machine's architecture")
@pytest.mark.parametrize(
    ("name", "features"), [("znver4", AVX512_VNNI), ("cascadelake", AVX512_VNNI), ("alderlake", "+avxvnni")]
)
def test_fixed_point_products_compile_to_vnni(name, features):
    processor = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": f"+avx,+avx2,+fma,+f16c,{features}"}
    subprocess.run([sys.executable, "-c", PAIR_PRODUCT], env=os.environ | processor, check=True)
