"""The CPU's mixture of experts is right at any size, and a row's bits depend on nothing but the row."""

from functools import partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from trifocal_kernels.check import ExpertsShape, compare
from trifocal_kernels.check.case import Inputs
from trifocal_kernels.check.experts import expert_cases, random_experts
from trifocal_kernels.cpu.backend import CpuKernels
from trifocal_kernels.operands import Activation, Experts
from trifocal_kernels.quantization import WeightFormat
from trifocal_kernels.reference import Kernels

CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, torch.float32)
FORMATS = [  # the dtype, and the formats of an expert's two layers
    pytest.param((torch.bfloat16, None, None), id="bfloat16"),
    pytest.param((torch.float32, None, None), id="float32"),
    pytest.param((torch.float16, None, None), id="float16", marks=pytest.mark.slow),  # each takes a compile
    pytest.param((torch.bfloat16, WeightFormat.INT8, WeightFormat.INT8), id="int8", marks=pytest.mark.slow),
    pytest.param((torch.bfloat16, WeightFormat.INT4, WeightFormat.FP8), id="int4 and fp8", marks=pytest.mark.slow),
    pytest.param(
        (torch.float16, WeightFormat.FP8, WeightFormat.GROUPED_INT8), id="fp8 and int8", marks=pytest.mark.slow
    ),
]


@pytest.fixture(scope="module", params=FORMATS)
def weight_format(request):
    return request.param


def mixture(kernels, weight_format, count, active, hidden, width):
    """Return a function of the rows and their logits, with the same weights for any backend."""
    dtype, *formats = weight_format
    experts = random_experts(ExpertsShape(count, active, *formats), Inputs(kernels, dtype), hidden, width)
    return partial(kernels.mix_experts, experts=experts)


def test_experts_match_the_reference(weight_format):
    dtype, *formats = weight_format
    kernels = CpuKernels(CPU, dtype)
    results = [compare(kernels, case) for case in expert_cases(kernels, ExpertsShape(20, 4, *formats))]
    assert results and [result for result in results if not result.passed] == []


@settings(max_examples=25, deadline=None, derandomize=True, database=None)  # also run outside pytest
@given(st.integers(1, 100), st.integers(1, 8), st.integers(0, 20), st.integers(1, 130), st.integers(1, 70))
@example(rows=300, active=2, idle=1, hidden=2101, width=27)  # an expert's rows take several blocks
def test_experts_of_any_shape_are_right_and_ignore_other_rows(weight_format, rows, active, idle, hidden, width):
    """The oracle is each expert as two linear layers, whose products are rounded in the same way."""
    dtype, *formats = weight_format
    kernels = CpuKernels(CPU, dtype)
    count = active + idle
    torch.manual_seed(0)
    stacks, layers = [], []
    draws = Inputs(kernels, dtype)
    shapes = (2 * width, hidden, Activation.GATED_SILU), (hidden, width, Activation.NONE)
    for format, (outputs, inputs, activation) in zip(formats, shapes, strict=True):
        is_grouped = format not in (None, WeightFormat.INT8)
        draw = partial(draws.quantized, has_order=idle % 2 == 1) if is_grouped else draws.weight
        weights = draw(count, outputs, inputs, format=format, scale=inputs**-0.5)
        stacks.append(kernels.pack_stack(weights, activation))
        layers.append([kernels.pack(weights[expert], None, activation) for expert in range(count)])
    mix = partial(kernels.mix_experts, experts=Experts(*stacks, count, active))
    x, residual = torch.randn(2, rows, hidden)
    logits = (2 * torch.randn(rows, count)).round() / 2  # with ties
    whole = mix(x, logits)

    each = torch.stack([kernels.linear(kernels.linear(x, up), down) for up, down in zip(*layers, strict=True)])
    losers = logits.argsort(dim=1, descending=True, stable=True)[:, active:]
    shares = logits.scatter(1, losers, -torch.inf).softmax(1)
    torch.testing.assert_close(whole, (each * shares.T[:, :, None]).sum(0), atol=1e-6, rtol=1e-6)
    assert torch.equal(mix(x, logits, residual=residual.clone()), residual + whole)
    parts = slice(0, 1), slice(0, 2), slice(rows // 2, rows), torch.randperm(rows)
    for part, threads in zip(parts, [2, 1, 5, 3], strict=True):
        kernels.threads = threads
        assert torch.equal(mix(x[part], logits[part]), whole[part])


def test_only_the_chosen_experts_are_read(weight_format):
    mix = mixture(CpuKernels(CPU, weight_format[0]), weight_format, count=4, active=2, hidden=40, width=27)
    torch.manual_seed(0)
    x = torch.randn(3, 40)
    logits = torch.tensor([0.0, 1.0, 0.0, 0.0]).repeat(3, 1)  # of equal logits, the lower expert's is the better
    expected = mix(x, logits)
    experts = mix.keywords["experts"]
    for stack in experts.gate_up, experts.down:
        scales = stack.weight.scales_and_biases
        scales[len(scales) // 2 :] = torch.nan
    assert torch.equal(mix(x, logits), expected)
    assert mix(x, logits.flip(1).contiguous()).isnan().all()


def test_logits_that_are_not_finite_spoil_only_their_rows(weight_format):
    sizes = {"count": 6, "active": 3, "hidden": 40, "width": 27}
    mix = mixture(CpuKernels(CPU, weight_format[0]), weight_format, **sizes)
    torch.manual_seed(0)
    x = torch.randn(7, 40)
    logits = torch.randn(7, 6)
    sound = mix(x, logits)
    logits[0] = torch.nan
    logits[1, 5] = torch.nan
    logits[2, 2] = torch.inf
    logits[3] = -torch.inf
    logits[4, :5] = -torch.inf
    actual = mix(x, logits)
    assert actual[:4].isnan().all()
    assert torch.equal(actual[5:], sound[5:])
    expected = mixture(REFERENCE, weight_format, **sizes)(x, logits)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0, equal_nan=True)
