"""Adapters on the CPU, and the other steps between a product and its activation."""

import gc
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trifocal_kernels.check import ProjectionStep, compare
from trifocal_kernels.check.case import Inputs
from trifocal_kernels.check.projections import projection_cases
from trifocal_kernels.cpu.backend import CpuKernels
from trifocal_kernels.cpu.recorder import RecordingError
from trifocal_kernels.operands import NO_ADAPTER, Activation, LoraFactors
from trifocal_kernels.reference import Kernels

CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, torch.float32)
WIDTH = 50


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(CPU, torch.bfloat16)


def factors(rank, inputs, start, stop):
    down = (torch.randn(rank, inputs) / inputs**0.5).bfloat16()
    return LoraFactors(down, torch.randn(stop - start, rank).bfloat16(), rank**-0.5, start)


def bits(x):
    return x.view(torch.int32)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str
)
def test_the_steps_match_the_reference(dtype):
    kernels = CpuKernels(CPU, dtype)
    results = [compare(kernels, case) for step in ProjectionStep for case in projection_cases(kernels, step)]
    assert results and [result for result in results if not result.passed] == []


@st.composite
def layers(draw):
    """A layer's sizes, and each adapter's runs, some of which it leaves out."""
    inputs = draw(st.integers(1, 700))
    outputs = draw(st.integers(1, 900))
    adapters = []
    for _ in range(draw(st.integers(1, 4))):
        edges = sorted({0, outputs, *draw(st.lists(st.integers(0, outputs), max_size=3))})
        ranks = [draw(st.sampled_from([0, 1, 3, 16, 33, 300])) for _ in edges[1:]]
        adapters.append([(rank, inputs, *run) for rank, run in zip(ranks, pairwise(edges), strict=True) if rank])
    return inputs, outputs, adapters


@settings(max_examples=60, deadline=None, derandomize=True, database=None)  # also run outside pytest
@given(layers(), st.integers(1, 130), st.booleans())
def test_adapters_of_any_shape_are_right_and_ignore_other_rows(kernels, layer, rows, is_interleaved):
    torch.manual_seed(0)
    inputs, outputs, runs = layer
    adapters = [[factors(*run) for run in own] for own in runs]
    lora = kernels.pack_lora(adapters, inputs, outputs)
    ids = torch.randint(NO_ADAPTER, len(adapters), [rows], dtype=torch.int32)
    if not is_interleaved:
        ids = ids.sort().values
    x = torch.randn(rows, inputs)
    before = torch.randn(rows, outputs)

    whole = before.clone()
    kernels.add_lora(whole, x, lora, ids)
    expected = before.clone()
    REFERENCE.add_lora(expected, x, REFERENCE.pack_lora(adapters, inputs, outputs), ids)
    torch.testing.assert_close(whole, expected, atol=2e-5, rtol=1e-5)

    for row in {0, rows // 2, rows - 1}:
        own = slice(row, row + 1)
        is_adapted = ids[row] != NO_ADAPTER
        only_its_own = kernels.pack_lora([adapters[ids[row]]] if is_adapted else [], inputs, outputs)
        alone = before[own].clone()
        kernels.add_lora(alone, x[own], only_its_own, ids[own].clamp(max=0))
        assert torch.equal(alone, whole[own])


def test_other_rows_and_outputs_keep_their_bits_beside_a_nan(kernels):
    torch.manual_seed(0)
    lora = kernels.pack_lora([[factors(5, WIDTH, 3, 21)], []], WIDTH, 40)
    y = torch.full((4, 40), -0.0)  # adding a zero would lose the sign
    ids = torch.tensor([NO_ADAPTER, 0, 1, 2], dtype=torch.int32)  # the layer knows no adapter 2
    kernels.add_lora(y, torch.full((4, WIDTH), torch.nan), lora, ids)
    assert y[1, 3:21].isnan().all()
    y[1, 3:21] = -0.0
    assert torch.equal(bits(y), bits(torch.full((4, 40), -0.0)))


def test_memory_follows_each_adapters_own_ranks_and_runs(kernels):
    runs = [[(256, 0, 512), (32, 512, 640), (32, 640, 768)], [(32, 640, 768)], []]
    adapters = [[factors(rank, 512, start, stop) for rank, start, stop in own] for own in runs]
    given_bytes = sum(run.down.nbytes + run.up.nbytes for own in adapters for run in own)
    assert kernels.pack_lora(adapters, 512, 768).factors.lines.nbytes == given_bytes


@pytest.mark.parametrize("run", [(4, WIDTH + 1, 0, 40), (4, WIDTH, 1, 41), (4, WIDTH, -1, 39)])
def test_factors_that_do_not_fit_are_refused(kernels, run):
    with pytest.raises(ValueError, match="do not fit a layer of 50 inputs and 40 outputs"):
        kernels.pack_lora([[factors(*run)]], WIDTH, 40)


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("has_bias", [False, True])
def test_steps_apart_give_the_bits_of_one_linear_layer(kernels, activation, has_bias):
    """So the base answers alike whether or not adapters are loaded."""
    inputs = Inputs(kernels, kernels.dtype)
    weight = inputs.floats(2 * 43, 75, scale=0.3)
    bias = inputs.floats(2 * 43)
    norm = inputs.norm(75, has_bias)
    x = inputs.floats(29, 75)
    y = kernels.linear(kernels.normalize(x, norm), kernels.pack(weight, bias))
    assert torch.equal(kernels.activate(y, activation), kernels.linear(x, kernels.pack(weight, bias, activation), norm))


def adapted_mlps(kernels):
    """Two MLPs, whose first products are in three parts and whose second ones are adapted in the residual."""
    torch.manual_seed(0)
    inputs = Inputs(kernels, kernels.dtype)
    norm = inputs.norm(WIDTH)
    parts = [inputs.linear(outputs, WIDTH) for outputs in (300, 7, 293)]
    up_runs = [[factors(16, WIDTH, 0, 300), factors(16, WIDTH, 300, 600)], [factors(70, WIDTH, 300, 600)], []]
    up_lora = kernels.pack_lora(up_runs, WIDTH, 600)
    mlps = []
    for activation, width in (Activation.GATED_SILU, 300), (Activation.GELU, 600):
        down_lora = kernels.pack_lora([[factors(rank, width, 0, WIDTH)] for rank in (16, 70, 1)], width, WIDTH)
        mlps.append((activation, inputs.linear(WIDTH, width), down_lora))

    def forward(kernels, x, context):
        for activation, down, down_lora in mlps:
            normed = kernels.normalize(x, norm)
            y = kernels.concatenate([kernels.linear(normed, part) for part in parts])
            if context.adapters is not None:
                kernels.add_lora(y, normed, up_lora, context.adapters)
            y = kernels.activate(y, activation)
            x = kernels.linear(y, down, residual=x)
            if context.adapters is not None:
                kernels.add_lora(x, y, down_lora, context.adapters)
            x = kernels.activate(x, Activation.NONE)
        return x

    return forward


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_recorded_run_equals_its_operations_with_adapters_and_without(kernels, threads):
    """With more threads than cores, a late one meets a workspace that later operations have used."""
    direct = partial(adapted_mlps(kernels), kernels)
    fused = kernels.fuse(adapted_mlps(kernels), WIDTH)
    fused = replace(fused, threads=threads, with_adapters=replace(fused.with_adapters, threads=threads))
    gc.collect()  # only the program is left to keep the factors alive
    plain = Inputs(kernels, kernels.dtype).context()
    for ids in [1], [NO_ADAPTER], [0, 1, 2, NO_ADAPTER] * 4, [2, NO_ADAPTER] + [0] * 70 + [1] * 33:
        x = torch.randn(len(ids), WIDTH)
        context = replace(plain, adapters=torch.tensor(ids, dtype=torch.int32))
        base = fused(x.clone(), plain)
        adapted = fused(x.clone(), context)
        assert torch.equal(base, direct(x.clone(), plain))
        assert torch.equal(adapted, direct(x.clone(), context))
        assert torch.equal((adapted == base).all(1), context.adapters == NO_ADAPTER)


def test_what_cannot_be_replayed_is_refused(kernels):
    square = kernels.pack_lora([], WIDTH, WIDTH)
    narrow = kernels.pack_lora([], WIDTH, 7)
    ids = torch.zeros(1, dtype=torch.int32)

    def if_adapted(lora):
        return lambda k, y, own: y if own.adapters is None else k.add_lora(y, y, lora, own.adapters)

    refused = {
        "only if `context.adapters` is not None": lambda k, y, own: k.add_lora(y, y, square, own.adapters),
        "only the adapters of the forward context": lambda k, y, _: k.add_lora(y, y, square, ids),
        "its own input": if_adapted(square),
        "width 7, but is given 50": if_adapted(narrow),
        "only the hidden states": lambda k, y, _: k.concatenate([y, ids]),
    }
    for message, forward in refused.items():
        with pytest.raises(RecordingError, match=message):
            kernels.fuse(forward, WIDTH)


def run_python(code, *arguments):
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)


COMPILED_BY_THE_CHECK = """
from tests.kernels.test_cpu_lora import *
from trifocal_kernels.cpu import handlers, lora, rowwise
from trifocal_kernels.select import select_kernels
functions = lora.add_lora, lora.sort_into_blocks, handlers.add_lora, handlers.activate, handlers.copy_columns
kernels = select_kernels(CPU, torch.bfloat16, [])
kernels.fuse(lambda kernels, x, context: x, WIDTH)(torch.zeros(5, WIDTH), Inputs(kernels, kernels.dtype).context())
assert [len(function.signatures) for function in functions] == [0] * 5
kernels = select_kernels(CPU, torch.bfloat16, list(ProjectionStep))
assert [len(function.signatures) for function in functions] == [1] * 5
test_a_recorded_run_equals_its_operations_with_adapters_and_without(kernels, 2)
assert [len(function.signatures) for function in (*functions, rowwise.activate)] == [1] * 6
"""


@pytest.mark.slow
def test_the_check_compiles_all_that_adapters_need_and_only_for_them():
    run_python(COMPILED_BY_THE_CHECK)


OTHER_TARGET = """
import sys
from trifocal_kernels.cpu import target
target.LANES, target.VECTORS, target.ROWS = map(int, sys.argv[1].split())
target.NAME, target.PANEL = sys.argv[1], target.LANES * target.VECTORS
from tests.kernels.test_cpu_lora import *
kernels = CpuKernels(CPU, torch.bfloat16)
test_adapters_of_any_shape_are_right_and_ignore_other_rows(kernels)
test_other_rows_and_outputs_keep_their_bits_beside_a_nan(kernels)
x = torch.randn(3, 2 * 43)
for activation in Activation:
    torch.testing.assert_close(kernels.activate(x, activation), REFERENCE.activate(x, activation))
"""


@pytest.mark.slow
@pytest.mark.parametrize("tile", ["16 2 8", "4 4 5"], ids=["AVX-512", "NEON"])
def test_the_tiles_of_other_processors(tile):
    run_python(OTHER_TARGET, tile)
