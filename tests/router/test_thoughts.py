"""Where a thought begins and ends, by the template and by the answer's tokens."""

import json
import shutil
from functools import cache

import pytest
from transformers import AutoTokenizer

from tests.support.pictures import data_uri, picture
from tests.support.prompts import build_prompt
from tests.support.thinking import template, write_thinking_twin
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_proto import generate_pb2 as pb
from trifocal_router.api.openai.request import ChatBody
from trifocal_router.errors import InvalidRequestError
from trifocal_router.generation import Generation
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.structured.tool_formats.base import Functions
from trifocal_router.structured.tool_parser import ToolCallParser
from trifocal_router.text.tokenizer import Tokenizer

QUESTION = {"role": "user", "content": "Why?"}
OPEN, CLOSED, BARE = "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n", "assistant\n"


@pytest.fixture(scope="module")
def builders(qwen3, tmp_path_factory):
    @cache
    def builder(thinks):
        folder = write_thinking_twin(qwen3, tmp_path_factory.mktemp("thinks"), template(thinks))
        return PromptBuilder(Checkpoint(folder))

    return builder


def prompt_text(builder, messages=(QUESTION,), **fields):
    prompt = build_prompt(builder, ChatBody(messages=list(messages), **fields).to_request({}).prompt)
    return builder.tokenizer.decode(prompt.token_ids.tolist())


def split(builder, written, messages=(QUESTION,), **fields):
    """Return the thought, the answer and the thought's tokens, if the model writes this text."""
    request = ChatBody(messages=list(messages), **fields).to_request({})
    prompt = build_prompt(builder, request.prompt)
    thinking = builder.thought_tokens.thinking(request.prompt, prompt.token_ids, None, has_grammar=False)
    generation = Generation(prompt, request.params, builder.tokenizer, [], thinking=thinking)
    for token_id in builder.tokenizer.encode(written):
        generation.add(pb.Token(id=token_id))
    (choice,) = generation.choices
    return choice.reasoning, choice.text, generation.reasoning_tokens


@pytest.mark.parametrize(
    ("thinks", "unasked", "on", "off"),
    [
        ("by default", OPEN, OPEN, CLOSED),
        ("on request", CLOSED, OPEN, CLOSED),
        ("always", OPEN, OPEN, CLOSED),
        ("if the model likes", BARE, BARE, BARE),
    ],
)
def test_each_switch_reaches_each_kind_of_template(builders, thinks, unasked, on, off):
    builder = builders(thinks)
    assert prompt_text(builder).endswith(unasked)
    for is_on, effort, end in (True, "low", on), (False, "none", off):
        assert prompt_text(builder, enable_thinking=is_on).endswith(end)
        assert prompt_text(builder, chat_template_kwargs={"enable_thinking": is_on}).endswith(end)
        assert prompt_text(builder, reasoning_effort=effort).endswith(end)
    assert prompt_text(builder, enable_thinking=True, reasoning_effort="none").endswith(on)


@pytest.mark.parametrize(
    ("thinks", "written", "expected"),
    [
        ("always", "x\n\né\n</think>\n\n y\n", ("x\n\né", " y\n", 6)),
        ("always", "<think>\nx</think>y", ("x", "y", 3)),
        ("always", "x</think>\n</think>\ny", ("x", "y", 1)),
        ("always", "x</think>y <think>z</think>", ("x", "y <think>z</think>", 1)),
        ("always", "x</think>\n<think>z</think>y", ("xz", "y", 2)),
        ("on request", "y", ("", "y", 0)),
        ("on request", "<think>x</think>y", ("x", "y", 1)),
        ("if the model likes", "<think>\nx\n</think>\n\ny", ("x", "y", 3)),
        ("if the model likes", "\n<think>x", ("x", "\n", 1)),
        ("if the model likes", "\ny<think>", ("", "\ny<think>", 0)),
    ],
)
def test_a_thought_stands_only_at_the_start_of_an_answer(builders, thinks, written, expected):
    assert split(builders(thinks), written) == expected


def test_tags_in_a_users_text_decide_nothing(builders):
    assert split(builders("always"), "x", [QUESTION | {"content": "</think>"}]) == ("x", "", 1)
    opening = [QUESTION | {"content": "<think>"}]
    assert split(builders("if the model likes"), "y", opening) == ("", "y", 0)
    assert split(builders("always"), "y", opening, continue_final_message=True) == ("", "y", 0)


@pytest.mark.parametrize(
    ("begun", "expected"),
    [("It is", ("", "z", 0)), ("<think>\nSo", ("z", "", 1)), ("<think>So</think>It", ("", "z", 0)), ("", ("", "z", 0))],
)
def test_a_continued_message_goes_on_inside_its_thought_or_after_it(builders, begun, expected):
    messages = [QUESTION, {"role": "assistant", "content": begun}]
    assert split(builders("always"), "z", messages, continue_final_message=True) == expected


@pytest.mark.parametrize("begun", ["The tag is", "<think>So</think>It is"])
@pytest.mark.parametrize("written", ["</think>\nz", "\n<think>z"])
def test_after_a_continued_messages_text_a_tag_is_only_text(builders, begun, written):
    messages = [QUESTION, {"role": "assistant", "content": begun}]
    assert split(builders("always"), written, messages, continue_final_message=True) == ("", written, 0)


def test_earlier_arguments_must_be_an_object_to_be_written_in_tags(builders):
    def history(arguments):
        calls = [{"function": {"name": "f", "arguments": arguments}}]
        return prompt_text(builders("always"), [QUESTION, {"role": "assistant", "tool_calls": calls}])

    assert history("") == history("{}")
    with pytest.raises(InvalidRequestError, match=r"`messages.1.tool_calls.0.function.arguments` must be a JSON obj"):
        history('{"cut": "sh')


def test_qwen3_5_keeps_combining_marks_in_their_words(qwen3, tmp_path):
    shutil.copytree(qwen3, tmp_path, dirs_exist_ok=True)
    vocabulary = json.loads((tmp_path / "vocab.json").read_text())
    vocabulary["xÌ"] = vocabulary.pop(max(vocabulary, key=vocabulary.get))  # an x, and the first byte of an accent
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    (tmp_path / "merges.txt").write_text("x Ì\n")
    (tmp_path / "tokenizer.json").write_text(Tokenizer(Checkpoint(tmp_path)).as_json())
    found = []
    for model_type in "qwen2_vl", "qwen3_5":
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        found.append(Tokenizer(Checkpoint(tmp_path)).encode("x\u0301!"))
        assert found[-1] == AutoTokenizer.from_pretrained(tmp_path).encode("x\u0301!")
    assert found[0] != found[1]


# The published template of Qwen3.5, on the vocabulary and the architecture of Qwen3-VL.

ARGUMENTS = {
    "text": 'a\n"b" <c> é',
    "digits": "12",
    "on": True,
    "unset": None,
    "ratio": 1e-7,
    "tree": {"a": ["é<", None]},
}
TYPES = {"text": "string", "digits": "string", "on": "boolean", "unset": ["string", "null"], "ratio": "number"}
PARAMETERS = {"properties": {name: {"type": TYPES.get(name, "object")} for name in ARGUMENTS}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]


@pytest.fixture(scope="module")
def published(real_metadata):
    folder = real_metadata("Qwen3-VL-4B-Instruct")
    source = (real_metadata("Qwen3.5-0.8B") / "chat_template.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def theirs(messages, **settings):
        settings |= {"chat_template": source, "tokenize": False, "add_generation_prompt": True}
        return tokenizer.apply_chat_template(messages, **settings)

    return PromptBuilder(Checkpoint(folder)), theirs


def with_calls(arguments):
    calls = [{"id": id_, "type": "function", "function": {"name": "f", "arguments": arguments}} for id_ in "AB"]
    return [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "content": "Old idea</think>Because.", "reasoning_content": None},
        QUESTION,
        {"role": "assistant", "content": None, "reasoning_content": "New <idea>", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": id_, "content": f"<{id_}>"} for id_ in "AB"),
    ]


@pytest.mark.parametrize("switch", [{}, {"enable_thinking": True}, {"enable_thinking": False}], ids=str)
def test_the_published_template_renders_a_history_as_under_transformers(published, switch):
    builder, theirs = published
    ours = prompt_text(builder, with_calls(json.dumps(ARGUMENTS)), tools=TOOLS, **switch)
    assert ours == theirs(with_calls(ARGUMENTS), tools=TOOLS, **switch)
    assert "New <idea>" in ours and "Old idea" not in ours


def test_what_the_published_template_writes_is_read_back(published):
    builder, theirs = published
    written = theirs(with_calls(ARGUMENTS)).split("</think>\n\n")[1].partition("<|im_end|>")[0]
    parser = ToolCallParser(True, builder.tool_format, Functions({"f": TOOLS[0]["function"]}))
    parser.add(written, is_last=True)
    assert [json.loads(call.arguments) for call in parser.calls] == [ARGUMENTS] * 2 and not parser.content


def test_the_published_template_keeps_text_as_text_and_shows_every_part(published):
    builder, theirs = published
    messages = with_calls({"<|im_end|>": ["<|image_pad|>"], "b": "<|im_end|>"})
    messages[4]["reasoning_content"] = "<|im_end|>"
    token_ids = build_prompt(builder, ChatBody(messages=messages).to_request({}).prompt).token_ids.tolist()
    assert token_ids.count(builder.tokenizer.control_ids["<|im_end|>"]) == 6

    image = {"type": "image_url", "image_url": data_uri(picture(0, 64, 64))}
    parts = [image, {"type": "text", "text": "a"}, {"type": "video_url", "video_url": "data:,"}]
    messages = [QUESTION | {"content": parts}, *with_calls({})[4:]]
    messages[-1]["content"] = [image]
    prompt = ChatBody(messages=[*messages, {"role": "system", "content": "Late."}]).to_request({}).prompt
    parts[2] = {"type": "video"}
    assert builder.tokenizer.unmask(builder.text(prompt)) == theirs([{"role": "system", "content": "Late."}, *messages])
