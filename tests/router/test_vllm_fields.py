"""What vLLM's fields and OpenAI's rarer ones do to an answer, through OpenAI's own client, on the Qwen2-VL twin."""

import json

import openai
import pytest
import torch

from tests.support.engines import chat
from tests.support.oracle import Oracle
from tests.support.pictures import data_uri, picture
from tests.support.videos import video_file
from trifocal_router.request import RawPrompt

IMAGE = picture(11, 250, 200)
NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
ONE_FLAG = NO_ARGUMENTS | {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's completions


def image_part(image=IMAGE, **fields):
    return {"type": "image_url", "image_url": {"url": data_uri(image)}, **fields}


PARTS = [image_part(), {"type": "text", "text": "What is it?"}]


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def oracle(qwen):
    return Oracle(qwen)


@pytest.fixture(scope="module")
def ask(client):
    def ask(content=PARTS, stream=False, **fields):
        fields = {"max_tokens": 16, "temperature": 0, "return_token_ids": True} | fields
        messages = [{"role": "user", "content": content}]
        return client.chat.completions.create(model="", messages=messages, stream=stream, extra_body=fields)

    return ask


def generated_by(oracle, **settings):
    inputs = oracle.inputs(chat(IMAGE, "What is it?"))
    output = oracle.model.generate(**inputs, max_new_tokens=16, do_sample=False, **settings)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("beams", [1, 3])
def test_allowed_token_ids_give_the_answer_of_transformers(ask, oracle, beams):
    allowed = list(range(40, 60))
    expected = generated_by(oracle, num_beams=beams, prefix_allowed_tokens_fn=lambda *_: allowed)
    reply = ask(allowed_token_ids=allowed, use_beam_search=beams > 1, best_of=beams)
    assert reply.choices[0].token_ids == expected


@pytest.mark.parametrize("beams", [1, 3])
def test_bad_words_give_the_answer_of_transformers(ask, oracle, beams):
    letters = oracle.tokenizer.convert_tokens_to_ids(list("qxzj"))  # no two of which merge
    fields = {"allowed_token_ids": letters, "use_beam_search": beams > 1, "best_of": beams}
    free = ask(**fields).choices[0].message.content
    words = [free[1:3], free[4:7]]
    expected = generated_by(
        oracle,
        num_beams=beams,
        prefix_allowed_tokens_fn=lambda *_: letters,
        bad_words_ids=[oracle.tokenizer.encode(word) for word in words],
    )
    (choice,) = ask(bad_words=words, **fields).choices
    assert choice.token_ids == expected and not any(word in choice.message.content for word in words)


def test_a_bad_word_is_banned_with_and_without_its_space(ask, oracle):
    forms = [oracle.tokenizer.encode(form) for form in ("the", " the")]
    assert forms[0][-1] != forms[1][-1]
    for (*_, last), banned in (forms[1], "the"), (forms[1], " the"):
        assert last in ask(logit_bias={last: 100}).choices[0].token_ids
        assert last not in ask(logit_bias={last: 100}, bad_words=[banned]).choices[0].token_ids


@pytest.mark.parametrize(
    "fields",
    [
        {"bad_words": ["qq"]},
        {"bad_words": ["qq"], "temperature": 1, "top_p": 0.5},
        {"bad_words": ["qq"], "use_beam_search": True, "n": 2},
        {"response_format": {"type": "regex", "value": "qx"}},
    ],
    ids=str,
)
def test_a_request_that_rules_out_every_token_is_refused(ask, oracle, fields):
    with pytest.raises(openai.BadRequestError, match="`allowed_token_ids` and `bad_words` rule out every token"):
        ask(allowed_token_ids=oracle.tokenizer.encode("q"), **fields)


def test_a_top_p_of_0_is_greedy(ask):
    assert ask(top_p=0, temperature=1.5).choices[0].token_ids == ask().choices[0].token_ids


def test_truncation_keeps_the_prompts_end(ask, client, oracle):
    whole = ask().prompt_token_ids
    assert ask(truncate_prompt_tokens=10**6).prompt_token_ids == whole
    cut = ask(truncate_prompt_tokens=9)
    expected = oracle.greedy(RawPrompt(oracle.tokenizer.decode(whole[-9:])), 16)
    assert (cut.prompt_token_ids, cut.choices[0].token_ids, cut.image_sizes) == (*expected[:2], [None])
    assert ask("q" * 50_000, truncate_prompt_tokens=-1).usage.prompt_tokens == 4096 - 16

    fields = {"truncate_prompt_tokens": 2}
    echoed = client.completions.create(model="", prompt=[5, 6, 7], echo=True, max_tokens=0, extra_body=fields)
    assert echoed.choices[0].text == oracle.tokenizer.decode([6, 7])


def test_an_evaluation_harness_can_score_a_prompt(client, oracle):
    ids = oracle.tokenizer.encode("The user and the assistant tell a long story. " * 4)
    with torch.no_grad():
        logprobs = oracle.model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    fields = {"return_tokens_as_token_ids": True, "prompt_logprobs": 1}
    settings = {"model": "", "prompt": ids, "echo": True, "logprobs": 3, "max_tokens": 0, "extra_body": fields}
    reply = client.completions.create(**settings)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == (oracle.tokenizer.decode(ids), "length")
    assert (reply.usage.completion_tokens, len(choice.logprobs.tokens)) == (0, len(ids))
    places = zip(ids[1:], logprobs, choice.logprobs.top_logprobs[1:], reply.prompt_logprobs[1:], strict=True)
    for own_id, expected, top, scored in places:
        top_ids = expected.topk(3).indices.tolist()
        assert top == pytest.approx({f"token_id:{id_}": expected[id_].item() for id_ in [*top_ids, own_id]}, abs=1e-3)
        assert set(map(int, scored)) == {own_id, top_ids[0]}
    (chunk,) = client.completions.create(**settings, stream=True)
    assert chunk.choices == reply.choices


def test_echoed_offsets_count_characters_that_take_several_tokens_once(client):
    (choice,) = client.completions.create(model="", prompt="é日x", echo=True, logprobs=0, max_tokens=1).choices
    assert choice.logprobs.text_offset == [0, 0, 1, 1, 1, 2, 3]


def test_chunks_have_a_null_usage_or_a_running_one(server):
    def usages(**options):
        body = {"prompt": "Hi", "max_tokens": 3, "ignore_eos": True, "stream": True, "stream_options": options}
        chunks = server.events("/v1/completions", body)[:-1]
        return [
            chunk.get("usage", "none") and chunk.get("usage", {}).get("completion_tokens", "none") for chunk in chunks
        ]

    assert usages() == ["none"] * 3
    assert usages(include_usage=True) == [None, None, None, 3]
    assert usages(include_usage=True, continuous_usage_stats=True) == [1, 2, 3, 3]


def test_the_stop_string_can_be_kept(ask):
    text = ask(allowed_token_ids=list(range(64, 90))).choices[0].message.content
    fields = {"allowed_token_ids": list(range(64, 90)), "stop": text[:3], "include_stop_str_in_output": True}
    assert ask(**fields).choices[0].message.content == text[:3]


def test_the_older_functions_get_a_function_call(ask):
    functions = [{"name": "wait", "parameters": NO_ARGUMENTS}, {"name": "switch", "parameters": ONE_FLAG}]
    fields = {"functions": functions, "function_call": {"name": "switch"}, "max_tokens": 300}
    (choice,) = ask(**fields).choices
    call = choice.message.function_call
    assert (choice.finish_reason, choice.message.tool_calls, call.name) == ("function_call", None, "switch")
    assert json.loads(call.arguments).keys() == {"on"}
    pieces = [piece for chunk in ask(stream=True, **fields) if (piece := chunk.choices[0].delta.function_call)]
    assert (pieces[0].name, "".join(piece.arguments for piece in pieces)) == ("switch", call.arguments)


def test_tgis_name_for_a_schema_and_allowed_tools(ask):
    tools = [{"type": "function", "function": {"name": name, "arguments": ONE_FLAG}} for name in ("a", "b", "c")]
    for name in "a", "c":
        allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": name}}]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        reply = ask(tools=tools, tool_choice=choice, parallel_tool_calls=False, max_tokens=300)
        (call,) = reply.choices[0].message.tool_calls
        assert call.function.name == name and json.loads(call.function.arguments).keys() == {"on"}


@pytest.mark.parametrize("limits", [{}, {"min_pixels": 200_000}, {"min_pixels": 10_000, "max_pixels": 20_000}], ids=str)
def test_an_image_is_seen_at_the_size_of_transformers_and_the_reply_says_so(ask, server, qwen, limits):
    size = {"shortest_edge": limits.get("min_pixels", 3136), "longest_edge": limits.get("max_pixels", 500_000)}
    oracle = Oracle(qwen, size=size)
    _, rows, columns = oracle.inputs(chat(IMAGE))["image_grid_thw"][0].tolist()
    sizes = [{"width": 14 * columns, "height": 14 * rows}]
    reply = ask(mm_processor_kwargs=limits)
    assert (reply.image_sizes, reply.choices[0].token_ids) == (sizes, generated_by(oracle))
    assert ask([image_part(**limits)], max_tokens=1).image_sizes == sizes
    assert next(iter(ask(stream=True, max_tokens=1, **limits))).image_sizes == sizes
    body = {"inputs": f"![]({data_uri(IMAGE)})", "parameters": {"max_new_tokens": 1, "details": True} | limits}
    assert server.http.post("/generate", json=body).json()["details"]["image_sizes"] == sizes
    assert server.events("/generate_stream", body)[-1]["details"]["image_sizes"] == sizes


def test_each_field_for_a_videos_frames_takes_effect(ask):
    content = [{"type": "video_url", "video_url": {"url": data_uri(video_file(40, fps=10))}}]

    def frames(**fields):
        reply = ask(content, max_tokens=1, **fields)
        (size,) = reply.video_sizes
        return 2 * reply.usage.prompt_tokens_details.image_tokens * 28**2 // (size["width"] * size["height"])

    assert frames() == frames(media_io_kwargs={"video": {"num_frames": -1}}) == 8
    for settings, expected in (
        ({"fps": 4}, 16),
        ({"max_frames": 6}, 6),
        ({"min_frames": 12}, 12),
        ({"num_frames": 2}, 2),
    ):
        assert frames(mm_processor_kwargs=settings) == frames(media_io_kwargs={"video": settings}) == expected
    assert frames(mm_processor_kwargs={"fps": [3]}) == 12
    assert frames(media_io_kwargs={"video": {"fps": 4, "num_frames": 10}}) == 10


def test_requests_with_different_salts_share_no_cache(ask, server):
    content = [image_part(picture(1414, 250, 200)), {"type": "text", "text": "Whose is it?"}]

    def work(content, salt):
        """Return the answer, the tokens that were cached, and whether the image was resized and encoded."""
        counts = [
            server.metric('trifocal_pixel_cache_lookups_total{result="miss"}'),
            server.shard_health().images_encoded,
        ]
        reply = ask(content, cache_salt=salt, logprobs=True)
        after = [
            server.metric('trifocal_pixel_cache_lookups_total{result="miss"}'),
            server.shard_health().images_encoded,
        ]
        done = [now - before for before, now in zip(counts, after, strict=True)]
        return reply.choices, reply.usage.prompt_tokens_details.cached_tokens > 0, *done

    answer, *_ = work(content, None)
    for salt in "a", "b":
        assert work(content, salt) == (answer, False, 1, 1)
        assert work(content, salt) == (answer, True, 0, 0)
    text = "Text alone fills a page too. " * 9
    assert [work(text, salt)[1] for salt in (None, "a", "b", "a", None)] == [False, False, False, True, True]
