"""A tower's attention in fixed point."""

from itertools import pairwise

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from trifocal_kernels.cpu.patch_attention import FixedPointPatchAttention
from trifocal_kernels.patch_attention import PatchSequences


def attend(qkv, lengths=None, pauses=()):  # qkv: [patches, 3, heads, head_dim]
    patches, _, heads, head_dim = qkv.shape
    sequences = PatchSequences(lengths or [patches])
    attention = FixedPointPatchAttention([sequences], heads, head_dim, threads=2)
    for array in attention._rounded:
        array.fill(torch.nan)  # what memory held before must not count
    ranges = [slice(*ends) for ends in pairwise(sorted({0, *pauses, patches}))]
    for rows in ranges:
        attention.store(qkv[rows].flatten(1), None, sequences, rows)
    return torch.cat([attention.attend(qkv.flatten(1), sequences, rows) for rows in ranges])


def exactly(qkv):
    return scaled_dot_product_attention(*qkv.double().permute(1, 2, 0, 3)).transpose(0, 1).flatten(1)


def assert_finer_than_bfloat16(qkv):
    exact = exactly(qkv)
    assert (attend(qkv) - exact).norm() < (exactly(qkv.bfloat16()) - exact).norm() / 2


@settings(max_examples=30, deadline=None, derandomize=True, database=None)  # also run outside pytest
@given(st.lists(st.integers(1, 300), min_size=1, max_size=3), st.integers(1, 3), st.integers(1, 130))
@example([128, 129, 1], 2, 72)
def test_any_division_is_right_and_ignores_pauses_and_neighbours(lengths, heads, head_dim):
    torch.manual_seed(0)
    qkv = torch.randn(sum(lengths), 3, heads, head_dim)
    together = attend(qkv, lengths, pauses=torch.randint(len(qkv), (4,)).tolist())
    for own, result in zip(qkv.split(lengths), together.split(lengths), strict=True):
        assert torch.equal(result, attend(own))
        torch.testing.assert_close(result.double(), exactly(own), atol=2e-3, rtol=0)


@pytest.mark.parametrize("sharpness", [0.01, 1, 10, 100])
def test_flat_and_sharp_weights_are_finer_than_bfloat16(sharpness):
    torch.manual_seed(0)
    qkv = torch.randn(700, 3, 1, 64)
    qkv[:, 0] *= sharpness
    assert_finer_than_bfloat16(qkv)


@pytest.mark.parametrize("size", [1e-4, 1e4])
def test_outliers_in_a_few_dimensions_leave_the_others_fine(size):
    torch.manual_seed(0)
    qkv = torch.randn(300, 3, 1, 64)
    qkv[:, 0, :, :2] /= size
    qkv[:, 1, :, :2] *= size
    assert_finer_than_bfloat16(qkv)


def test_many_small_weights_add_up_beside_a_sink():
    """Each of the other keys has a weight of 1 in 100,000, which is less than a unit beside the sink's."""
    qkv = torch.zeros(4000, 3, 1, 4)
    qkv[:, 0, 0, 0] = 2
    qkv[0, 1, 0, 0] = torch.tensor(1e5).log()
    qkv[1:, 2] = 1
    torch.testing.assert_close(attend(qkv).double(), exactly(qkv), atol=2e-3, rtol=0)
    assert exactly(qkv).min() > 0.03


@pytest.mark.parametrize("value", [0, 1, -1e4, 1e6])
def test_sums_do_not_overflow(value):
    """No sums are larger than those of equal queries, keys and values."""
    qkv = torch.full((257, 3, 1, 128), float(value))
    torch.testing.assert_close(attend(qkv), qkv[:, 2, 0], atol=0, rtol=1e-3)


@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
def test_a_nan_shows_and_stays_in_its_sequence(part):
    torch.manual_seed(0)
    qkv = torch.randn(40, 3, 1, 8)
    qkv[3, part, 0, 5] = torch.nan
    result = attend(qkv, [19, 21])
    assert result[3, 5].isnan()
    assert torch.equal(result[19:], attend(qkv[19:]))
