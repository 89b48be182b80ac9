"""The soak's requests: good ones in both dialects with every kind of sampling, and bad ones."""

import json
from dataclasses import dataclass
from random import Random
from typing import Any

from bench.workload import CHAT_ROUTE, Json, image_part
from tests.support.pictures import data_uri, encoded, picture

GENERATE_ROUTE = "/generate"
STREAM_ROUTE = "/generate_stream"
USERS = ["ada", "bo", "cy", "dee"]
WORDS = ["what", "is", "in", "the", "picture", "describe", "a", "long", "story", "naïve", "目", "🙂", "42", "\n"]


@dataclass(frozen=True)
class Case:
    route: str
    body: bytes
    is_bad: bool = False


def good_case(rng: Random) -> Case:
    """Return a request whose answer is the same whenever it is sent."""
    text, image_urls = _question(rng)
    tokens = rng.choice([4, 32, 128, 400])  # for all its choices together
    is_streamed = rng.random() < 0.5
    sampling = {"seed": rng.getrandbits(32), "temperature": 0.9, "top_p": 0.9}
    penalties = sampling | {"repetition_penalty": 1.3, "frequency_penalty": 0.5}
    stop = {"stop": ["the", "?"]}
    width = rng.randint(2, 4)
    grammar = _grammar(rng) if rng.random() < 0.15 else None

    if rng.random() < 0.4:
        settings = rng.choice([{}, stop, sampling | {"top_k": 40}, penalties, {"num_beams": width}])
        settings |= {"max_new_tokens": tokens // settings.get("num_beams", 1), "details": True}
        if grammar:
            settings["grammar"] = grammar
        inputs = "".join(f"![]({url})" for url in image_urls) + text
        route = STREAM_ROUTE if is_streamed else GENERATE_ROUTE
        return Case(route, json.dumps({"inputs": inputs, "parameters": settings}).encode())

    settings = rng.choice(
        [
            {"temperature": 0},
            sampling | stop,
            sampling | {"n": width},
            penalties | {"presence_penalty": 0.4},
            {"use_beam_search": True, "n": width},
        ]
    )
    settings |= {"max_tokens": tokens // settings.get("n", 1), "ignore_eos": rng.random() < 0.7, "stream": is_streamed}
    if grammar:
        settings |= {"response_format": grammar, "ignore_eos": False}
    if rng.random() < 0.7:
        settings["user"] = rng.choice(USERS)
    if rng.random() < 0.5:
        settings["priority"] = rng.randint(-3, 3)
    body = _chat_body(text, image_urls, logprobs=True, return_token_ids=True, **settings)
    return Case(CHAT_ROUTE, json.dumps(body).encode())


def bad_cases() -> list[Case]:
    """Return requests that the server must refuse."""
    cut_short = data_uri(encoded(picture(0, 300, 200))[:2000])
    bodies = [
        (CHAT_ROUTE, {"messages": []}),
        (CHAT_ROUTE, _chat_body("Hi", [cut_short])),
        (CHAT_ROUTE, _chat_body("Hi", [data_uri(b"not an image")], stream=True)),
        (CHAT_ROUTE, _chat_body("Hi", [], temperature=-1)),
        (CHAT_ROUTE, _chat_body("Hi", [], logit_bias={"99999999": 1})),
        (CHAT_ROUTE, _chat_body("Hi", [], max_tokens=1000, n=64)),
        (CHAT_ROUTE, _chat_body("1 " * 10_000, [])),
        (GENERATE_ROUTE, {"inputs": "![](data:image/png;base64,@@@)"}),
        (GENERATE_ROUTE, {"inputs": "Hi", "parameters": {"max_new_tokens": 10**6}}),
        (STREAM_ROUTE, {"inputs": ""}),
        (STREAM_ROUTE, {"inputs": f"![]({cut_short})"}),
    ]
    cases = [Case(route, json.dumps(body).encode(), is_bad=True) for route, body in bodies]
    return cases + [Case(route, b'{"inputs": \xff', is_bad=True) for route in (CHAT_ROUTE, GENERATE_ROUTE)]


def _question(rng: Random) -> tuple[str, list[str]]:
    """Return a text and its images' URLs. Some of each recur, so that every cache has hits."""
    opening = rng.choice(["", "Answer at length, and leave nothing out of the story. " * 2])
    text = opening + " ".join(rng.choices(WORDS, k=rng.randint(1, 30)))
    image_urls = []
    for _ in range(rng.choice([0, 0, 1, 1, 1, 2])):
        seed = rng.choice([rng.randrange(4), rng.getrandbits(32)])
        image_urls.append(data_uri(picture(seed, 80 + seed % 7 * 40, 60 + seed % 5 * 50), "JPEG"))
    return text, image_urls


def _grammar(rng: Random) -> Json:
    """Return a regex or a schema, in the form that both dialects take. There are more of them than a cache keeps."""
    length = rng.randint(5, 300)
    if rng.random() < 0.5:
        return {"type": "regex", "value": f"[a-z ]{{{length}}}[.?]"}
    properties = {"title": {"type": "string", "maxLength": length}, "count": {"type": "integer"}}
    return {"type": "json", "value": {"type": "object", "properties": properties, "required": list(properties)}}


def _chat_body(text: str, image_urls: list[str], **settings: Any) -> Json:
    content = [*map(image_part, image_urls), {"type": "text", "text": text}]
    return {"messages": [{"role": "user", "content": content}]} | settings
