"""Nothing of the host is frozen into a CUDA graph: a recorded decode step, replayed, answers as an eager one does."""

import pytest

pytest.importorskip("triton")

from tests.support.adapters import adapted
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


def test_rows_of_different_adapters_replay_together(qwen):
    folders = adapted(qwen).folders
    verdicts = compare_with_eager(qwen, folders["text"], folders["both"])
    assert verdicts == {"nothing": "equal", "frozen adapters": "different"}


def test_a_hybrid_with_experts_replays_with_drafts_that_are_half_right(sparse_twins, tmp_path):
    """The twin is as small as can be, since the interpreter's time goes by the number of programs."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_key_value_heads": 1}
    folder = sparse_twins.write_qwen3_5_moe(tmp_path, **layers, **heads, num_experts=3, num_experts_per_tok=2)
    assert compare_with_eager(folder) == {"nothing": "equal", "frozen states": "different"}
