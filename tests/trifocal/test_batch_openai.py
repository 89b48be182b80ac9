"""Lines in OpenAI's batch format, through `trifocal batch` and `trifocal run-batch`."""

import json
import time
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.support.documents import tiff_of
from tests.support.forks import ForkedProcess, run_forked
from tests.support.pictures import data_uri, picture
from tests.support.servers import COMMAND
from tests.trifocal.test_batch import command, records
from tests.trifocal.test_batch_documents import write_lines
from trifocal.cli.commands import build_parser
from trifocal_router.model_files import CheckpointError
from trifocal_router.options import OptionError, Options
from trifocal_router.telemetry import outcome

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
CONTEXT = 320
IMAGE = data_uri(picture(1))
MESSAGES = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}]}]
INPUT = [{"role": "user", "content": [{"type": "input_image", "image_url": IMAGE}]}]
TOOL = {"type": "function", "function": {"name": "look"}}
FLAT_TOOL = {"type": "function", "name": "look"}
SHORT = {"max_tokens": 4, "temperature": 0}
OTHER_CHAT_URLS = ["/chat/completions", "v1/chat/completions/", "https://example.invalid/a/chat/completions?version=1"]

# The server answers each of these too.
BODIES = {
    "chat": (CHAT, {"model": "any", "messages": MESSAGES, "logprobs": True, "top_logprobs": 2} | SHORT),
    "choices": (CHAT, {"messages": MESSAGES, "n": 3, "seed": 1, "temperature": 1, "max_completion_tokens": 3}),
    "tool": (CHAT, {"messages": MESSAGES, "tools": [TOOL], "tool_choice": TOOL} | SHORT | {"max_tokens": 100}),
    "completion": (COMPLETIONS, {"prompt": f"![]({IMAGE})Once", "temperature": 0, "ignore_eos": True}),
    "prompts": (COMPLETIONS, {"prompt": ["Once upon a time", "A"], "n": 2, "seed": 1} | SHORT | {"temperature": 1}),
    "scores": (COMPLETIONS, {"prompt": [70, 71, 72], "echo": True, "logprobs": 1, "max_tokens": 0}),
    "response": (RESPONSES, {"input": INPUT, "max_output_tokens": 4, "temperature": 0, "top_logprobs": 1}),
    "call": (RESPONSES, {"input": INPUT, "tools": [FLAT_TOOL], "tool_choice": FLAT_TOOL} | SHORT | {"max_tokens": 100}),
    "stored": (RESPONSES, {"input": "Hello", "previous_response_id": "resp_1"}),
    "reworded early": (RESPONSES, {"input": "Hello", "max_output_tokens": 1, "min_tokens": 2}),
    "bad image": (
        RESPONSES,
        {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]},
    ),
    "unsound": (CHAT, {"messages": MESSAGES, "top_p": 7}),
    "no prompt": (COMPLETIONS, {"messages": MESSAGES}),
    "one bad prompt": (COMPLETIONS, {"prompt": ["A", "![](data:image/png;base64,AAAA)"]} | SHORT),
}


def request(custom_id, url, body, method="POST"):
    return {"custom_id": custom_id, "method": method, "url": url, "body": body}


def comparable(value):
    """Leave out what differs between two replies to one body."""
    if isinstance(value, dict):
        varying = "id", "call_id", "created", "created_at", "completed_at", "cached_tokens"
        return {key: comparable(item) for key, item in value.items() if key not in varying}
    return list(map(comparable, value)) if isinstance(value, list) else value


@pytest.fixture(scope="module")
def job(qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    endless = {"messages": MESSAGES, "ignore_eos": True}
    source = write_lines(
        folder / "in",
        *(request(name, url, body) for name, (url, body) in BODIES.items()),
        request("endless", CHAT, endless),
        {"id": "ours"} | endless,
        request("embedding", "/v1/embeddings", {"input": "Hello"}),
        request("list", [CHAT], {}),
        request("get", CHAT, {"messages": MESSAGES}, method="GET"),
        request("text body", CHAT, "Hello"),
        request("chat", CHAT, {"messages": MESSAGES, "stream": True} | SHORT),
        request("half a pair", RESPONSES, {"input": "A", "user": "\ud800", "max_output_tokens": 1}),
        *(request(url, url, {"messages": MESSAGES} | SHORT) for url in OTHER_CHAT_URLS),
        {"custom_id": "no url", "body": {"messages": MESSAGES} | SHORT},
        {"custom_id": "notes", "url": "/cats", "body": "A cat", "messages": MESSAGES} | SHORT,
    )
    source.write_text(source.read_text() + '{"custom_id": "cut')
    result = run_forked(command(qwen, source, folder / "out", f"--max-total-tokens={CONTEXT}"))
    assert result.returncode == 3, result.stderr
    return SimpleNamespace(lines={line["id"]: line for line in records(folder / "out")}, summary=result.stderr)


@pytest.mark.parametrize("name", BODIES)
def test_the_response_is_the_servers(job, server, name):
    url, body = BODIES[name]
    expected = server.http.post(url, json=body)
    line = job.lines[name]
    assert (line["custom_id"], line["response"]["status_code"]) == (name, expected.status_code)
    assert comparable(line["response"]["body"]) == comparable(expected.json())
    if expected.is_success:
        assert "error" not in line  # by which readers tell an error
    else:
        assert line["error"] == expected.json()["error"]["message"]


def test_an_answer_has_our_fields_too(job):
    chat = job.lines["chat"]
    reply = ChatCompletion.model_validate(chat["response"]["body"])
    assert (chat["text"], chat["prompt_tokens"]) == (reply.choices[0].message.content, reply.usage.prompt_tokens)
    assert Response.model_validate(job.lines["response"]["response"]["body"]).output_text == chat["text"]
    prompts = job.lines["prompts"]
    reply = Completion.model_validate(prompts["response"]["body"])
    assert [each["text"] for each in [prompts, *prompts["other_sequences"]]] == [each.text for each in reply.choices]
    assert (len(reply.choices), prompts["completion_tokens"]) == (4, reply.usage.completion_tokens)
    assert (job.lines["scores"]["text"], job.lines["scores"]["completion_tokens"]) == ("", 0)
    assert job.lines["tool"]["response"]["body"]["choices"][0]["finish_reason"] == "tool_calls"
    assert all(job.lines[name]["reply"] == job.lines[name]["response"]["body"] for name in ("chat", "tool"))
    assert "reply" not in job.lines["choices"]
    request_ids = [line["response"]["request_id"] for line in job.lines.values() if "response" in line]
    assert len(set(request_ids)) == len(job.lines) - 2


def test_the_default_length_is_the_routes(job):
    assert job.lines["endless"]["response"]["body"]["usage"]["total_tokens"] == CONTEXT
    assert job.lines["completion"]["completion_tokens"] == 16
    assert job.lines["ours"]["completion_tokens"] == 256
    assert "15 of the answers were cut short: 15 at the limit on their length" in job.summary


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("embedding", 404, "`url` is '/v1/embeddings'"),
        ("list", 404, "`url` is ["),
        ("get", 405, "`method` is 'GET'"),
        ("text body", 400, "`body`"),
        (len(BODIES) + 14, 400, "is not JSON"),
    ],
)
def test_what_cannot_be_honoured_is_the_lines_error(job, name, status, cause):
    line = job.lines[name]
    assert cause in line["error"] and not line["retryable"]
    assert (line["response"]["status_code"], line["response"]["body"]["error"]["message"]) == (status, line["error"])
    assert line["custom_id"] == (name if isinstance(name, str) else None)


def test_looser_forms(job):
    repeated = job.lines["chat#2"]
    assert (repeated["custom_id"], repeated["response"]["body"]["object"]) == ("chat", "chat.completion")
    assert job.lines["half a pair"]["response"]["body"]["user"] == "\ud800"
    for name in "no url", *OTHER_CHAT_URLS:
        assert comparable(job.lines[name]["response"]["body"]) == comparable(repeated["response"]["body"])
    assert job.lines["notes"]["text"] == repeated["text"] and "response" not in job.lines["notes"]


@pytest.mark.slow
def test_run_batch_replaces_the_output_in_the_inputs_order_and_resumes_after_a_kill(qwen, tmp_path):
    (tmp_path / "a.tif").write_bytes(tiff_of([picture(1), picture(2)]))
    bodies = [{"prompt": f"Story {n}", "max_tokens": 100 - 3 * n, "ignore_eos": True} for n in range(30)]
    lines = [request(f"story {n}", COMPLETIONS, body) for n, body in enumerate(bodies)]
    pages = request("pages", CHAT, {"file": "a.tif", "prompt": "What?", "logprobs": True} | SHORT)
    source = write_lines(tmp_path / "in", request("bad", "/score", {}), pages, *lines)
    output = tmp_path / "out"
    output.write_text("an earlier result")
    words = [*COMMAND, "run-batch", "-i", source, "-o", output, "--model", qwen, "--device=cpu"]

    with ForkedProcess([*words, "--max-concurrent-requests=2"]) as process:
        while (
            process.poll() is None and sum(len(file.read_bytes().splitlines()) for file in tmp_path.glob("out.*")) < 4
        ):
            time.sleep(0.005)
        process.kill()
    assert output.read_text() == "an earlier result"

    result = run_forked(words)
    assert result.returncode == 0 and f"32 answers and 1 errors are in {output}," in result.stderr
    assert ", 0 of them from earlier runs" not in result.stderr
    assert [line["custom_id"] for line in records(output)] == [
        "bad",
        "pages",
        "pages",
        *(f"story {n}" for n in range(30)),
    ]
    bad, *answers = records(output)
    assert "/score" in bad["error"] and all(line["error"] is None and "reply" not in line for line in answers)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tif", "in", "out"]

    # The same ids with other bodies. Unlike `batch`, this has the API's temperature.
    write_lines(source, request("story 0", COMPLETIONS, {"prompt": "A", "n": 4, "seed": 1}))
    run_forked(words).check_returncode()
    (line,) = records(output)
    assert len({choice["text"] for choice in line["response"]["body"]["choices"]}) > 1


@pytest.mark.parametrize(
    ("source", "output", "cause"),
    [
        ("https://example.invalid/in", "out", "--input-file is a URL"),
        ("in", "https://example.invalid/out", "--output-file is a URL"),
        ("in", ".", "--output-file must be a regular file"),
        ("in", "./in", "would replace the input"),
    ],
)
def test_run_batch_refuses_files_that_it_cannot_use(tmp_path, monkeypatch, source, output, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").write_text(json.dumps(request("a", CHAT, {})))
    arguments = build_parser().parse_args(["run-batch", "-i", source, "-o", output])
    with pytest.raises(OptionError, match=cause):
        arguments.run(Options(), arguments)


def test_run_batch_leaves_nothing_behind_if_it_cannot_start(tmp_path):
    source = write_lines(tmp_path / "in", request("a", CHAT, {}))
    arguments = build_parser().parse_args(["run-batch", "-i", str(source), "-o", str(tmp_path / "out")])
    with patch.object(outcome, "logger"), pytest.raises(CheckpointError, match="has no config"):
        arguments.run(Options(str(tmp_path), device="cpu"), arguments)
    assert list(tmp_path.iterdir()) == [source]
