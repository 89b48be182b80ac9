"""The chat route, through OpenAI's own client, against the Qwen2-VL twin."""

import httpx
import openai
import pydantic
import pytest

from tests.support.engines import chat
from tests.support.oracle import Oracle
from tests.support.pictures import data_uri, picture
from trifocal_router.api.app import create_app
from trifocal_router.api.openai.request import CompletionBody
from trifocal_router.options import Options
from trifocal_router.request import RawPrompt
from trifocal_router.telemetry import metrics

IMAGE = picture(7, 250, 200)
PARTS = [{"type": "image_url", "image_url": {"url": data_uri(IMAGE)}}, {"type": "text", "text": "What is it?"}]


@pytest.fixture(scope="module")
def ask(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)

    def ask(content=PARTS, stream=False, **settings):
        messages, model = [{"role": "user", "content": content}], client.models.list().data[0].id
        return client.chat.completions.create(
            model=model, messages=messages, stream=stream, extra_body={"max_tokens": 16} | settings
        )

    return ask


def test_a_reply_matches_transformers(ask, qwen):
    prompt_ids, ids, logprobs = Oracle(qwen).greedy(chat(IMAGE, "What is it?"), 16)
    reply = ask(temperature=0, logprobs=True, top_logprobs=2, return_token_ids=True)
    (choice,) = reply.choices
    assert (reply.prompt_token_ids, choice.token_ids, choice.finish_reason) == (prompt_ids, ids, "length")
    assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(logprobs, abs=1e-3)
    assert all(len(e.top_logprobs) == 2 and e.top_logprobs[0].bytes == e.bytes for e in choice.logprobs.content)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(prompt_ids), len(prompt_ids) + 16)
    assert ask(max_tokens=1).usage.prompt_tokens_details.cached_tokens == (len(prompt_ids) - 1) // 32 * 32


@pytest.mark.parametrize("settings", [{}, {"n": 3}, {"n": 2, "use_beam_search": True}], ids=str)
def test_the_stream_is_the_reply_in_pieces(ask, settings):
    whole = ask(seed=3, **settings)
    *chunks, last = ask(stream=True, seed=3, stream_options={"include_usage": True}, **settings)
    assert last.choices == [] and last.usage.completion_tokens == whole.usage.completion_tokens
    assert len({choice.message.content for choice in whole.choices}) == settings.get("n", 1)
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert pieces[0].delta.role == "assistant"
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]


def test_a_stop_string_is_left_out(ask):
    text = ask(seed=1, max_tokens=40).choices[0].message.content
    stop = text[12:16]
    (choice,) = ask(seed=1, max_tokens=40, stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (text[: text.index(stop)], "stop")
    streamed = "".join(chunk.choices[0].delta.content for chunk in ask(stream=True, seed=1, max_tokens=40, stop=[stop]))
    assert streamed == choice.message.content


def test_when_generation_may_end(ask, qwen):
    eos = Oracle(qwen).tokenizer.eos_token_id

    def ending(**settings):
        reply = ask("Hi", seed=0, **{"logit_bias": {eos: 100}} | settings)
        return reply.usage.completion_tokens, reply.choices[0].finish_reason

    assert ending() == (1, "stop")
    assert ending(ignore_eos=True) == (16, "length")
    assert ending(ignore_eos=True, max_completion_tokens=3) == (3, "length")
    assert ending(min_tokens=5) == (6, "stop")
    assert ending(logit_bias={40: 100}, stop_token_ids=[40]) == (1, "stop")


def test_grounding_tokens_can_be_kept(ask, qwen):
    settings = {"max_tokens": 2, "logit_bias": {Oracle(qwen).tokenizer.convert_tokens_to_ids("<|box_start|>"): 100}}
    assert ask(**settings).choices[0].message.content == ""
    assert ask(**settings, skip_special_tokens=False).choices[0].message.content == "<|box_start|>" * 2


def test_choices_share_one_prefill_and_best_of_keeps_the_likeliest(ask, server):
    computed = server.shard_health().prompt_tokens_computed
    reply = ask("A new prompt", seed=4, n=5, logprobs=True, ignore_eos=True)
    assert server.shard_health().prompt_tokens_computed - computed == reply.usage.prompt_tokens
    ranked = sorted(reply.choices, key=lambda choice: -sum(entry.logprob for entry in choice.logprobs.content))
    best = ask("A new prompt", seed=4, n=2, best_of=5, ignore_eos=True)
    assert [choice.message for choice in best.choices] == [choice.message for choice in ranked[:2]]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"temperature": -1}, "`temperature` must be a number of at least 0"),
        ({"max_tokens": 0}, "`max_tokens`"),
        ({"max_tokens": 10**30}, "exceed the limit of 4096"),
        ({"logit_bias": {"999999": 1}}, "token id 999999, outside the vocabulary"),
        ({"stop_token_ids": [-1]}, "`stop_token_ids` must be an integer of at least 0"),
        ({"use_beam_search": True, "n": 0}, "`n` must be from 1 to 32 beams"),
        ({"use_beam_search": True, "n": 33}, "`n` must be from 1 to 32 beams"),
        ({"messages": []}, "`messages`"),
        ({"content": [{"type": "input_audio"}]}, "input_audio"),
        ({"content": [{"type": "image_url", "image_url": {"url": data_uri(b"x")}}]}, "invalid image"),
        ({"response_format": {"type": "yaml"}}, "`response_format`"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_a_400_that_names_the_cause(ask, settings, cause, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(stream=stream, **settings)
    assert cause in refusal.value.body["message"]


def test_detail_and_max_pixels_lower_the_image_tokens_in_usage(ask):
    def image_tokens(detail=None, **settings):
        content = [{"type": "image_url", "image_url": {"url": data_uri(picture(0, 840, 560)), "detail": detail}}]
        return ask(content, max_tokens=1, **settings).usage.prompt_tokens_details.image_tokens

    assert (image_tokens(), image_tokens("high"), image_tokens("low")) == (600, 600, 22 * 14)
    assert image_tokens(max_pixels=84 * 56) == image_tokens(mm_processor_kwargs={"max_pixels": 84 * 56}) == 6
    assert image_tokens(max_pixels=10**9) == 600


def test_an_answer_can_go_on_from_the_last_message(ask, qwen):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "The user"}]
    ids = ask(messages=messages, continue_final_message=True, return_token_ids=True).prompt_token_ids
    assert Oracle(qwen).tokenizer.decode(ids).endswith("<|im_start|>assistant\nThe user")


def test_a_long_bad_list_gives_one_error(server):
    for body in (
        {"prompt": [1.5] * 1000},
        {"prompt": "a", "stop": [1] * 1000, "logit_bias": dict.fromkeys("abcdefghijkl", 1)},
    ):
        with pytest.raises(pydantic.ValidationError) as refusal:
            CompletionBody.model_validate(body)
        assert refusal.value.error_count() < 6
    assert server.http.post("/v1/completions", json={"prompt": [1] * 600_000}).status_code == 413


def test_completions(server, qwen):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    oracle, prompts = Oracle(qwen), ["Tell a story.", f"![]({data_uri(IMAGE)})What?"]
    raw = [RawPrompt(prompts[0]), RawPrompt("<|vision_start|><|image_pad|><|vision_end|>What?", [IMAGE])]
    settings = {"model": "any", "temperature": 0, "logprobs": 2, "n": 2}
    whole = client.completions.create(prompt=prompts, **settings)
    chunks = [chunk.choices[0] for chunk in client.completions.create(prompt=prompts, stream=True, **settings)]
    for choice in whole.choices:
        assert choice.logprobs.token_logprobs == pytest.approx(oracle.greedy(raw[choice.index // 2], 16)[2], abs=1e-3)
        assert "".join(chunk.text for chunk in chunks if chunk.index == choice.index) == choice.text
    assert (len(whole.choices), whole.usage.completion_tokens) == (4, 64)

    scored = client.completions.create(prompt=prompts, extra_body={"prompt_logprobs": 0}, **settings).choices[2]
    logprobs = [token["logprob"] for entry in scored.prompt_logprobs[1:] for token in entry.values()]
    assert logprobs == pytest.approx(oracle.score(raw[1]), abs=1e-3)

    echoed = client.completions.create(prompt=oracle.tokenizer.encode(prompts[0]), echo=True, **settings).choices[0]
    assert echoed.text == prompts[0] + whole.choices[0].text
    assert echoed.logprobs.token_logprobs[:-16] == pytest.approx([None, *oracle.score(raw[0])], abs=1e-3)
    assert echoed.logprobs.top_logprobs[0] is None and all(echoed.logprobs.top_logprobs[1:])
    for wrong, cause in (
        ({"suffix": "a"}, "`suffix`"),
        ({"prompt": ["a"] * 33}, "batch-size"),
        ({"prompt": [-1]}, "id -1"),
        ({"logprobs": 21}, "`logprobs`"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            client.completions.create(**{"model": "any", "prompt": "a"} | wrong)
    assert server.pages_in_use() == 0


async def test_a_bug_is_an_error_object_and_is_counted_as_a_failure():
    def failures():
        return metrics.REGISTRY.get_sample_value("tgi_request_failure", {"err": "generation"})

    app, before = create_app(Options()), failures()
    app.state.engine = object()  # which lacks whatever a route asks of it
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app, raise_app_exceptions=False)) as client:
        response = await client.post("http://app/v1/chat/completions", json={})
    assert response.status_code == 500 and "unexpected AttributeError" in response.json()["error"]["message"]
    assert failures() == before + 1
