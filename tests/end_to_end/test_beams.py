"""In float32, beam search gives transformers' beams, in their order."""

from itertools import product

import pytest

from tests.support.engines import chat, finished, greedy, outcome, running, together
from tests.support.oracle import Oracle
from tests.support.pictures import picture
from tests.support.twins import TWINS
from trifocal_router.params import Params
from trifocal_router.request import Request

TOKENS = 9
PROMPT = chat(picture(11, 200, 140), "What is in the picture?")
SETTINGS = list(product([2, 3, 5], [0.0, 1.0, 2.0]))


@pytest.fixture(scope="module", params=[*TWINS, pytest.param("smolvlm", marks=pytest.mark.slow)])
def folder(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)


@pytest.fixture(scope="module")
async def engine(folder):
    async with running(folder, dtype="float32") as engine:
        yield engine


@pytest.fixture(scope="module")
def stop_ids(engine, oracle):
    """Tokens that the model likes are made to end its answers too, so that some beams end early."""
    (best_beam, _), _ = oracle.beams(PROMPT, 2, 4)
    return [*engine.checkpoint.eos_token_ids, oracle.greedy(PROMPT, 5)[1][-1], best_beam[-1]]


def beams(width, **params):
    return Request(PROMPT, Params(max_tokens=TOKENS, beam_width=width, n=width, **params))


def assert_same_beams(generation, expected):
    assert [choice.token_ids for choice in generation.choices] == [ids for ids, _ in expected]
    scores = [choice.logprob / len(choice.tokens) ** generation.params.length_penalty for choice in generation.choices]
    assert scores == pytest.approx([score for _, score in expected], abs=1e-3)


async def test_every_width_and_length_penalty_in_one_crowd(engine, oracle, stop_ids):
    requests = [beams(width, length_penalty=penalty, stop_token_ids=stop_ids) for width, penalty in SETTINGS]
    sampled = Request(chat("Tell a story."), Params(max_tokens=TOKENS, seed=1, n=2))
    *generations, _ = await together(engine, [*requests, sampled])
    for (width, penalty), request, generation in zip(SETTINGS, requests, generations, strict=True):
        assert_same_beams(
            generation, oracle.beams(PROMPT, width, TOKENS, length_penalty=penalty, eos_token_id=stop_ids)
        )
        if penalty == 1:
            assert outcome(await finished(engine, request)) == outcome(generation)
    assert min(len(choice.tokens) for generation in generations for choice in generation.choices) < TOKENS
    assert (await engine.health()).images_encoded == 1


async def test_with_a_repetition_penalty_and_to_the_full_length(engine, oracle):
    generation = await finished(engine, beams(3, repetition_penalty=1.3, min_tokens=TOKENS))
    expected = oracle.beams(PROMPT, 3, TOKENS, repetition_penalty=1.3, min_new_tokens=TOKENS)
    assert_same_beams(generation, expected)


@pytest.mark.parametrize("penalty", [0.0, 2.0])
async def test_a_width_of_one_is_greedy(engine, stop_ids, penalty):
    requests = [
        beams(1, length_penalty=penalty, stop_token_ids=stop_ids),
        greedy(PROMPT, TOKENS, stop_token_ids=stop_ids),
    ]
    beam, plain = await together(engine, requests)
    assert outcome(beam) == outcome(plain)
