from bench.counts.sampling_bytes import ROWS, VOCAB_SIZE, count_step
from bench.counts.stub_shard import SAMPLINGS
from trifocal_shard.sampling.draw import SMALL_TOP_K

LOGITS_BYTES = 4 * ROWS * VOCAB_SIZE


def test_a_small_top_k_is_taken_before_anything_searches_the_vocabulary():
    defaults = SAMPLINGS["Qwen3's defaults"]
    assert count_step(defaults).bytes < 10 * LOGITS_BYTES
    assert count_step(defaults | {"top_k": SMALL_TOP_K + 1}).bytes > 100 * LOGITS_BYTES


def test_a_penalty_costs_one_pass_over_the_logits_and_the_counts():
    more = count_step({"repetition_penalty": 1.05}).bytes - count_step({}).bytes
    assert 0 < more < 1.6 * LOGITS_BYTES
