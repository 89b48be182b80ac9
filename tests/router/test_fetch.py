"""Images by URL. Every connection here is to a server of the test's own, on loopback."""

import asyncio
import gzip
import socket
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web

from tests.support.engines import chat, finished, greedy, outcome, running, until
from tests.support.pictures import encoded, picture
from tests.support.videos import video_file
from trifocal_router.errors import InvalidRequestError
from trifocal_router.fairness.budget import Budget
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.intake.media.addresses import is_public
from trifocal_router.intake.media.fetch import Fetcher
from trifocal_router.options import Options
from trifocal_router.request import ChatPrompt, RawPrompt, VideoItem

PNG, MP4 = encoded(picture(0)), video_file(8)


@pytest.fixture(scope="module")
async def site():
    async def handle(request):
        seen.append(request.path)
        match request.path:
            case "/a.png" | "/a.mp4":
                return web.Response(body=PNG if "png" in request.path else MP4, content_type="text/plain")
            case "/to":
                raise web.HTTPFound(request.query.get("url", "/to"))
            case "/packed":
                return web.Response(body=gzip.compress(bytes(10**7)), headers={"Content-Encoding": "gzip"})
            case "/hang":
                await asyncio.Event().wait()
        raise web.HTTPNotFound

    seen, runner = [], web.ServerRunner(web.Server(handle, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    port = runner.addresses[0][1]
    yield SimpleNamespace(port=port, seen=seen, url=lambda path, host="127.0.0.1": f"http://{host}:{port}{path}")
    await runner.cleanup()


@pytest.fixture(autouse=True)
def every_name_is_loopback(monkeypatch):
    async def resolve(self, host, port=0, family=socket.AF_INET):
        return [{"hostname": host, "host": "127.0.0.1", "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}]

    monkeypatch.setattr(aiohttp.ThreadedResolver, "resolve", resolve)


async def fetch(*urls, **options):
    (prompt,) = await Fetcher(Options(**options), Budget(1 << 30).account(Ticket())).fetch_all([RawPrompt("", urls)])
    return [item.source for item in prompt.media]


@pytest.mark.parametrize("allowed", ["photos.test", "Photos.test:{port}", "other.test, 127.0.0.0/8"])
async def test_an_allowed_host_is_fetched_once_through_redirects(site, allowed):
    site.seen.clear()
    url = site.url("/to?url=/a.png", "photos.test")
    assert await fetch(url, b"kept", url, allowed_media_hosts=allowed.format(port=site.port)) == [PNG, b"kept", PNG]
    assert site.seen == ["/to", "/a.png"]


@pytest.mark.parametrize("host", ["127.0.0.1", "photos.test", "[::ffff:127.0.0.1]", "allowed.test@127.0.0.1"])
@pytest.mark.parametrize("redirected", [False, True])
async def test_an_address_that_is_not_public_is_never_reached(site, host, redirected):
    site.seen.clear()
    url = site.url("/a.png", host)
    with pytest.raises(InvalidRequestError, match=r"not public; .* --allowed-media-hosts"):
        await fetch(
            site.url(f"/to?url={url}", "allowed.test") if redirected else url, allowed_media_hosts="allowed.test"
        )
    assert site.seen == ["/to"] * redirected


def test_which_addresses_are_public():
    private = (
        "10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 2130706433 0x7f.1 :: ::1 fe80::1"
    )
    private += " fd00::1 fec0::1 ff02::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::"
    assert list(filter(is_public, private.split())) == []
    assert all(map(is_public, ["93.184.216.34", "2606:4700::1", "64:ff9b::5db8:d822"]))


@pytest.mark.parametrize(
    ("path", "options", "cause"),
    [
        ("/none", {}, "answered 404"),
        ("/to", {}, "redirects more than 5 times"),
        ("/to?url=file:///a.png", {}, "neither http nor https"),
        ("/a.png", {"max_media_bytes": 100}, "100 bytes .--max-media-bytes"),
        ("/packed", {"max_media_bytes": 10**6}, "--max-media-bytes"),
        ("/hang", {"media_timeout": 1}, "more than 1 s .--media-timeout"),
    ],
)
async def test_limits(site, path, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        await fetch(site.url(path), allowed_media_hosts="127.0.0.1", **options)


async def test_the_prompts_of_one_body_share_its_limits_and_start_together(site, qwen):
    limits = {"max_media_bytes": len(PNG) + 1, "max_images": 2, "max_concurrent_requests": 3}
    by_url, by_bytes = greedy(ChatPrompt(chat(PNG).messages, [site.url("/a.png")]), 1), greedy(chat(PNG), 1)
    async with running(qwen, allowed_media_hosts="127.0.0.1", **limits) as engine:
        for prompts, flag in (
            ([by_url, greedy(ChatPrompt(chat(PNG).messages, [site.url("/a.png?again")]), 1)], "--max-media-bytes"),
            ([by_bytes] * 3, "--max-images"),
            ([greedy(chat("Hi"), 1)] * 4, "--max-concurrent-requests"),
        ):
            with pytest.raises(InvalidRequestError, match=flag):
                await engine.start_all(prompts)
            assert not engine.scheduler.waiting and not engine.scheduler.running
        first, second = [await each.result() for each in await engine.start_all([by_url] * 2)]
        assert first[0].token_ids == second[0].token_ids


async def test_requests_go_on_beside_urls_that_hang(site, qwen):
    def by_url(path, *more):
        return greedy(ChatPrompt(chat(PNG, *more).messages, [site.url(path), *more]), 9)

    async with running(qwen, allowed_media_hosts="127.0.0.1", media_timeout=600) as engine:
        site.seen.clear()
        hanging = [asyncio.create_task(engine.start(by_url("/hang"))) for _ in range(15)]
        fetched = await finished(engine, by_url("/a.png", VideoItem(site.url("/a.mp4"))))
        assert outcome(fetched) == outcome(await finished(engine, greedy(chat(PNG, VideoItem(MP4)), 9)))
        await finished(engine, greedy(chat(f"![]({site.url('/text')})"), 1))
        assert site.seen.count("/hang") == 15 and "/text" not in site.seen and not any(task.done() for task in hanging)
        assert "fetch" in [stage.name for stage in fetched.timeline.stages]
        for task in hanging:
            task.cancel()


async def test_a_fetch_waits_for_memory_and_that_wait_does_not_count_against_its_time(site):
    budget = Budget(len(PNG))
    options = Options(allowed_media_hosts="127.0.0.1", media_timeout=1)
    with budget.account(Ticket()) as earlier:
        await earlier.take(1)
        memory = budget.account(Ticket())
        fetching = asyncio.create_task(Fetcher(options, memory).fetch_all([RawPrompt("", [site.url("/a.png")])]))
        await until(lambda: budget.waiting)
        await asyncio.sleep(options.media_timeout + 0.2)
    (prompt,) = await fetching
    assert prompt.media[0].source == PNG and memory.held == len(PNG)
