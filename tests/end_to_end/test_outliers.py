"""Fixed point beside activations of thousands of times the usual size."""

import pytest

from tests.support.outliers import mean_errors, write_with_outliers


@pytest.mark.parametrize("has_small_weights", [True, pytest.param(False, marks=pytest.mark.slow)])
async def test_the_error_stays_below_that_of_transformers_in_bfloat16(tmp_path, has_small_weights):
    ours, theirs = await mean_errors(write_with_outliers(tmp_path, 2**13, has_small_weights))
    assert ours < theirs
