import hashlib
import math
import random
import struct
from collections import Counter

import numpy as np
import pytest
import torch
import transformers as hf

from tests.support.simulation import TOKENIZER
from trifocal_kernels.reference import Kernels
from trifocal_kernels.select import tuned_kernels
from trifocal_proto import generate_pb2 as pb
from trifocal_router.generation import Generation
from trifocal_router.intake.pieces import join_pieces
from trifocal_router.params import Params
from trifocal_router.scheduling.new_request import new_request
from trifocal_shard.sampling.biases import add_biases
from trifocal_shard.sampling.draw import SMALL_TOP_K, uniform
from trifocal_shard.sampling.metadata import Samples, SamplingMetadata
from trifocal_shard.sampling.output import SampledTokens
from trifocal_shard.sampling.sampler import Sampler
from trifocal_shard.scheduling.running import RunningRequests
from trifocal_shard.speculation.draft import Draft
from trifocal_shard.state.group import RowGroup

CPU, VOCABULARY, EOS = torch.device("cpu"), 101, 7
PROMPT, GENERATED = [1, 2, 2, 3], [3, 4, 4, 4]
HISTORY = torch.tensor([PROMPT + GENERATED])


class OpenAiPenalties:
    """transformers has no such processor. This is the formula in OpenAI's documentation."""

    def __init__(self, frequency, presence, counted=GENERATED):
        self.frequency, self.presence, self.counted = frequency, presence, counted

    def __call__(self, ids, scores):
        counts = torch.bincount(torch.tensor(self.counted), minlength=scores.shape[1])
        return scores - self.frequency * counts - self.presence * (counts > 0)


def bans(allowed=(), words=()):
    allowed_bytes, *word_bytes = (np.array(ids, np.int32).tobytes() for ids in [allowed, *words])
    return pb.TokenBans(allowed_token_ids=allowed_bytes, bad_words=word_bytes)


BAD_WORDS = [
    [9],
    [4, 4],
    [4, 10],
    [3, 11],
    [3, 4, 4, 4, 12],
    [3, 4, 4, 13],
    [4, 60, EOS],
    [4, 2, EOS],
    [60, 60],
    [2, 14],
]
CASES = {
    "nothing": ({}, []),
    "temperature": ({"temperature": 0.6}, [hf.TemperatureLogitsWarper(0.6)]),
    "top-k": ({"top_k": 5}, [hf.TopKLogitsWarper(5)]),
    "top-k beyond the vocabulary": ({"top_k": 10**12}, []),
    "top-p": ({"top_p": 0.7}, [hf.TopPLogitsWarper(0.7)]),
    "tiny top-p": ({"top_p": 1e-60}, [hf.TopKLogitsWarper(1)]),
    "min-p": ({"min_p": 0.1}, [hf.MinPLogitsWarper(0.1)]),
    "typical-p": ({"typical_p": 0.6}, [hf.TypicalLogitsWarper(0.6)]),
    "repetition": ({"repetition_penalty": 1.7}, [hf.RepetitionPenaltyLogitsProcessor(1.7)]),
    "frequency and presence": ({"frequency_penalty": 0.4, "presence_penalty": -0.9}, [OpenAiPenalties(0.4, -0.9)]),
    "frequency with the prompt": (
        {"frequency_penalty": 0.4, "frequency_counts_prompt": True},
        [OpenAiPenalties(0.4, 0, PROMPT + GENERATED)],
    ),
    "bias": ({"logit_bias": {5: 3.0, 9: -100}}, [hf.SequenceBiasLogitsProcessor([[[5], 3.0], [[9], -100.0]])]),
    "min tokens": ({"min_tokens": 5}, [hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), 5, EOS)]),
    "allowed tokens": (
        {"bans": bans(allowed=[2, 4, 50, 60]), "top_k": 3},
        [hf.PrefixConstrainedLogitsProcessor(lambda *_: [2, 4, 50, 60], 1), hf.TopKLogitsWarper(3)],
    ),
    "bad words": ({"bans": bans(words=BAD_WORDS)}, [hf.NoBadWordsLogitsProcessor(BAD_WORDS)]),
    "min tokens reached": ({"min_tokens": 4}, []),
    "all at once": (
        {"repetition_penalty": 1.2, "temperature": 1.4, "top_k": 25, "top_p": 0.95, "min_p": 0.02, "typical_p": 0.9},
        [
            hf.RepetitionPenaltyLogitsProcessor(1.2),
            hf.TemperatureLogitsWarper(1.4),
            hf.TopKLogitsWarper(25),
            hf.TopPLogitsWarper(0.95),
            hf.MinPLogitsWarper(0.02),
            hf.TypicalLogitsWarper(0.9),
        ],
    ),
}


def row_with(bans=None, **settings):
    prompt = join_pieces([np.array(PROMPT, np.int32)])
    return new_request(Generation(prompt, Params(max_tokens=9, **settings), TOKENIZER, [EOS], bans=bans), 0)


def samples_of(rows, drafts=None):
    return Samples(rows, np.array([row.slot for row in rows]), np.arange(len(rows)), drafts)


def metadata_of(messages, generated=GENERATED, draft=()):
    running = RunningRequests(pages=0, prefix_caching=False)
    rows = [running.admit(RowGroup(message)) for message in messages]
    for row in rows:
        row.generated += generated
    drafts = dict.fromkeys(range(len(rows)), Draft(list(draft))) if draft else None
    return SamplingMetadata.gather(samples_of(rows, drafts), running.slots)


def sample(logits, rows, kernels, **history):
    output = Sampler(kernels).sample(logits, metadata_of(rows, **history))
    if logits.is_meta:
        return output.packed
    tokens = SampledTokens(output.packed.numpy())
    return [tokens.as_message(index) for index in range(len(rows))]


def test_many_biases_are_added_as_one_vector_with_the_same_result():
    biases = [{token_id: token_id % 7 - 3.5 for token_id in range(count)} for count in (3000, 5, 2000)]
    metadata = metadata_of([row_with(logit_bias=each) for each in biases])
    logits = torch.cat([random_logits(4000, seed) for seed in range(3)])
    expected = logits.clone()
    for row, each in enumerate(biases):
        expected[row, list(each)] += torch.tensor(list(each.values()))
    add_biases(logits, metadata)
    assert torch.equal(logits, expected)
    assert [row.group.dense_biases is not None for row in metadata.samples.rows] == [True, False, True]


def random_logits(vocabulary, seed=0):
    return 2 * torch.randn(1, vocabulary, generator=torch.Generator().manual_seed(seed))


def expected_probabilities(case, logits):
    for processor in CASES[case][1]:
        logits = processor(HISTORY, logits)
    return logits.softmax(-1)[0]


@pytest.fixture(scope="module", params=[tuned_kernels, Kernels])
def kernels(request):
    return request.param(CPU, torch.float32)


@pytest.mark.parametrize("seed", range(5))
def test_one_batch_of_all_settings_has_the_probabilities_of_transformers(kernels, seed):
    logits = random_logits(VOCABULARY, seed)
    batch = logits.repeat(len(CASES), 1)
    sample(batch, [row_with(processed_logprobs=True, **settings) for settings, _ in CASES.values()], kernels)
    for case, ours in zip(CASES, batch.softmax(-1), strict=True):
        expected = expected_probabilities(case, logits)
        assert torch.equal(ours > 0, expected > 0), case
        torch.testing.assert_close(ours, expected, atol=1e-6, rtol=1e-4, msg=case)


@pytest.mark.parametrize("case", CASES)
def test_draws_follow_the_distribution(case):
    draws, logits = 3000, random_logits(VOCABULARY)
    alone = metadata_of([row_with(**CASES[case][0])])
    metadata = SamplingMetadata.gather(samples_of(alone.samples.rows * draws), alone.table)
    metadata.settings["seed"] = np.arange(draws)
    metadata.samples.drafts.update(dict.fromkeys(range(draws), Draft()))  # only so has a row several samples
    output = Sampler(tuned_kernels(CPU, torch.float32)).sample(logits.repeat(draws, 1), metadata)
    counts = Counter(output.token_ids.tolist())
    for token_id, p in enumerate(expected_probabilities(case, logits).tolist()):
        assert abs(counts[token_id] - draws * p) <= 4.5 * math.sqrt(draws * p * (1 - p)) + (p > 0), token_id


def test_a_row_is_sampled_the_same_alone_at_a_real_vocabulary_size():
    kernels = tuned_kernels(CPU, torch.float32)
    logits = torch.cat([random_logits(151_936, seed) for seed in range(len(CASES))]).bfloat16().float()  # with ties
    extras = [{"seed": 1, "processed_logprobs": True, "top_logprobs": number % 4} for number in range(len(CASES))]
    rows = [row_with(**settings, **extra) for (settings, _), extra in zip(CASES.values(), extras, strict=True)]
    alone = [sample(logits[[index]], [row], kernels)[0] for index, row in enumerate(rows)]
    assert sample(logits, rows, kernels) == alone


@pytest.mark.parametrize("last", [4, 2, 60], ids=["generated before", "in the prompt", "new"])
def test_a_token_that_is_drafted_counts_as_if_the_row_had_it(kernels, last):
    rows = [row_with(seed=1, processed_logprobs=True, top_logprobs=3, **settings) for settings, _ in CASES.values()]
    logits = random_logits(VOCABULARY).repeat(len(CASES), 1)
    logits[:, [last, EOS]] += 5
    expected = sample(logits.clone(), rows, kernels, generated=[*GENERATED, last])
    assert sample(logits.clone(), rows, kernels, draft=[last]) == expected


@pytest.mark.parametrize("top_k", [1, 20, SMALL_TOP_K, SMALL_TOP_K + 1, 1000])
def test_top_k_keeps_ties_and_draws_as_over_the_whole_vocabulary(kernels, top_k):
    logits = torch.cat([random_logits(5000, seed) for seed in range(40)]).mul(4).round().div(4)  # with many ties
    expected = logits
    for processor in hf.TemperatureLogitsWarper(0.7), hf.TopKLogitsWarper(top_k):
        expected = processor(HISTORY, expected)
    assert ((expected > -math.inf).sum(-1) > top_k).any()

    rows = [row_with(temperature=0.7, top_k=top_k, seed=seed, processed_logprobs=True) for seed in range(len(logits))]
    tokens = sample(logits, rows, kernels)
    assert torch.equal(logits > -math.inf, expected > -math.inf)
    points = torch.tensor(uniform(np.arange(len(rows)), np.full(len(rows), len(GENERATED))))
    passed = expected.double().softmax(-1).cumsum(-1) > points[:, None]
    assert [token.id for token in tokens] == passed.int().argmax(-1).tolist()


def test_a_draw_is_a_hash_of_its_seed_and_index():
    """Users keep seeds, so the function must stay the same."""
    pairs = [(0, 0), (1, 256), (2**64 - 1, 7), (2**53 + 1, 0)]
    digests = [hashlib.blake2b(struct.pack("<2Q", *pair), digest_size=3).digest() for pair in pairs]
    seeds, indexes = np.array(pairs, np.uint64).T
    assert uniform(seeds, indexes).tolist() == [int.from_bytes(digest, "little") / 2**24 for digest in digests]


@pytest.mark.parametrize("seed", range(3))
def test_penalty_counts_follow_rows_that_grow_fork_and_take_over_slots(kernels, seed):
    rng = random.Random(seed)
    running = RunningRequests(pages=0, prefix_caching=False)
    sampler = Sampler(kernels)
    settings = {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2}
    rows = []
    for _ in range(60):
        event = rng.random()
        if event < 0.2 or not rows:
            rows.append(running.admit(RowGroup(row_with(**settings))))
            rows[-1].group.row_count += 1  # all have the same id, which must outlive them
        elif event < 0.35:
            rows.append(running.fork(rng.choice(rows)))
        elif event < 0.5 and len(rows) > 1:
            running.release(rows.pop(rng.randrange(len(rows))))
        sampled = rng.sample(rows, rng.choice([len(rows), rng.randint(1, len(rows))]))
        new_tokens = rng.choice([1, 1, 1, 3])
        for row in sampled:
            row.generated += rng.choices(range(8), k=new_tokens)

        logits = random_logits(VOCABULARY).repeat(len(sampled), 1)
        sampler.sample(logits, SamplingMetadata.gather(samples_of(sampled), running.slots))
        for row, ours in zip(sampled, logits, strict=True):
            history = torch.tensor([PROMPT + row.generated])
            expected = hf.RepetitionPenaltyLogitsProcessor(1.3)(history, random_logits(VOCABULARY))
            torch.testing.assert_close(ours, OpenAiPenalties(0.4, 0.2, row.generated)(history, expected)[0])


def test_a_penalty_count_stops_at_its_limit_and_does_not_wrap(kernels):
    logits = torch.zeros(1, VOCABULARY)
    sample(logits, [row_with(temperature=0, frequency_penalty=1)], kernels, generated=[5] * 70_000)
    assert logits[0, 5] == -32766


def test_sampling_reads_nothing_back_from_the_device():
    meta = torch.device("meta")
    rows = [row_with(processed_logprobs=True, top_logprobs=2, **settings) for settings, _ in CASES.values()]
    rows.append(row_with(beam_width=1))
    logits = torch.empty(len(rows), VOCABULARY, device=meta)
    assert sample(logits, rows, Kernels(meta, torch.float32)).is_meta


def test_logprobs_are_raw_or_processed_as_the_dialect_says(kernels):
    logits = random_logits(50)
    rows = [row_with(top_k=2, top_logprobs=3, processed_logprobs=processed) for processed in (False, True)]
    raw, processed = sample(logits.repeat(2, 1), rows, kernels)
    assert raw.top_logprobs == pytest.approx(logits.log_softmax(-1)[0].topk(3).values.tolist())
    assert processed.top_logprobs == pytest.approx(logits[0].topk(2).values.log_softmax(-1).tolist(), abs=1e-6)


@pytest.mark.parametrize("name", ["temperature", "repetition_penalty", "top_p", "typical_p", "min_p"])
@pytest.mark.parametrize("value", [1e-300, 1e-5, 1 - 1e-12, 1e300])
def test_extreme_settings_still_give_a_token(kernels, name, value):
    row = row_with(processed_logprobs=True, **{name: min(value, 1) if name.endswith("_p") else value})
    (token,) = sample(random_logits(50) * 20, [row], kernels)
    assert math.isfinite(token.logprob)
