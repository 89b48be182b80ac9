"""`repetition_detection`, and the flags that set it for a server."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.forks import run_forked
from tests.support.servers import COMMAND, serving
from trifocal import LLM, RepetitionDetectionParams, SamplingParams
from trifocal_router.options import OptionError, Options
from trifocal_router.text.repetition import RepetitionDetector

CHAT = "/v1/chat/completions"
LOOP = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 40, "logit_bias": {"70": 100}}
FLAGS = ["--repetition-max-pattern-size=4", "--repetition-min-pattern-size=2", "--repetition-min-count=5"]


def ends_in_a_loop(token_ids, params):
    sizes = range(max(1, params.min_pattern_size), params.max_pattern_size + 1)
    return any(
        size * params.min_count <= len(token_ids)
        and token_ids[-size * params.min_count :] == token_ids[-size:] * params.min_count
        for size in sizes
    )


@given(
    runs=st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.integers(1, 5)), min_size=1),
    sizes=st.tuples(st.integers(0, 7), st.integers(1, 7)).map(sorted),
    count=st.integers(2, 4),
)
def test_the_detector_agrees_with_the_definition_at_every_token(runs, sizes, count):
    token_ids = [token_id for pattern, times in runs for token_id in pattern * times]
    params = RepetitionDetectionParams(min_pattern_size=sizes[0], max_pattern_size=sizes[1], min_count=count)
    detector = RepetitionDetector(params, max_tokens=len(token_ids))
    found = [detector.add(token_id) for token_id in token_ids]
    assert found == [ends_in_a_loop(token_ids[: end + 1], params) for end in range(len(token_ids))]


def ending(server, **fields):
    reply = server.http.post(CHAT, json=LOOP | fields).json()
    return reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]


def test_a_loop_ends_its_choice_and_frees_its_row(server):
    detection = {"repetition_detection": {"max_pattern_size": 5, "min_pattern_size": 3, "min_count": 4}}
    assert ending(server) == ("length", 40)
    assert ending(server, **detection) == ("repetition", 12)
    assert ending(server, **detection, min_tokens=20) == ("repetition", 21)
    assert ending(server, **detection, max_tokens=12) == ("length", 12)
    assert ending(server, **detection, n=2, max_tokens=2000) == ("repetition", 24)
    assert ending(server, repetition_detection={"max_pattern_size": 4096, "min_count": 2**31}) == ("length", 40)
    assert server.pages_in_use() == 0

    *chunks, _ = server.events(CHAT, LOOP | detection | {"stream": True})
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * 11 + ["repetition"]


@pytest.mark.parametrize(
    ("detection", "named"),
    [
        ({"max_pattern_size": 5}, "min_count"),
        ({"max_pattern_size": 5, "min_pattern_size": 6, "min_count": 2}, "min_pattern_size"),
        ({"max_pattern_size": -1}, "max_pattern_size"),
        ({"max_pattern_size": 5000, "min_count": 2}, "max_pattern_size"),
        ({"max_pattern": 5}, "max_pattern_size"),
        (True, "repetition_detection"),
    ],
    ids=str,
)
def test_wrong_settings_are_refused_by_name(server, detection, named):
    response = server.http.post(CHAT, json=LOOP | {"repetition_detection": detection})
    assert response.status_code in (400, 422) and named in response.text


def test_flags_hold_on_every_route_unless_the_request_has_its_own(qwen):
    with serving(qwen, *FLAGS, forked=True) as server:
        assert ending(server) == ("repetition", 10)
        assert ending(server, repetition_detection={"max_pattern_size": 1, "min_count": 3}) == ("repetition", 3)
        assert ending(server, repetition_detection={"max_pattern_size": 0}) == ("length", 40)
        parameters = {"grammar": {"type": "regex", "value": "x{90}"}, "details": True}
        details = server.http.post("/generate", json={"inputs": "Hi", "parameters": parameters}).json()["details"]
        assert (details["finish_reason"], details["generated_tokens"]) == ("stop_sequence", 10)
    with pytest.raises(OptionError, match="--repetition-min-pattern-size must not exceed"):
        Options(repetition_min_pattern_size=2)


def test_flags_hold_in_a_batch(qwen, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps(LOOP))
    run_forked([*COMMAND, "batch", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", f"--model-id={qwen}", *FLAGS])
    line = json.loads((tmp_path / "out.jsonl").read_text())
    assert (line["finish_reason"], line["completion_tokens"]) == ("repetition", 10)


def test_python_takes_the_class_or_a_dict(qwen, forked_shards):
    with LLM(qwen, device="cpu") as llm:
        for detection in RepetitionDetectionParams(2, 0, 3), {"max_pattern_size": 2, "min_count": 3}:
            (result,) = llm.generate("Hi", SamplingParams(logit_bias={70: 100}, repetition_detection=detection))
            assert (result.outputs[0].finish_reason, result.outputs[0].token_ids) == ("repetition", [70] * 3)
