"""Sharing the server over HTTP: who counts as a caller, queueing, and bodies that are large or stall."""

import asyncio
import json
import socket
from unittest.mock import patch

import httpx
import pytest

from tests.support.engines import running, until
from tests.support.pictures import data_uri, picture
from tests.support.servers import serving
from trifocal.cli.main import main
from trifocal_router.api.app import create_app
from trifocal_router.options import Options

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
BODIES = {
    CHAT: HELLO,
    "/v1/completions": {"prompt": ["a", "b"], "max_tokens": 2},
    "/generate": {"inputs": "a", "parameters": {"max_new_tokens": 2}},
    "/generate_stream": {"inputs": "a", "parameters": {"max_new_tokens": 2}},
    "/invocations": HELLO,
}


@pytest.fixture(scope="module")
async def engine(qwen):
    async with running(qwen, intake_memory_mb=4) as engine:
        yield engine


def client_of(engine, **options):
    app = create_app(Options(**options))
    app.state.engine = engine
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test", timeout=None)


async def tickets_of(engine, http, route, key="a", **fields):
    with patch.object(engine.scheduler, "submit", wraps=engine.scheduler.submit) as submit:
        response = await http.post(route, json=BODIES[route] | fields, headers={"authorization": f"Bearer {key}"})
    assert response.status_code == 200, response.text
    return {call.args[0].ticket for call in submit.call_args_list}


@pytest.mark.parametrize("route", BODIES)
async def test_a_caller_is_a_key_if_there_are_several_else_a_user_else_the_request(engine, route):
    async def caller(http, **given):
        (ticket,) = await tickets_of(engine, http, route, **given)
        return ticket.caller

    http = client_of(engine, api_key="a")
    assert await caller(http) != await caller(http)
    assert await caller(http, user="x") == await caller(http, user="x") != await caller(http, user=7)
    (ticket,) = await tickets_of(engine, http, route, priority=-3)
    assert ticket.priority == -3

    http = client_of(engine, api_key=["a", "b"])
    assert await caller(http, user="x") == await caller(http, user="y") != await caller(http, key="b", user="x")
    assert (await http.post(route, json={}, headers={"authorization": "Bearer c"})).status_code == 401


def test_keys_come_from_a_repeated_flag_or_the_lines_of_the_variable(monkeypatch):
    monkeypatch.setenv("TRIFOCAL_API_KEY", "c\r\nd\r\n")
    for flags, keys in (["--api-key=a", "--api-key=b"], ("a", "b")), ([], ("c", "d")):
        monkeypatch.setattr("sys.argv", ["trifocal", "serve", *flags])
        with patch("trifocal.cli.serve.serve") as serve, patch("trifocal.cli.main.start_logging"):
            main()
        assert serve.call_args.args[0].api_keys == keys


async def test_400_clients_at_once_are_all_answered(engine):
    http = client_of(engine)
    with patch.object(engine.scheduler, "next_calls", list):
        answers = asyncio.gather(*(http.post(CHAT, json=HELLO) for _ in range(400)))
        await until(lambda: len(engine.scheduler.waiting) == 400)
    engine._send_calls()
    assert {response.status_code for response in await answers} == {200}


async def test_stalled_uploads_share_a_bound_and_hold_up_no_small_body(engine):
    http = client_of(engine)
    sent = []

    async def stalling():
        for _ in range(20):
            sent.append(1)
            yield b" " * (1 << 17)
        await asyncio.Future()

    headers = {"content-length": str(3 << 20)}
    uploads = [asyncio.create_task(http.post(CHAT, content=stalling(), headers=headers)) for _ in range(10)]
    await until(lambda: engine.intake.bodies.waiting == 9)
    assert (await http.post(CHAT, json=HELLO | {"padding": "x" * (1 << 20)})).status_code == 200
    assert len(sent) == 20 + 9
    for upload in uploads:
        upload.cancel()
    await asyncio.wait(uploads)
    assert engine.intake.bodies.held == 0


@pytest.mark.parametrize("route", [CHAT, "/generate_stream"])
async def test_a_queued_request_has_given_up_its_body(engine, route):
    uri = data_uri(picture(5, 300, 300), "BMP")
    content = [{"type": "image_url", "image_url": uri}]
    body = HELLO | {"messages": [{"role": "user", "content": content}]} if route == CHAT else {"inputs": f"![]({uri})"}
    with patch.object(engine.scheduler, "next_calls", list):
        answer = asyncio.create_task(client_of(engine).post(route, json=body))
        await until(lambda: engine.scheduler.waiting)
        assert engine.intake.bodies.held == 0 < engine.intake.prepared.held
        answer.cancel()
        await until(lambda: not engine.scheduler.waiting)
    assert engine.intake.prepared.held == 0


@pytest.mark.parametrize(
    ("route", "body", "status", "named"),
    [
        (CHAT, '{"a": [' + ("[" * 100 + "]" * 100 + ",") * 6000 + "0]}", 413, "opening brackets"),
        ("/generate", {"inputs": "![](data:)" * 100_000}, 422, "--max-images"),
        ("/tokenize", {"inputs": "![](data:)" * 100_000}, 422, "--max-images"),
        ("/v1/completions", {"prompt": "a" * 200_000, "echo": True, "n": 64}, 400, "`echo` would repeat"),
        ("/v1/completions", {"prompt": [[1] * 2000] * 32, "return_token_ids": True, "n": 64}, 400, "would repeat"),
        (
            "/generate",
            {"inputs": "a" * 200_000, "parameters": {"best_of": 64, "do_sample": True, "return_full_text": True}},
            422,
            "`return_full_text` would repeat",
        ),
        (CHAT, HELLO | {"priority": "high"}, 400, "`priority`"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
async def test_what_is_over_a_limit_is_refused_by_name(engine, route, body, status, named):
    response = await client_of(engine).post(route, content=body if isinstance(body, str) else json.dumps(body))
    assert response.status_code == status and named in response.text


def test_a_head_or_a_body_that_stalls_is_dropped_and_a_429_says_when_to_retry(qwen):
    def reply_to(data):
        with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=60) as client:
            client.sendall(data)
            return b"".join(iter(lambda: client.recv(4096), b""))

    head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\n".encode()
    with serving(qwen, "--body-timeout=1", "--max-concurrent-requests=1", forked=True) as server:
        stalled = reply_to(head + b"Content-Length: 999\r\n\r\n{")
        assert stalled.startswith(b"HTTP/1.1 408") and b"--body-timeout" in stalled
        assert reply_to(head) == b""
        assert reply_to(head + b"A: " + b"a" * (2**20 - len(head) - 2)).startswith(b"HTTP/1.1 400")

        server.shard.suspend()
        with server.stream(CHAT, HELLO | {"stream": True}):
            for route in CHAT, "/generate":
                refused = server.http.post(route, json=BODIES[route])
                assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        server.shard.resume()
