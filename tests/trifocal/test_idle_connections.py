"""How long a connection stays open between requests."""

import asyncio
import http.client
import socket
import time
from contextlib import asynccontextmanager

import httpx
import pytest
import uvicorn
from fastapi import Response

from tests.support.servers import serving
from trifocal.cli.http_protocol import bounded_protocol

REQUEST = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"


@asynccontextmanager
async def listening(keep_alive=600, max_idle_connections=100, before_answering=None):
    """Give a function that opens a connection to a server with our protocol, which answers without reading a body."""

    async def app(scope, receive, send):
        if scope["path"] == "/slow":
            await before_answering()
        await Response("done")(scope, receive, send)

    protocol = bounded_protocol(600, max_idle_connections)
    config = uvicorn.Config(app, http=protocol, timeout_keep_alive=keep_alive, lifespan="off", log_config=None)
    config.load()
    state = uvicorn.server.ServerState()
    writers = []

    async def connect(request=REQUEST):
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writers.append(writer)
        writer.write(request)
        return reader, writer

    server = await asyncio.get_running_loop().create_server(lambda: protocol(config, state, {}), "127.0.0.1", 0)
    try:
        async with asyncio.timeout(30):
            yield connect
    finally:
        server.close()
        for writer in writers:
            writer.close()


@pytest.mark.parametrize(
    ("first", "then"),
    [(REQUEST, b""), (REQUEST, b"\r\n"), (b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n", b"{")],
    ids=["nothing", "an empty line", "an unread body"],
)
async def test_only_a_request_keeps_a_connection_open(first, then):
    async with listening(keep_alive=0.1) as connect:
        reader, writer = await connect(first)
        await reader.readuntil(b"done")
        writer.write(then)
        assert await reader.read() == b""


@pytest.mark.parametrize("is_pipelined", [False, True])
async def test_a_later_request_may_take_longer_than_the_idle_time(is_pipelined):
    slow = REQUEST.replace(b"/ ", b"/slow ")
    async with listening(keep_alive=0.5, before_answering=lambda: asyncio.sleep(0.6)) as connect:
        reader, writer = await connect(REQUEST + slow if is_pipelined else REQUEST)
        await reader.readuntil(b"done")
        if not is_pipelined:
            writer.write(slow)
        assert (await reader.readuntil(b"done")).startswith(b"HTTP/1.1 200")


async def test_of_too_many_idle_connections_the_oldest_is_closed_and_no_busy_one():
    may_answer = asyncio.Event()
    async with listening(max_idle_connections=2, before_answering=may_answer.wait) as connect:
        busy, _ = await connect(REQUEST.replace(b"/ ", b"/slow "))
        idle = []
        for _ in range(3):
            reader, writer = await connect()
            await reader.readuntil(b"done")
            idle.append((reader, writer))
        assert await idle[0][0].read() == b""
        for reader, writer in idle[1:]:
            writer.write(REQUEST)
            await reader.readuntil(b"done")
        may_answer.set()
        await busy.readuntil(b"done")


@pytest.mark.slow
def test_by_default_a_connection_outlasts_uvicorns_five_seconds(server):
    connection = http.client.HTTPConnection("127.0.0.1", httpx.URL(server.url).port)
    for pause in 6, 0:
        connection.request("GET", "/health")
        with connection.getresponse() as response:
            assert response.status == 200
            response.read()
        time.sleep(pause)
    connection.close()


@pytest.mark.slow
def test_the_flag_sets_the_time(qwen):
    with (
        serving(qwen, "--http-timeout-keep-alive=1", "--body-timeout=600", forked=True) as server,
        socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=60) as client,
    ):
        client.sendall(REQUEST.replace(b"/ ", b"/health "))
        assert b"".join(iter(lambda: client.recv(4096), b"")).startswith(b"HTTP/1.1 200")
