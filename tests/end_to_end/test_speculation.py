"""Drafts change nothing of an answer but when it comes: not a token, and on a CPU not a bit of a log-probability."""

import string
from dataclasses import replace
from itertools import cycle

import pytest

from tests.support.documents import pdf_file, text_page
from tests.support.engines import chat, finished, greedy, one_by_one, outcome, running, staggered, together
from tests.support.pictures import picture
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_router.params import Params
from trifocal_router.request import Request
from trifocal_router.structured.guided import read_format
from trifocal_router.text.tokenizer import Tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "the colour of the thing": {"enum": ["a reddish brown", "a bluish green"]},
        "its name": {"type": "string", "maxLength": 20},
        "its size in inches": {"type": "integer", "maximum": 999},
    },
    "required": ["the colour of the thing", "its name", "its size in inches"],
    "additionalProperties": False,
}
JSON = read_format({"guided_json": SCHEMA})
SETTINGS = [
    {"temperature": 0, "top_logprobs": 3},
    {"seed": 1, "temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.3},
    {"seed": 2, "top_k": 30, "frequency_penalty": 0.5, "presence_penalty": 0.3, "n": 2, "processed_logprobs": True},
    {"seed": 3, "bad_words": ["the", "ab"], "logit_bias": {70: 2}, "stop": ["zq", "picture"]},
    {"seed": 4, "format": JSON, "processed_logprobs": True, "max_tokens": 200},
    {"temperature": 0, "beam_width": 2},
]
PREDICTIONS = {
    "right": lambda text: text,
    "half right": lambda text: "".join(letter if index // 12 % 2 else "#" for index, letter in enumerate(text)),
    "wrong": lambda text: text[:6] + "0123456789" * 9,
}
MODES = {
    "eager": {},
    "graphs and overlap": {"as_on_a_gpu": True},
    "preempted": {"max_batch_total_tokens": 8 * 32, "max_batch_prefill_tokens": 16},
    "two ranks": {"num_shard": 2},
}


class Model:
    """A checkpoint, some requests, and their answers with `--speculate 0`."""

    def __init__(self, folder, settings):
        self.folder = folder
        self.requests = [
            Request(chat(picture(seed, 56, 56), "Describe it."), Params(**{"max_tokens": 60} | own))
            for seed, own in enumerate(settings)
        ]
        self._plain = {}

    async def plain(self, num_shard=1):
        if num_shard not in self._plain:
            async with running(self.folder, speculate=0, num_shard=num_shard) as engine:
                self._plain[num_shard] = await one_by_one(engine, self.requests)
            assert not any(generation.drafts.accepted for generation in self._plain[num_shard])
        return self._plain[num_shard]


@pytest.fixture(scope="module")
def letters(qwen):
    """The ids of single letters. A twin's random bytes would be no text, and so could not be predicted."""
    tokenizer = Tokenizer(Checkpoint(qwen))
    return [token_id for letter in string.ascii_letters for token_id in tokenizer.encode(letter)]


@pytest.fixture(scope="module")
def in_letters(letters):
    return [own if "format" in own else own | {"allowed_token_ids": letters} for own in SETTINGS]


@pytest.fixture(scope="module")
def twin(qwen, in_letters):
    return Model(qwen, in_letters)


@pytest.fixture(scope="module")
def hybrid(qwen3_5_moe, in_letters):
    return Model(qwen3_5_moe, in_letters)


@pytest.fixture(scope="module")
def dense_hybrid(qwen3_5, in_letters):
    return Model(qwen3_5, in_letters)


@pytest.fixture(scope="module")
def experts(qwen3_moe, in_letters):
    return Model(qwen3_moe, in_letters)


@pytest.fixture(scope="module")
def real(smolvlm):
    return Model(smolvlm, SETTINGS)


def predicting(request, prediction):
    return replace(request, params=request.params.model_copy(update={"prediction": prediction}))


def predicted(model, plain, kinds):
    """Return the model's requests, which take these kinds of prediction in turn."""
    return [
        predicting(request, PREDICTIONS[kind](generation.choices[0].text))
        for request, generation, kind in zip(model.requests, plain, cycle(kinds))
    ]


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("twin", "eager"),
        ("twin", "graphs and overlap"),
        pytest.param("twin", "preempted", marks=pytest.mark.slow),
        pytest.param("twin", "two ranks", marks=pytest.mark.slow),
        pytest.param("hybrid", "graphs and overlap", marks=pytest.mark.slow),
        pytest.param("hybrid", "preempted", marks=pytest.mark.slow),
        pytest.param("dense_hybrid", "eager", marks=pytest.mark.slow),
        pytest.param("dense_hybrid", "two ranks", marks=pytest.mark.slow),
        pytest.param("experts", "eager", marks=pytest.mark.slow),
        pytest.param("real", "eager", marks=pytest.mark.slow),
    ],
)
async def test_any_prediction_gives_the_same_bits_alone_and_in_a_crowd(request, name, mode):
    model = request.getfixturevalue(name)
    plain = await model.plain(MODES[mode].get("num_shard", 1))
    async with running(model.folder, **MODES[mode]) as engine:

        async def drafts_of(send, *kinds):
            generations = await send(engine, predicted(model, plain, kinds))
            assert list(map(outcome, generations)) == list(map(outcome, plain)), (send, kinds)
            return [generation.drafts for generation in generations]

        right = await drafts_of(one_by_one, "right")
        half_right = await drafts_of(one_by_one, "half right")
        wrong = await drafts_of(one_by_one, "wrong")
        # In these crowds each request has each kind once, beside rows that keep more and fewer of their drafts.
        crowded = await drafts_of(together, "right", "half right", "wrong")
        await drafts_of(staggered, "half right", "wrong", "right")
        await drafts_of(together, "wrong", "right", "half right")
        assert ((await engine.health()).preemptions > 0) == (mode == "preempted")

    def accepted(drafts):
        return sum(each.accepted_predicted for each in drafts)

    *drafting, beams = right
    assert all(each.accepted_predicted for each in drafting) and beams.accepted == 0
    assert accepted(right) > accepted(half_right) > accepted(wrong)
    assert accepted(crowded) > 0
    assert sum(each.rejected_predicted for each in half_right) > 0


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
async def test_the_tokens_that_a_grammar_forces_are_drafted(twin, as_on_a_gpu):
    expected = (await twin.plain())[4]
    async with running(twin.folder, as_on_a_gpu=as_on_a_gpu) as engine:
        generation = await finished(engine, twin.requests[4])
        steps = (await engine.health()).steps
    assert outcome(generation) == outcome(expected)
    assert generation.drafts.accepted_predicted == 0 and steps < 0.7 * generation.generated_tokens


async def test_a_pages_text_layer_is_only_a_draft(qwen, letters):
    """The pages look the same, since their text is invisible. One has the answer, and the other something else."""

    def read(text):
        page = text_page(text)
        page.content = "3 Tr " + page.content
        return greedy(chat(pdf_file([page]), "Read it."), 60, allowed_token_ids=letters)

    async with running(qwen, max_pixels=112 * 112) as engine:
        other = await finished(engine, read("0123456789"))
        telling = await finished(engine, read(other.choices[0].text))
    assert telling.prompt.token_ids.tolist() == other.prompt.token_ids.tolist()
    assert outcome(telling) == outcome(other)
    assert other.drafts.accepted_predicted == 0 and telling.drafts.accepted_predicted > 20
