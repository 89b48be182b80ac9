"""The sampling fields, from each dialect to the shard's message."""

import struct

import numpy as np
import pytest

from trifocal_proto import generate_pb2 as pb
from trifocal_router.api.openai.request import CompletionBody
from trifocal_router.api.tgi.request import Parameters
from trifocal_router.errors import InvalidRequestError
from trifocal_router.options import Options
from trifocal_router.params import Params

SHAPING = {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "typical_p": 0.8, "repetition_penalty": 1.1}


def test_openais_fields_reach_the_shard_under_their_names():
    given = SHAPING | {"min_p": 0.1, "frequency_penalty": 0.2, "presence_penalty": 0.3, "logit_bias": {5: 1.5}}
    (request,) = CompletionBody(prompt="a", logprobs=2, **given).to_requests({}, "<image>", Options())
    given["logit_bias"] = pb.LogitBias(token_ids=struct.pack("<i", 5), biases=struct.pack("<f", 1.5))
    assert request.params.sampling_message() == pb.Sampling(top_logprobs=2, **given)


def test_tgis_fields_reach_the_shard_with_its_two_flags():
    params = Parameters(max_new_tokens=9, top_n_tokens=2, **SHAPING).to_params(Options())
    expected = pb.Sampling(top_logprobs=2, processed_logprobs=True, frequency_counts_prompt=True, **SHAPING)
    assert params.sampling_message() == expected
    assert (params.max_tokens, params.keep_stop_text) == (9, True)


def test_a_body_cannot_set_what_its_dialect_does_not_offer():
    body = CompletionBody(prompt="a", beam_width=3, keep_stop_text=True, format={"regex": "a"})
    assert body.to_requests({}, "<image>", Options())[0].params == Params(max_tokens=16)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"temperature": 1}),
        ({"top_p": 1, "typical_p": 1, "repetition_penalty": 1, "top_k": -1}, {"temperature": 1}),
        ({"temperature": 1e-9}, {}),
        ({"temperature": 0.5, "beam_width": 2}, {}),
        ({"top_k": 1}, {"top_k": 1}),
        ({"top_k": 1, "processed_logprobs": True}, {"temperature": 1, "top_k": 1, "processed_logprobs": True}),
        ({"top_k": 10**20}, {"temperature": 1, "top_k": 2**31}),
    ],
    ids=str,
)
def test_settings_without_effect_are_off_in_the_message(fields, expected):
    assert Params(**fields).sampling_message() == pb.Sampling(**expected)


def test_only_plain_numbers_go_on():
    params = Params(seed=np.int8(3), top_p=np.float32(0.5), temperature=1, stop_token_ids=np.array([4]))
    values = params.seed, params.top_p, params.temperature, params.stop_token_ids[0]
    assert [type(value) for value in values] == [int, float, float, int]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"typical_p": 0}, "`typical_p` must be greater than 0"),
        ({"top_p": 2}, "`top_p` must be a number from 0 to 1. Given: 2"),
        ({"n": 1.0}, "`n` must be an integer from 1 to 64. Given: 1.0"),
        ({"logit_bias": {1: 101}}, "`logit_bias` must be a number from -100 to 100. Given: 101"),
        ({"stop": [3]}, "each of `stop` must be a string of at most 1024 characters"),
        ({"n": 3, "best_of": 2}, "`n` (3) must not exceed `best_of` (2)"),
    ],
)
def test_a_refusal_names_the_field(fields, message):
    with pytest.raises(InvalidRequestError) as refusal:
        Params(**fields)
    assert str(refusal.value) == message


def test_a_long_bad_list_is_checked_only_to_its_first_fault():
    with pytest.raises(InvalidRequestError) as refusal:
        Params(stop_token_ids=[-1] * 99, logit_bias=dict.fromkeys(range(99), 101))
    assert refusal.value.__context__.error_count() == 2


def test_setting_one_of_temperature_top_k_and_top_p_discards_the_checkpoints_three():
    shipped = {"do_sample": True, "temperature": 0.01, "top_k": 1, "top_p": 0.001, "repetition_penalty": 1.05}
    assert Params().with_defaults(shipped) == Params(temperature=0.01, top_k=1, top_p=0.001, repetition_penalty=1.05)
    assert Params(temperature=0.7).with_defaults(shipped) == Params(temperature=0.7, repetition_penalty=1.05)
    assert Params(top_p=0.9, repetition_penalty=1).with_defaults(shipped) == Params(top_p=0.9, repetition_penalty=1)
    assert not Params().with_defaults({"do_sample": False}).is_sampled
