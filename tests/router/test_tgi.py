"""TGI's routes, over HTTP, against the Qwen2-VL twin."""

import asyncio
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import httpx
import pytest

from tests.support.oracle import Oracle
from tests.support.pictures import data_uri, picture
from tests.support.servers import serving
from trifocal_router.request import RawPrompt

QUESTION = "What is in the picture?\n\n"
MARKER = "<|vision_start|><|image_pad|><|vision_end|>"


def body(inputs=QUESTION, **parameters):
    return {"inputs": inputs, "parameters": {"max_new_tokens": 12} | parameters}


def generate(server, *args, **parameters):
    return server.http.post("/generate", json=body(*args, **parameters)).raise_for_status().json()


def long_stream(server, tokens=4000):
    """The chat route can ignore the end token, and so keep a row running."""
    request = {
        "messages": [{"role": "user", "content": "Go"}],
        "max_tokens": tokens,
        "ignore_eos": True,
        "stream": True,
    }
    return server.stream("/v1/chat/completions", request | {"temperature": 0})


def generated_tokens(server):
    return int(server.metric("trifocal_generated_tokens_total"))


@pytest.mark.parametrize("with_images", [False, True])
def test_a_second_stream_joins_the_first(server, with_images):
    images = [f"![]({data_uri(picture(seed, *size))})" * with_images for seed, size in [(1, (150, 60)), (2, (60, 200))]]
    bodies = [body(image + QUESTION, max_new_tokens=100, seed=42, do_sample=True) for image in images]
    alone = [server.events("/generate_stream", each) for each in bodies]
    assert len(alone[0]) > 50

    for _ in range(20):  # the twin is so quick that on a busy machine the first can end before the second arrives
        merges = server.shard_health().merges
        with server.stream("/generate_stream", bodies[0]) as first:
            opening = next(first)
            second = server.events("/generate_stream", bodies[1])
            assert [[opening, *first], second] == alone
        if server.shard_health().merges > merges:
            return
    pytest.fail("no Concatenate call merged the two")


def test_generate_with_details_matches_transformers(server, qwen):
    images, oracle = [picture(1), picture(2, 60, 150)], Oracle(qwen)
    inputs = f"![]({data_uri(images[0])}) and ![]({data_uri(images[1])}) ![alt](text)"
    prompt = RawPrompt(f"{MARKER} and {MARKER} ![alt](text)", images)
    prompt_ids, ids, logprobs = oracle.greedy(prompt, 12)
    details = generate(server, inputs, decoder_input_details=True, top_n_tokens=2)["details"]
    assert [token["id"] for token in details["tokens"]] == ids == [top[0]["id"] for top in details["top_tokens"]]
    assert [token["logprob"] for token in details["tokens"]] == pytest.approx(logprobs, abs=1e-3)
    assert [token["id"] for token in details["prefill"]] == prompt_ids
    assert [token["logprob"] for token in details["prefill"]] == pytest.approx([None, *oracle.score(prompt)], abs=1e-3)
    assert (details["finish_reason"], details["generated_tokens"], details["seed"]) == ("length", 12, None)


def test_the_stream_is_the_reply_in_pieces(server):
    whole = generate(server, details=True, do_sample=True, seed=5)
    *earlier, last = events = server.events("/generate_stream", body(details=True, do_sample=True, seed=5))
    assert [event["index"] for event in events] == list(range(1, 13))
    assert [event["token"] for event in events] == whole["details"]["tokens"]
    assert all(event["generated_text"] is None and event["details"] is None for event in earlier)
    assert last["generated_text"] == whole["generated_text"]
    assert last["details"].keys() == {"finish_reason", "generated_tokens", "seed", "input_length"}
    assert generate(server, do_sample=True, seed=5, return_full_text=True) == {
        "generated_text": QUESTION + whole["generated_text"]
    }


def test_a_stop_string_stays_in_the_text(server):
    text = generate(server, do_sample=True, seed=1, max_new_tokens=40)["generated_text"]
    stop = text[10:13]
    reply = generate(server, do_sample=True, seed=1, max_new_tokens=40, stop=[stop], details=True)
    assert reply["generated_text"] == text[: text.index(stop) + 3]
    assert reply["details"]["finish_reason"] == "stop_sequence"


def test_the_end_token_is_listed_but_not_in_the_text(server):
    reply = generate(server, do_sample=True, seed=1, max_new_tokens=None, details=True)
    assert reply["details"]["finish_reason"] == "eos_token"
    assert reply["details"]["tokens"][-1].items() >= {"text": "<|im_end|>", "special": True}.items()
    assert "<|im_end|>" not in reply["generated_text"]


def test_a_stop_string_may_spell_a_control_token(server):
    tokens = generate(server, do_sample=True, seed=1, max_new_tokens=None, details=True)["details"]["tokens"]
    index = next(index for index, token in enumerate(tokens[:-1]) if token["special"])
    details = generate(server, do_sample=True, seed=1, max_new_tokens=None, details=True, stop=[tokens[index]["text"]])[
        "details"
    ]
    assert (details["generated_tokens"], details["finish_reason"]) == (index + 1, "stop_sequence")


def test_headers(server):
    headers = server.http.post("/generate", json=body("1234")).headers
    assert [headers[f"x-{name}"] for name in ("compute-characters", "prompt-tokens", "generated-tokens")] == [
        "4",
        "4",
        "12",
    ]
    total, *parts = (int(headers[f"x-{name}-time"]) for name in ("total", "validation", "queue", "inference"))
    assert min(parts) >= 0 and 0 <= total - sum(parts) <= 3


def test_no_parameters_means_sampling_and_a_seed_alone_does_not(server):
    assert generate(server, seed=1) == generate(server, seed=2)
    texts = (server.http.post("/generate", json={"inputs": QUESTION}).json()["generated_text"] for _ in range(3))
    first = next(texts)
    assert any(text != first for text in texts)


def test_best_of_reports_seeds_that_give_each_sequence_again(server):
    reply = generate(server, best_of=3, do_sample=True, details=True)
    sequences = [reply | reply["details"], *reply["details"]["best_of_sequences"]]
    means = [math.fsum(token["logprob"] for token in each["tokens"]) / len(each["tokens"]) for each in sequences]
    assert len(means) == 3 and means == sorted(means, reverse=True)
    for each in sequences:
        assert generate(server, do_sample=True, seed=each["seed"])["generated_text"] == each["generated_text"]


async def test_sampling_from_concurrent_callers_across_many_awaits(server):
    bodies = [body(temperature=0.5 + seed / 20, seed=seed, max_new_tokens=60) for seed in range(16)]
    async with httpx.AsyncClient(base_url=server.url, timeout=600) as client:
        alone = [(await client.post("/generate", json=each)).raise_for_status().json() for each in bodies]
        replies = await asyncio.gather(*(client.post("/generate", json=each) for each in bodies * 3))
    assert [reply.json() for reply in replies] == alone * 3
    assert len({reply["generated_text"] for reply in alone}) == 16


REFUSED = {
    "`inputs` cannot be empty": body(""),
    "`temperature` must be strictly positive": body(temperature=0),
    "`top_p` must be > 0.0 and < 1.0": body(top_p=1.0),
    "`max_new_tokens` must be strictly positive": body(max_new_tokens=-1),
    "`seed` must be an integer": body(seed=2**70),
    "`num_beams` must be > 0 and <= 32. Given: 0": body(num_beams=0),
    "`truncate` must be strictly positive and less than 4095": body(truncate=10**9),
    "grammar is not valid": body(grammar={"type": "regex", "value": "a("}),
    "`inputs` tokens + `max_new_tokens` must be <= 4096. Given: 4 `inputs` tokens and 5000": body(
        "1234", max_new_tokens=5000
    ),
    "`inputs` must have less than 4095 tokens. Given: 5000": body("1" * 5000, max_new_tokens=None),
    "3000000 characters": body("1" * 3_000_000),
    "invalid image: image 2: its 5 bytes are not": body(f"![]({data_uri(picture(0))})![]({data_uri(b'hello')})"),
    "or a data URI": body("![](data:cat.png)"),
    "1 image markers (<|image_pad|>) but 0 images": body(MARKER),
}


def test_bad_requests_are_told_why_while_another_stream_goes_on(server):
    def first_choices(events, count):
        return [event["choices"] for event in islice(events, count)]

    before = generated_tokens(server)
    with long_stream(server) as events:
        for cause, request in REFUSED.items():
            response = server.http.post("/generate", json=request)
            assert (response.status_code, response.json()["error_type"]) == (422, "validation")
            assert cause in response.json()["error"]
            assert server.events("/generate_stream", request) == [response.json()]
        count = min(generated_tokens(server) - before + 50, 4000)  # well past the last refusal
        disturbed = first_choices(events, count)
    with long_stream(server) as events:
        assert first_choices(events, count) == disturbed


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"{", "Invalid JSON"),
        (b"{}", "`inputs`: Field required"),
        (b'{"inputs": "a", "parameters": {"top_k": "many"}}', "`parameters.top_k`"),
        (b'{"inputs": "a", "parameters": {"temperature": NaN}}', "`temperature`"),
        (b'{"inputs": "\\ud800"}', "Invalid JSON"),
    ],
)
def test_malformed_bodies(server, content, cause):
    response = server.http.post("/generate", content=content)
    assert response.status_code == (400 if cause == "Invalid JSON" else 422) and cause in response.json()["error"]


def test_a_twelve_megapixel_photo_is_served_by_a_router_without_torch(server):
    photo = data_uri(picture(0, 4000, 3000), "JPEG", quality=95)
    assert generate(server, f"![]({photo})", details=True)["details"]["generated_tokens"] == 12
    assert any("libtorch" in mapping.path for mapping in server.shard.memory_maps())
    assert not any("libtorch" in mapping.path for mapping in server.router.memory_maps())


def test_info_and_health(server, qwen):
    assert server.http.get("/health").status_code == 200
    info = server.http.get("/info").json()
    assert (
        info.items()
        >= {"model_id": str(qwen), "max_total_tokens": 4096, "dtype": "float32", "max_pixels": 500_000}.items()
    )
    assert info["kernels"].startswith("cpu (Numba")


def test_after_300_streams_dropped_midway_every_page_is_free(server):
    def drop_a_stream(_):
        with long_stream(server) as events:
            next(events), next(events)

    before = generated_tokens(server)
    with ThreadPoolExecutor(6) as clients:
        list(clients.map(drop_a_stream, range(300)))
    assert server.pages_in_use() == 0
    assert generated_tokens(server) - before < 300 * 4000 / 20


def test_a_client_that_gives_up_on_a_whole_reply_cancels_it(server):
    request = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 4000, "ignore_eos": True, "n": 32}
    steps = server.shard_health().steps
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/v1/chat/completions", json=request, timeout=0.3)
    assert server.pages_in_use() == 0
    assert server.shard_health().steps - steps < 4000


def test_beyond_the_queue_the_answer_is_429(qwen):
    with serving(qwen, "--max-concurrent-requests=1", forked=True) as server:
        with long_stream(server) as events:
            next(events)
            server.shard.suspend()
            response = server.http.post("/generate", json=body())
            streamed = server.events("/generate_stream", body())
            server.shard.resume()
        assert (response.status_code, response.json()) == (
            429,
            {"error": "Model is overloaded", "error_type": "overloaded"},
        )
        assert streamed == [response.json()]
        assert server.pages_in_use() == 0
        assert generate(server)["generated_text"]


def test_num_beams_gives_the_other_beams_in_the_details(server, qwen):
    expected = Oracle(qwen).beams(RawPrompt(MARKER + QUESTION, [picture(3)]), 3, 12)
    inputs = f"![]({data_uri(picture(3))}){QUESTION}"
    reply = generate(server, inputs, num_beams=3, best_of=1, details=True)
    sequences = [reply["details"], *reply["details"]["best_of_sequences"]]
    assert [[token["id"] for token in each["tokens"]] for each in sequences] == [ids for ids, _ in expected]
    last = server.events("/generate_stream", body(inputs, num_beams=3, details=True))[-1]
    assert (last["generated_text"], last["details"]["best_of_sequences"]) == (reply["generated_text"], sequences[1:])


def test_a_beam_stream_is_kept_alive_and_can_be_cancelled(qwen):
    hurried = "from trifocal_router.api import transport; transport.KEEP_ALIVE_SECONDS = 0.05; import trifocal.__main__"
    request = {"messages": [{"role": "user", "content": "Go"}], "ignore_eos": True, "stream": True, "max_tokens": 4000}
    with serving(qwen, command=[sys.executable, "-c", hurried], forked=True) as server:
        with server.http.stream(
            "POST", "/v1/chat/completions", json=request | {"use_beam_search": True, "n": 8}
        ) as response:
            assert list(islice(response.iter_lines(), 4)) == [":", "", ":", ""]
        assert server.pages_in_use() == 0
        assert 0 < server.shard_health().steps < 4000
