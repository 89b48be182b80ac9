"""The facts of the HTTP API: routes, request fields, replies and metrics, as a running server shows them."""

import asyncio
import json
import os
from unittest.mock import patch

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.release.facts import Fact, json_fields
from tests.support.engines import running
from tests.support.pictures import data_uri, picture
from trifocal_router.api.app import create_app
from trifocal_router.options import Options

_TRANSPORT_HEADERS = {"date", "server", "content-length", "transfer-encoding"}
_FIXED_HEADERS = {"content-type", "cache-control", "x-accel-buffering", "www-authenticate", "location"}

# Grammars decide how each answer ends, so that the replies' shapes do not depend on the twin's weights.
_ENDLESS = {"type": "regex", "value": "[a-z]{999}"}
_SHORT = {"type": "regex", "value": "abc"}

_HELLO = [{"role": "user", "content": "Hello"}]
_IMAGE = {"type": "image_url", "image_url": {"url": data_uri(picture(860773))}}  # which no other test puts in a cache
_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "additionalProperties": False}}}
_EXTRAS = {"max_tokens": 2, "ignore_eos": True, "prompt_logprobs": 0, "return_token_ids": True, "return_stages": True}
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_CHATS = {
    "every extra": {"messages": _HELLO, "logprobs": True, "top_logprobs": 1} | _EXTRAS,
    "a format": {"messages": _HELLO, "response_format": _SHORT},
    "a tool call": {"messages": _HELLO, "tools": [_TOOL], "tool_choice": _TOOL, "temperature": 0},
    "beams": {"messages": _HELLO, "use_beam_search": True, "n": 2, "max_tokens": 2, "ignore_eos": True},
}
_COMPLETIONS = {
    "every extra": {"prompt": "Hello", "logprobs": 1, "echo": True} | _EXTRAS,
    "two prompts": {"prompt": ["Hello", "Goodbye"]} | _EXTRAS,
}
_DETAILS = {"details": True, "top_n_tokens": 1, "do_sample": True, "max_new_tokens": 2, "grammar": _ENDLESS}
_GENERATIONS = {
    "no details": {"max_new_tokens": 2},
    "details": _DETAILS,
    "an end of text": {"details": True, "grammar": _SHORT},
    "a stop string": {"details": True, "grammar": _SHORT, "stop": ["b"]},
    "beams": {"details": True, "num_beams": 2, "max_new_tokens": 2, "grammar": _ENDLESS},
    "a refused value": {"temperature": -1},
    "too many tokens": {"max_new_tokens": 10**6},
}
_SMALLEST_BODIES = {
    "/v1/chat/completions": {"messages": _HELLO, "max_tokens": 2, "ignore_eos": True},
    "/generate": {"inputs": "Hello", "parameters": {"max_new_tokens": 2}},
}


def _posts():
    """Yield (route, what the request asks for, its body)."""
    for route, bodies in ("/v1/chat/completions", _CHATS), ("/v1/completions", _COMPLETIONS):
        for case, body in bodies.items():
            yield route, case, body
            yield route, f"{case}, streamed", body | _STREAMED
    yield "/v1/chat/completions", "an image", {"messages": [{"role": "user", "content": [_IMAGE]}]} | _EXTRAS
    yield "/v1/chat/completions", "a refused value", {"messages": _HELLO, "temperature": -1}
    yield "/v1/chat/completions", "too many tokens", {"messages": _HELLO, "max_tokens": 10**6}

    for route in "/generate", "/generate_stream":
        for case, parameters in _GENERATIONS.items():
            yield route, case, {"inputs": "Hello", "parameters": parameters}
    candidates = _DETAILS | {"best_of": 2, "decoder_input_details": True}
    yield "/generate", "candidates and the prompt's tokens", {"inputs": "Hello", "parameters": candidates}
    for route in "/", "/invocations":
        yield route, "inputs", _SMALLEST_BODIES["/generate"]
        yield route, "inputs, streamed", _SMALLEST_BODIES["/generate"] | {"stream": True}
    yield "/invocations", "messages", _SMALLEST_BODIES["/v1/chat/completions"]
    yield "/invocations", "a prompt", {"prompt": "Hello", "max_tokens": 2, "ignore_eos": True}
    yield "/tokenize", "inputs", {"inputs": "Hello"}
    yield "/chat_tokenize", "messages", {"messages": _HELLO}


def server_facts(http):
    """Yield what an `httpx.Client` learns from a server of the Qwen2-VL twin."""
    yield from _openapi_facts(http.get("/api-doc/openapi.json").json())
    yield from _metric_facts(http.get("/metrics").text)
    for route in "/", "/ping", "/health", "/info", "/v1/models", "/metrics", "/docs", "/ui", "/ui/":
        yield from _reply_facts(f"GET {route}", http.get(route))
    model_id = http.get("/info").json().get("model_id")
    yield from _reply_facts("GET /v1/models/{name}", http.get(f"/v1/models/{model_id}"))
    for route, case, body in _posts():
        yield from _reply_facts(f"POST {route} with {case}", http.post(route, json=body))
    for route in _SMALLEST_BODIES:
        yield from _reply_facts(f"POST {route} with no JSON", http.post(route, content="{"))
        yield from _reply_facts(f"GET {route}", http.get(route))
        yield from _reply_facts(f"POST {route}/nothing", http.post(f"{route}/nothing"))


async def guarded_facts(model):
    """Return the refusals and headers that only other settings bring out. The application runs in this process."""
    limits = {"max_concurrent_requests": 1, "payload_limit": 1000}
    variables = {"TRIFOCAL_API_KEY": "key", "COMPUTE_TYPE": "twin"}
    headers = {"authorization": "Bearer key", "origin": "http://localhost"}
    replies = {}
    async with running(model, dtype="float32", **limits) as engine:
        with patch.dict(os.environ, variables):
            app = create_app(Options(cors_allow_origin="*", **limits))
            transport = httpx.ASGITransport(app)
            async with httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=headers) as http:
                for route, body in _SMALLEST_BODIES.items():
                    app.state.engine = None
                    replies[route, "the model still loading"] = await http.post(route, json=body)
                    app.state.engine = engine
                    replies[route, "a wrong key"] = await http.post(route, json=body, headers={"authorization": "a"})
                    replies[route, "too large a body"] = await http.post(route, content=" " * 1001)
                    replies[route, "no room"] = await _one_too_many(http, route)
                    replies[route, "a key, from another origin"] = await http.post(route, json=body)

    facts = set()
    for (route, case), reply in replies.items():
        facts.update(_reply_facts(f"POST {route} with {case}", reply))
    accepted = replies["/generate", "a key, from another origin"]
    if accepted.is_success and replies["/generate", "a wrong key"].status_code == 401:
        facts.add(Fact("variables", "trifocal", "TRIFOCAL_API_KEY", "is the key that a POST needs"))
    if accepted.headers.get("x-compute-type") == "twin":
        facts.add(Fact("variables", "trifocal", "COMPUTE_TYPE", "sets the header x-compute-type"))
    return facts


async def _one_too_many(http, route):
    """Send two long requests at once to an engine with room for one, and return the reply that comes first."""
    body = {"messages": _HELLO, "response_format": _ENDLESS, "inputs": "Hello", "parameters": {"grammar": _ENDLESS}}
    posts = [asyncio.create_task(http.post(route, json=body)) for _ in range(2)]
    done, _ = await asyncio.wait(posts, return_when=asyncio.FIRST_COMPLETED)
    for post in posts:
        post.cancel()
    await asyncio.wait(posts)
    return done.pop().result()


def _reply_facts(subject, response):
    found = [("(status)", str(response.status_code))]
    for name, value in response.headers.items():
        if name not in _TRANSPORT_HEADERS:
            found.append((f"(header) {name}", f"= {value}" if name in _FIXED_HEADERS else "present"))
    content_type = response.headers.get("content-type", "")
    if content_type.startswith("application/json"):
        found += json_fields(response.json())
    if content_type.startswith("text/event-stream"):
        events = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
        if events[-1:] == ["[DONE]"]:
            found.append(("(last event)", events.pop()))
        for event in events:
            found += json_fields(json.loads(event))
    return [Fact("replies", subject, name, value) for name, value in found]


def _openapi_facts(document):
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield Fact("routes", "HTTP", path, method.upper())
            if "requestBody" in operation:
                schema = operation["requestBody"]["content"]["application/json"]["schema"]
                for name, value in _schema_fields(schema, document["components"]["schemas"]):
                    yield Fact("requests", f"{method.upper()} {path}", name, value)


def _schema_fields(schema, definitions, path=""):
    """Yield (path, what it may be) for a JSON schema. The names of its definitions are no part of the API."""
    if "$ref" in schema:
        yield from _schema_fields(definitions[schema["$ref"].rpartition("/")[2]], definitions, path)
    for alternative in schema.get("anyOf", []) + schema.get("oneOf", []):
        yield from _schema_fields(alternative, definitions, path)
    if "type" in schema:
        yield path or "(body)", schema["type"]
    for value in [schema["const"]] if "const" in schema else schema.get("enum", []):
        yield path, f"= {value}"
    if schema.get("default") is not None:
        yield path, f"default {schema['default']}"
    if "items" in schema:
        yield from _schema_fields(schema["items"], definitions, f"{path}[]")
    for name, field in schema.get("properties", {}).items():
        field_path = f"{path}.{name}".removeprefix(".")
        if name not in schema.get("required", []):
            yield field_path, "optional"
        yield from _schema_fields(field, definitions, field_path)


def _metric_facts(text):
    for family in text_string_to_metric_families(text):
        if family.name.startswith("process_"):  # the library's own, and only on Linux
            continue
        name = f"{family.name}_total" if family.type == "counter" else family.name
        yield Fact("metrics", "/metrics", name, family.type)
        for sample in family.samples:
            for label, value in sample.labels.items():
                if label != "le":
                    yield Fact("metrics", "/metrics", name, f"{label}={value}")
