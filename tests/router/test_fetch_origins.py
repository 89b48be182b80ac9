"""What a fetch sends to its host, and how it takes the host's failures. The host is the test's own, on loopback."""

import asyncio
import socket
import struct
from email.utils import formatdate

import aiohttp
import pytest

from trifocal_router.api.openai import errors as openai_errors
from trifocal_router.api.tgi import errors as tgi_errors
from trifocal_router.errors import InvalidRequestError, OriginError
from trifocal_router.fairness.budget import Budget
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.intake.media import fetch as fetch_module
from trifocal_router.intake.media.fetch import Fetcher
from trifocal_router.options import Options
from trifocal_router.request import RawPrompt
from trifocal_router.telemetry.metrics import failure_kind

FILE = bytes(range(256)) * 1000
RESET = object()
HANG = object()


def reply(status, *headers, body=b""):
    lines = [f"HTTP/1.1 {status} Any", f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode(errors="surrogateescape") + body


def redirect(location, *headers):
    return reply(302, f"Location: {location}", *headers)


OK = reply(200, body=FILE)


class Host:
    """Gives its `replies` in order, and keeps each request's bytes. It parses nothing, so it normalises nothing."""

    def __init__(self):
        self.replies = []
        self.heads = []
        self.port = 0

    def url(self, target="/", name="127.0.0.1"):
        return f"http://{name}:{self.port}{target}"

    @property
    def targets(self):
        return [head[0].split(" ")[1] for head in self.heads]

    def headers(self, name):
        prefix = f"{name}: "
        return [
            next((line.removeprefix(prefix) for line in head if line.startswith(prefix)), None) for head in self.heads
        ]

    async def answer(self, reader, writer):
        self.heads.append((await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n"))
        answer = self.replies.pop(0)
        if answer is RESET:
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif answer is HANG:
            await reader.read()
        else:
            writer.write(answer)
        writer.close()


@pytest.fixture
async def host(monkeypatch):
    async def resolve(self, name, port=0, family=socket.AF_INET):
        return [{"hostname": name, "host": "127.0.0.1", "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}]

    monkeypatch.setattr(aiohttp.ThreadedResolver, "resolve", resolve)
    monkeypatch.setattr(fetch_module, "_RETRY_WAITS", (0.001,) * 3)
    host = Host()
    async with await asyncio.start_server(host.answer, "127.0.0.1", 0) as server:
        host.port = server.sockets[0].getsockname()[1]
        yield host


async def fetch(*urls, memory=None, allowed_media_hosts="127.0.0.1", **options):
    memory = memory or Budget(1 << 30).account(Ticket())
    fetcher = Fetcher(Options(allowed_media_hosts=allowed_media_hosts, **options), memory)
    (prompt,) = await fetcher.fetch_all([RawPrompt("", urls)])
    return [item.source for item in prompt.media]


@pytest.mark.parametrize(
    "target",
    [
        "/b/a%2Bb%3D%7E%28%29.png?X-Amz-Credential=K%2F2025%2Fs3&Signature=a%2Bb%2f%3D&d=x%3B%20y%3A%40+z",
        "/a/../b/./c//d%2e%2E;?q=[1]|{2}^~'\"&&=%&url=http://a/../b",
        "/a.png?",
    ],
)
async def test_a_signed_url_arrives_as_written_through_every_kind_of_redirect(host, target):
    host.replies = [redirect(host.url(target)), redirect(target), redirect(host.url(target)[5:]), OK]
    assert await fetch(host.url(target + "#fragment")) == [FILE]
    assert host.targets == [target] * 4


@pytest.mark.parametrize(
    ("location", "target"),
    [("../c%7E.png?s=%2f%3D", "/c%7E.png?s=%2f%3D"), ("?s=%2F", "/a/b?s=%2F"), ("/caf\udce9 é", "/caf%E9%20%C3%A9")],
)
async def test_a_relative_or_unescaped_redirect(host, location, target):
    host.replies = [redirect(location), OK]
    await fetch(host.url("/a/b?old"))
    assert host.targets[1] == target


async def test_what_a_request_line_cannot_hold_is_escaped(host):
    host.replies = [OK, OK]
    await fetch(host.url("/my café 100%.png?a=b c&d=%2F中", "me:p%40ss@Bücher.test"))
    await fetch(host.url(""))
    assert host.targets == ["/my%20caf%C3%A9%20100%25.png?a=b%20c&d=%2F%E4%B8%AD", "/"]
    assert host.headers("Host")[0] == f"xn--bcher-kva.test:{host.port}"
    assert host.headers("Authorization")[0] == "Basic bWU6cEBzcw=="


@pytest.mark.parametrize("name", ["127.0.0.1", "photos.test", "photos"])
async def test_cookies_last_through_one_fetch_and_no_longer(host, name):
    cookies = "Set-Cookie: a=x/y+z==; Path=/; HttpOnly", 'Set-Cookie: b="q r"; Path=/', "Set-Cookie: c=1; Secure"
    host.replies = [redirect("/1", *cookies), reply(503), redirect("/2", "Set-Cookie: a=; Max-Age=0; Path=/"), OK, OK]
    await fetch(host.url("/", name))
    await fetch(host.url("/", name))
    assert host.headers("Cookie") == [None, 'a=x/y+z==; b="q r"', 'a=x/y+z==; b="q r"', 'b="q r"', None]


async def test_a_cookie_goes_only_to_its_host_or_domain(host):
    cookies = "Set-Cookie: own=1", "Set-Cookie: shared=1; Domain=a.test", "Set-Cookie: planted=1; Domain=b.test"
    host.replies = [redirect(host.url("/", "cdn.a.test"), *cookies), redirect(host.url("/", "b.test")), OK]
    await fetch(host.url("/", "a.test"))
    assert host.headers("Cookie") == [None, "shared=1", None]


async def test_long_headers_are_read(host):
    target = "/?token=" + "t" * 20_000
    host.replies = [redirect(target), reply(200, "Content-Security-Policy: " + "p" * 100_000, body=FILE)]
    assert await fetch(host.url()) == [FILE]
    assert host.targets[1] == target


async def test_headers_that_would_fill_memory_are_refused(host):
    host.replies = [reply(200, *[f"X-{number}: " + "p" * 100_000 for number in range(20)]), reply(200, body=FILE * 8)]
    with pytest.raises(InvalidRequestError, match="headers have more than 512 KiB"):
        await fetch(host.url())
    assert await fetch(host.url()) == [FILE * 8]


PASSING = {
    "answered 500": reply(500),
    "answered 503": reply(503, "Retry-After: soon"),
    "answered 429": reply(429, "Retry-After: 0"),
    "answered 408": reply(408),
    "ClientOSError": RESET,
    "ServerDisconnectedError": b"",
    "ClientPayloadError": OK[:-1000],
}


@pytest.mark.parametrize("cause", PASSING)
async def test_a_passing_failure_is_tried_again_within_the_budgets(host, cause):
    host.replies = [redirect("/file"), PASSING[cause], PASSING[cause], OK]
    memory = Budget(1 << 30).account(Ticket())
    assert await fetch(host.url(), memory=memory, max_media_bytes=len(FILE)) == [FILE]
    assert host.targets == ["/", "/file", "/file", "/file"]
    assert memory.held == len(FILE)


@pytest.mark.parametrize("cause", PASSING)
async def test_a_failure_that_lasts_is_a_502_with_its_cause(host, cause):
    host.replies = [PASSING[cause]] * 8  # aiohttp itself repeats a request that gets no reply at all
    with pytest.raises(OriginError, match=f"127.0.0.1 .*{cause}.*after 3 retries") as failure:
        await fetch(host.url())
    assert openai_errors.error_reply(failure.value).status == 502
    assert tgi_errors.error_reply(failure.value).status == 502
    assert failure_kind(failure.value) == "fetch"


@pytest.mark.parametrize("retry_after", ["3600", formatdate(2**32, usegmt=True)])
async def test_a_host_that_asks_for_too_long_a_wait_is_not_asked_again(host, retry_after):
    host.replies = [reply(429, f"Retry-After: {retry_after}"), OK]
    with pytest.raises(OriginError, match="answered 429, and --media-timeout leaves no time"):
        await fetch(host.url())


async def test_a_retry_keeps_to_the_deadline(host):
    host.replies = [reply(503), HANG]
    with pytest.raises(OriginError, match="answered 503, and then it took more than 1 s"):
        await fetch(host.url(), media_timeout=1)


@pytest.mark.parametrize("status", [400, 403, 404])
async def test_a_refusal_is_the_clients_and_is_not_tried_again(host, status):
    host.replies = [reply(status), OK]
    with pytest.raises(InvalidRequestError, match=f"answered {status}"):
        await fetch(host.url())


@pytest.mark.parametrize(
    ("code", "error", "tries"), [(socket.EAI_AGAIN, OriginError, 4), (socket.EAI_NONAME, InvalidRequestError, 1)]
)
async def test_a_name_is_looked_up_again_only_if_the_resolver_failed(host, monkeypatch, code, error, tries):
    names = []

    async def resolve(self, name, *args, **kwargs):
        names.append(name)
        raise socket.gaierror(code, "no answer")

    monkeypatch.setattr(aiohttp.ThreadedResolver, "resolve", resolve)
    with pytest.raises(error, match="no answer"):
        await fetch(host.url("/", "photos.test"))
    assert len(names) == tries


async def test_the_address_is_checked_again_at_a_retry(host, monkeypatch):
    verdicts = iter([True, False])  # as for a name that resolves anew
    monkeypatch.setattr(fetch_module, "is_public", lambda address: next(verdicts))
    host.replies = [reply(503), OK]
    with pytest.raises(InvalidRequestError, match="not public"):
        await fetch(host.url("/", "photos.test"), allowed_media_hosts=None)
    assert len(host.heads) == 1
