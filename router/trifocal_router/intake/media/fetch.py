"""Fetches the images and videos that a request names by URL."""

import asyncio
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple, TypeGuard
from urllib.parse import urljoin, urlsplit

from trifocal_router.errors import InvalidRequestError
from trifocal_router.fairness.budget import Account
from trifocal_router.fairness.workers import join_bytes
from trifocal_router.intake.media.addresses import is_allowed, is_public
from trifocal_router.options import Options
from trifocal_router.request import InputPrompt, map_sources

_MAX_REDIRECTS = 5
_MAX_CONCURRENT_FETCHES = 8  # for one request
_REDIRECT_STATUSES = 301, 302, 303, 307, 308
_CHUNK_BYTES = 1 << 17  # which also bounds what a connection reads in one turn of the event loop


class FetchError(InvalidRequestError):
    """A URL of the request could not be fetched, or may not be."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Could not fetch image: {reason}")


class _Redirect(NamedTuple):
    url: str


def is_url(source: object) -> TypeGuard[str]:
    """Return whether a source is an http or https URL. Only its start is read, since a data URI can be huge."""
    return isinstance(source, str) and source[:64].lstrip().lower().startswith(("http://", "https://"))


def urls_in(prompt: InputPrompt) -> list[str]:
    return [item.source for item in prompt.media if is_url(item.source)]


class Fetcher:
    """Fetches for one request. Its limits on time and bytes are for all the request's URLs together.

    The files' bytes are taken from `memory` as they come, and the time spent waiting for that does not count.
    """

    def __init__(self, options: Options, memory: Account) -> None:
        self._memory = memory
        self._memory_waiters = 0
        self._timeout: asyncio.Timeout  # while it fetches
        self._seconds_left = 0.0  # while the timeout is stopped
        self._is_fetching = False
        self._options = options
        self._bytes_left = options.max_media_bytes
        self._slots = asyncio.Semaphore(_MAX_CONCURRENT_FETCHES)

    async def fetch_all(self, prompts: Sequence[InputPrompt]) -> list[InputPrompt]:
        """Return the prompts with each URL replaced by its file's bytes. A repeated URL is fetched once."""
        # Not imported at the top, as many servers never fetch; and not on the event loop, as it takes a while.
        await asyncio.to_thread(import_module, "aiohttp")
        seconds = self._options.media_timeout
        urls = dict.fromkeys(url for prompt in prompts for url in urls_in(prompt))
        tasks = {url: asyncio.create_task(self._fetch(url)) for url in urls}
        try:
            async with asyncio.timeout(seconds) as self._timeout:
                self._is_fetching = True
                await asyncio.gather(*tasks.values())
        except TimeoutError:
            raise FetchError(f"it took more than {seconds} s (--media-timeout)") from None
        finally:
            self._is_fetching = False
            for task in tasks.values():
                task.cancel()

        def fetched(source: Any) -> Any:
            return tasks[source].result() if is_url(source) else source

        return [map_sources(prompt, fetched) for prompt in prompts]

    async def _fetch(self, url: str) -> bytes:
        """Return the file at a URL, following its redirects."""
        import aiohttp

        async with self._slots:
            for _ in range(1 + _MAX_REDIRECTS):
                try:
                    result = await self._get(url.strip())
                except FetchError:  # which is a ValueError too
                    raise
                except (aiohttp.ClientError, OSError, ValueError) as error:
                    raise FetchError(f"{type(error).__name__}: {str(error)[:200]}") from error
                if isinstance(result, bytes):
                    return result
                url = result.url
        raise FetchError(f"it redirects more than {_MAX_REDIRECTS} times")

    async def _get(self, url: str) -> bytes | _Redirect:
        """Make one GET request, if the host's address is public or allowed."""
        import aiohttp

        if not is_url(url):
            raise FetchError("it redirects to a URL that is neither http nor https")
        hostname = urlsplit(url).hostname
        allowed_hosts = self._options.allowed_media_hosts
        was_refused = False

        def guarded_socket(address_info: Any) -> socket.socket:
            """Check the very address that is connected to, so that a name cannot resolve anew after the check."""
            nonlocal was_refused
            family, kind, protocol, _, (address, port, *_) = address_info
            if not (is_public(address) or is_allowed(allowed_hosts, hostname or "", address, port)):
                was_refused = True
                raise OSError("not public")
            return socket.socket(family, kind, protocol)

        connector = aiohttp.TCPConnector(socket_factory=guarded_socket, resolver=aiohttp.ThreadedResolver())
        try:
            async with (
                aiohttp.ClientSession(connector=connector, headers={"User-Agent": "trifocal"}) as session,
                session.get(url, allow_redirects=False, timeout=aiohttp.ClientTimeout(total=None)) as response,
            ):
                if response.status in _REDIRECT_STATUSES and "Location" in response.headers:
                    return _Redirect(urljoin(url, response.headers["Location"]))
                if response.status != 200:
                    raise FetchError(f"{hostname} answered {response.status}")
                return await self._read(response)
        except aiohttp.ClientConnectorError:
            if not was_refused:
                raise
        raise FetchError(f"the address of {hostname} is not public; to allow it, name it in --allowed-media-hosts")

    async def _read(self, response: Any) -> bytes:
        """Return a response's body. Bytes are counted as they are decompressed, whatever length it declares."""
        self._check_size(response.content_length or 0)
        chunks = []
        size = 0
        taken = 0
        async for chunk in response.content.iter_chunked(_CHUNK_BYTES):
            self._check_size(len(chunk))
            self._bytes_left -= len(chunk)
            chunks.append(chunk)
            size += len(chunk)
            if size > taken:  # all that is announced at once, so that the budget does not fill with halves
                more = max(size, response.content_length or 0) - taken
                with self._timeout_stopped():
                    await self._memory.take(more)
                taken += more
        return await join_bytes(chunks)

    @contextmanager
    def _timeout_stopped(self) -> Iterator[None]:
        now = asyncio.get_running_loop().time
        deadline = self._timeout.when()
        if deadline is not None and not self._timeout.expired():
            self._seconds_left = deadline - now()
            self._timeout.reschedule(None)
        self._memory_waiters += 1
        try:
            yield
        finally:
            self._memory_waiters -= 1
            if self._is_fetching and not self._memory_waiters and not self._timeout.expired():
                self._timeout.reschedule(now() + self._seconds_left)

    def _check_size(self, size: int) -> None:
        if size > self._bytes_left:
            limit = self._options.max_media_bytes
            raise FetchError(f"it exceeds maximum allowed size of {limit} bytes (--max-media-bytes)")
