"""Nothing of the host is frozen into a CUDA graph: a recorded decode step, replayed, answers as an eager one does."""

import pytest

pytest.importorskip("triton")

from tests.support.replayed_steps import compare_with_eager

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def verdicts(qwen3):
    return compare_with_eager(qwen3)


def test_replayed_steps_of_any_rows_and_lengths_equal_eager_ones(verdicts):
    assert verdicts["nothing"] == "equal"


def test_a_backend_may_keep_what_it_derives_on_the_metadata(verdicts):
    assert verdicts["harmless cached property"] == "equal"


@pytest.mark.parametrize("fault", ["tolist", "item", "stale tensor"])
def test_a_frozen_value_changes_the_answers(verdicts, fault):
    assert verdicts[fault] == "different"


def test_a_frozen_address_is_noticed(verdicts):
    assert verdicts["freed tensor"] == "uses freed memory"
