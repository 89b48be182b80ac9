"""The CPU's products with weights in groups are right at any size, and a row's bits depend on nothing but the row."""

from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.kernels.test_cpu import rounded
from trifocal_kernels.check import compare
from trifocal_kernels.check.case import Inputs
from trifocal_kernels.check.quantized import quantized_cases
from trifocal_kernels.cpu.backend import CpuKernels
from trifocal_kernels.operands import Activation
from trifocal_kernels.quantization import QuantizedWeight, WeightFormat
from trifocal_kernels.reference import Kernels

CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, torch.float32)
GROUPED_FORMATS = [WeightFormat.INT4, WeightFormat.GROUPED_INT8, WeightFormat.FP8]
ONE_GROUP = 0


@pytest.fixture(scope="module", params=[torch.bfloat16, torch.float32], ids=str)
def kernels(request):
    return CpuKernels(CPU, request.param)


@pytest.fixture(scope="module", params=GROUPED_FORMATS)
def format(request):
    return request.param


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_cases_of_a_start_pass(dtype, format):
    kernels = CpuKernels(CPU, dtype)
    results = [compare(kernels, case) for case in quantized_cases(kernels, format)]
    assert results and [result for result in results if not result.passed] == []


@settings(max_examples=30, deadline=None, derandomize=True, database=None)  # also run outside pytest
@given(
    rows=st.integers(1, 60),
    inputs=st.integers(1, 2100),
    half_outputs=st.integers(1, 70),
    group_size=st.sampled_from([ONE_GROUP, 16, 32, 48, 128, 272, 1024]),
    has_order=st.booleans(),
    is_normed=st.booleans(),
    activation=st.sampled_from([Activation.NONE, Activation.GATED_SILU]),
)
@example(  # several blocks of rows, and packed in several parts
    rows=130, inputs=4099, half_outputs=150, group_size=64, has_order=False, is_normed=False, activation=Activation.NONE
)
def test_any_shape_is_right_and_ignores_other_rows(
    kernels, format, rows, inputs, half_outputs, group_size, has_order, is_normed, activation
):
    """The oracle gets the activations as they are rounded, so that little but the order of the sums can differ."""
    draws = Inputs(kernels, torch.float16)
    grouping = {"group_size": group_size or inputs, "has_order": has_order and group_size != ONE_GROUP}
    weight = draws.quantized(2 * half_outputs, inputs, format=format, scale=inputs**-0.5, **grouping)
    bias = torch.linspace(-1, 1, 2 * half_outputs).bfloat16()
    x = draws.floats(rows, inputs)
    norm = draws.norm(inputs) if is_normed else None
    layer = kernels.pack(weight, bias, activation)
    whole = kernels.linear(x, layer, norm)

    entering = kernels.normalize(x, norm) if is_normed else x
    if format != WeightFormat.FP8 and kernels.dtype != torch.float32:
        entering = rounded(entering, longest=torch.inf)
    expected = REFERENCE.linear(entering, REFERENCE.pack(weight, bias, activation))
    torch.testing.assert_close(whole, expected, atol=2e-5, rtol=1e-5)
    for count in range(1, min(rows, 18)):  # every tile
        assert torch.equal(kernels.linear(x[-count:], layer, norm), whole[-count:])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0), (torch.bfloat16, 0), (torch.float32, 2**-16)])
def test_scales_keep_their_precision(kernels, format, dtype, tolerance):
    """Each output has one code, whose zero is one less. Scales may be negative, and in float16 subnormal."""
    torch.manual_seed(0)
    scales = (torch.randn(64, 2) * torch.logspace(-6, 2, 64)[:, None]).to(dtype)
    zeros = torch.full((64, 2), -1, dtype=torch.int8)
    weights = {
        WeightFormat.INT4: QuantizedWeight(torch.zeros(64, 16, dtype=torch.uint8), scales, zeros, 16, 32),
        WeightFormat.GROUPED_INT8: QuantizedWeight(torch.zeros(64, 32, dtype=torch.int8), scales, zeros, 16, 32),
        WeightFormat.FP8: QuantizedWeight(torch.ones(64, 32).to(torch.float8_e4m3fn), scales, None, 16, 32),
    }
    x = torch.zeros(2, 32)
    x[0, 0] = x[1, 16] = 32766  # whose unit is 1
    actual = kernels.linear(x, kernels.pack(weights[format]))
    torch.testing.assert_close(actual, 32766 * scales.float().T, rtol=tolerance, atol=0)


@pytest.mark.parametrize("rows", [1, 3, 20])
def test_every_fp8_code_is_read_exactly(kernels, rows):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    numbers = codes.float()[codes.float().isfinite(), None]
    weight = QuantizedWeight(numbers.to(codes.dtype), torch.ones(len(numbers), 1), None, group_size=1, inputs=1)
    assert torch.equal(kernels.linear(torch.ones(rows, 1), kernels.pack(weight)), numbers.T.repeat(rows, 1))


@pytest.mark.parametrize("group_size", [256, 512, 30_720])
@pytest.mark.parametrize(("code", "zero"), [(-128, 127), (127, -128)])
def test_sums_do_not_overflow_and_keep_a_nan(kernels, group_size, code, zero):
    depth = 30_720
    groups = depth // group_size
    codes = torch.full((1, depth), code, dtype=torch.int8)
    weight = QuantizedWeight(codes, torch.ones(1, groups), torch.full((1, groups), zero).char(), group_size, depth)
    x = torch.tensor([1.0, -1.0, 0.0, 1.0])[:, None].repeat(1, depth)
    x[3, 1000] = torch.nan
    actual = kernels.linear(x, kernels.pack(weight))[:, 0]
    torch.testing.assert_close(actual, x.sum(1) * (code - zero), rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize(("group_size", "share"), [(128, 0.27), (64, 0.29), (1536, 0.27)])
def test_four_bits_stay_small(kernels, group_size, share):
    weight = Inputs(kernels, torch.float32).quantized(256, 1536, format=WeightFormat.INT4, group_size=group_size)
    packed = kernels.pack(weight).weight
    assert packed.panels.nbytes + packed.scales_and_biases.nbytes < share * 2 * 256 * 1536


def test_a_group_of_another_size_is_refused(kernels):
    weight = Inputs(kernels, kernels.dtype).quantized(4, 48, format=WeightFormat.INT4, group_size=32)
    with pytest.raises(ValueError, match="multiple of 16 columns, not 24"):
        kernels.pack(replace(weight, group_size=24))
