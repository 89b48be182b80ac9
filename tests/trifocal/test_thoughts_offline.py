"""Thoughts in the Python API and in `trifocal batch`."""

import json

import pytest

from tests.support.forks import run_forked
from tests.support.servers import COMMAND
from tests.support.thinking import template, write_thinking_twin
from trifocal import LLM, BeamSearchParams, SamplingParams
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_router.text.tokenizer import Tokenizer

QUESTION = [{"role": "user", "content": "Why?"}]


@pytest.fixture(scope="module")
def folder(qwen, tmp_path_factory):
    return write_thinking_twin(qwen, tmp_path_factory.mktemp("thinker"), template("always"))


@pytest.fixture(scope="module")
def only_a(folder):
    return {"allowed_token_ids": Tokenizer(Checkpoint(folder)).encode("a")}


def test_the_python_api_has_the_thought_beside_the_text(folder, only_a, forked_shards):
    settings = {"max_tokens": 6, "thinking_token_budget": 2, **only_a}
    with LLM(folder, device="cpu") as llm:
        (thinking,) = llm.chat(QUESTION, SamplingParams(**settings))[0].outputs
        (off,) = llm.chat(QUESTION, SamplingParams(**settings), chat_template_kwargs={"enable_thinking": False})[
            0
        ].outputs
        (raw,) = llm.generate("<think>\n", SamplingParams(**settings))[0].outputs
        (beam,) = llm.beam_search([QUESTION], BeamSearchParams(1, **settings))[0].sequences
    assert (thinking.reasoning, thinking.text, len(thinking.token_ids)) == ("aa", "aaa", 6)
    assert (beam.reasoning, beam.text) == ("aa", "aaa")
    assert [(each.reasoning, each.text) for each in (off, raw)] == [(None, "aaaaaa"), (None, "aa</think>aaa")]


@pytest.mark.slow
def test_a_batch_has_the_thought_beside_the_text(folder, only_a, tmp_path):
    lines = [{"id": "on", "reasoning_effort": "high"}, {"id": "off"}]
    (tmp_path / "in").write_text("\n".join(json.dumps(line | only_a) for line in lines))
    flags = ["--prompt=Why?", "--max-tokens=6", "--thinking-token-budget=2", "--reasoning-effort=none", "--device=cpu"]
    result = run_forked([*COMMAND, "batch", tmp_path / "in", "-o", tmp_path / "out", f"--model-id={folder}", *flags])
    assert result.returncode == 0, result.stderr
    records = {record["id"]: record for record in map(json.loads, (tmp_path / "out").read_text().splitlines())}
    assert [records["on"][key] for key in ("reasoning", "text", "reasoning_tokens")] == ["aa", "aaa", 2]
    assert records["off"]["text"] == "aaaaaa" and "reasoning" not in records["off"]
