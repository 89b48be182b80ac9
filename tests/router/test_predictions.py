"""`prediction`, and what replies and metrics say of drafts."""

import openai
import pytest

from tests.support.servers import serving

MESSAGES = [{"role": "user", "content": "Hi"}]
# A twin's random bytes would be no text, and so could not be predicted.
SETTINGS = {"model": "any", "seed": 1, "max_tokens": 50, "extra_body": {"guided_regex": "[a-z]{99}"}}


def chat(server, prediction=None, **more):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any")
    if prediction:
        more["prediction"] = {"type": "content", "content": prediction}
    return client.chat.completions.create(messages=MESSAGES, **SETTINGS, **more)


def counts(usage):
    details = usage.completion_tokens_details
    return details.accepted_prediction_tokens, details.rejected_prediction_tokens


def test_usage_and_metrics_count_what_became_of_a_prediction(server):
    def totals():
        return [
            server.metric('trifocal_accepted_draft_tokens_total{source="prediction"}'),
            server.metric('trifocal_rejected_draft_tokens_total{source="prediction"}'),
        ]

    plain = chat(server)
    text = plain.choices[0].message.content
    assert counts(plain.usage) == (0, 0)

    before = totals()
    skipped_before = server.metric("tgi_request_skipped_tokens_sum")
    edited = chat(server, text[:30] + "#####" + text[35:])
    accepted, rejected = counts(edited.usage)
    assert edited.choices == plain.choices and edited.usage.completion_tokens == 50
    assert accepted > 20 and rejected > 0
    assert totals() == [before[0] + accepted, before[1] + rejected]
    assert server.metric("tgi_request_skipped_tokens_sum") >= skipped_before + accepted

    in_parts = [{"type": "text", "text": text[:30]}, {"type": "text", "text": "#####" + text[35:]}]
    *chunks, last = chat(server, in_parts, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert counts(last.usage) == (accepted, rejected)


@pytest.mark.parametrize("prediction", ["text", {"type": "audio", "content": "a"}, {"content": 1}], ids=str)
def test_a_prediction_of_another_shape_is_refused_by_name(server, prediction):
    response = server.http.post("/v1/chat/completions", json={"messages": MESSAGES, "prediction": prediction})
    assert response.status_code in (400, 422) and "prediction" in response.text


def test_a_huge_prediction_is_taken_as_far_as_it_is_searched(server):
    text = chat(server).choices[0].message.content
    assert counts(chat(server, text + "é" * 5_000_000).usage)[0] > 30


def test_predictions_need_no_grammars(qwen):
    body = {"prompt": "Hi", "seed": 1, "max_tokens": 50, "allowed_token_ids": list(range(70, 90))}
    with serving(qwen, "--disable-grammar-support", "--speculate=2", forked=True) as server:
        text = server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
        steps = server.shard_health().steps
        reply = server.http.post("/v1/completions", json=body | {"prediction": {"content": text}}).json()
        steps = server.shard_health().steps - steps
    assert reply["choices"][0]["text"] == text
    assert 50 / 3 <= steps < 25
