import logging
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trifocal_kernels.check import AttentionShape, compare_with_reference
from trifocal_kernels.cpu import target
from trifocal_kernels.cpu.backend import CpuKernels
from trifocal_kernels.operands import Activation, Norm, Sequences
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


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.fixture(scope="module", params=DTYPES, ids=str)
def kernels(request):
    return CpuKernels(CPU, request.param)


def test_every_kernel_matches_the_reference(kernels):
    assert [result for result in compare_with_reference(kernels, SHAPES) if not result.passed] == []


@settings(max_examples=60)
@given(st.integers(1, 200), st.integers(1, 2100), st.integers(1, 70), st.sampled_from(Activation), st.booleans())
def test_linear_of_any_shape_is_right_and_ignores_other_rows(kernels, rows, inputs, half_outputs, activation, normed):
    torch.manual_seed(0)
    weight = (torch.randn(2 * half_outputs, inputs) / inputs**0.5).to(kernels.dtype)
    x, norm = torch.randn(rows, inputs), Norm(torch.randn(inputs), None, 1e-6) if normed else None
    layer = kernels.pack(weight, None, activation)
    whole = kernels.linear(x, layer, norm)
    torch.testing.assert_close(
        whole, REFERENCE.linear(x, REFERENCE.pack(weight, None, activation), norm), atol=5e-5, rtol=1e-5
    )
    for part in slice(0, 1), slice(rows // 2, rows), slice(rows - 1, rows):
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
            layout = Sequences(
                integers([0, len(chunk)]), integers([done]), integers([list(range(12))]), len(chunk), True
            )
            outputs.append(kernels.attend(chunk, cache, layout))
        return torch.cat(outputs)

    assert torch.equal(attend(sizes, torch.nan), attend(1, 0))


def test_a_wrong_kernel_is_noticed_and_replaced(monkeypatch, caplog):
    correct = CpuKernels.attend
    monkeypatch.setattr(CpuKernels, "attend", lambda *args: correct(*args) * 1.001)
    with caplog.at_level(logging.ERROR):
        assert select_kernels(CPU, torch.float32, SHAPES[:1]).name == "reference"
    assert "attention" in caplog.text


OTHER_TILE = """
import sys, torch
from trifocal_kernels.cpu import target
target.LANES, target.VECTORS, target.ROWS = map(int, sys.argv[1:])
target.NAME, target.PANEL = str(sys.argv[1:]), target.LANES * target.VECTORS
from tests.kernels.test_cpu import *
results = list(compare_with_reference(CpuKernels(CPU, torch.bfloat16), SHAPES))
assert results and all(result.passed for result in results), results
"""


@pytest.mark.parametrize("tile", ["16 2 8", "8 2 6", "4 4 5"], ids=["AVX-512", "AVX2", "NEON"])
def test_the_tiles_of_other_processors(tile):
    """LLVM splits or pads vectors of any width, so every processor's blocking and packing can run on this one."""
    if tile == f"{target.LANES} {target.VECTORS} {target.ROWS}":
        pytest.skip("this processor's own, which all other tests run")
    subprocess.run([sys.executable, "-c", OTHER_TILE, *tile.split()], check=True)
