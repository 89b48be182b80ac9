"""The CPU time of the router's process for each token, with 256 clients over real HTTP and a stub shard over real gRPC.

It is taken while all rows decode, so it has the work of each step and call, and none of a request's start or end.
It includes the kernel's time for one write to a socket for each streamed token.
"""

import asyncio
import json
import re
import statistics
from typing import Any, NamedTuple

import httpx
import uvloop

from bench.counts.stub_server import StubServer, stub_server, twin_folder

_ROWS = 256
_ROUNDS = 5
_ROUND_SECONDS = 1.5
_MAX_TOKENS = 4000
_CHAT = {"messages": [{"role": "user", "content": "Go on"}], "max_tokens": _MAX_TOKENS}


class Case(NamedTuple):
    route: str
    body: dict[str, Any]
    clients: int = _ROWS


CASES = {
    "chat, streamed": Case("/v1/chat/completions", _CHAT | {"stream": True}),
    "chat, streamed, 64 more clients queued": Case("/v1/chat/completions", _CHAT | {"stream": True}, _ROWS + 64),
    "chat, streamed, with logprobs, usage and stop strings": Case(
        "/v1/chat/completions",
        _CHAT | {"stream": True, "logprobs": True, "stop": ["###", "END"], "stream_options": {"include_usage": True}},
    ),
    "completion, streamed": Case("/v1/completions", {"prompt": "Go on", "max_tokens": _MAX_TOKENS, "stream": True}),
    "TGI, streamed": Case("/generate_stream", {"inputs": "Go on", "parameters": {"max_new_tokens": _MAX_TOKENS}}),
    "chat, whole": Case("/v1/chat/completions", _CHAT),
}


class _Client(asyncio.Protocol):
    """Reads all that it is sent, and does as little as it can with it."""

    def __init__(self) -> None:
        self.events = 0

    def data_received(self, data: bytes) -> None:
        self.events += data.count(b"data: ")


def main() -> None:
    with twin_folder() as model, stub_server(model) as server:
        for name, case in CASES.items():
            rounds = uvloop.run(measure(server, case))
            print(
                f"{name}: {statistics.mean(rounds):.1f} µs of the router's CPU time a token "
                f"(mean of {_ROUNDS} rounds; {min(rounds):.1f} to {max(rounds):.1f})"
            )


async def measure(server: StubServer, case: Case) -> list[float]:
    """Return each round's microseconds for a token."""
    body = json.dumps(case.body)
    head = f"POST {case.route} HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    loop = asyncio.get_running_loop()
    connections = [await loop.create_connection(_Client, "127.0.0.1", server.port) for _ in range(case.clients)]
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{server.port}", timeout=60, trust_env=False) as http:
        for transport, _ in connections:
            transport.write(f"{head}\r\n\r\n{body}".encode())
        await _until_running(http, _ROWS)
        await asyncio.sleep(0.5)

        rounds = []
        for _ in range(_ROUNDS):
            tokens = server.tokens.value
            seconds = sum(server.router.cpu_times()[:2])
            await asyncio.sleep(_ROUND_SECONDS)
            tokens = server.tokens.value - tokens
            seconds = sum(server.router.cpu_times()[:2]) - seconds
            rounds.append(1e6 * seconds / tokens)

        streams = sum(client.events > _ROUNDS for _, client in connections)
        if streams != (_ROWS if case.body.get("stream") or "stream" in case.route else 0):
            raise RuntimeError(f"{streams} clients have had events")
        for transport, _ in connections:
            transport.close()
        await _until_running(http, 0)
    return rounds


async def _until_running(http: httpx.AsyncClient, requests: int) -> None:
    async with asyncio.timeout(60):
        while await _running(http) != requests:  # noqa: ASYNC110
            await asyncio.sleep(0.2)


async def _running(http: httpx.AsyncClient) -> float:
    match = re.search(r"^tgi_batch_current_size (.*)", (await http.get("/metrics")).text, re.MULTILINE)
    assert match
    return float(match[1])


if __name__ == "__main__":
    main()
