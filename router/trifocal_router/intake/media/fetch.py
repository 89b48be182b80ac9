"""Fetches the images and videos that a request names by URL."""

import asyncio
import ipaddress
import socket
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any
from urllib.parse import urljoin, urlsplit

from trifocal_router.errors import InvalidRequestError
from trifocal_router.options import Options
from trifocal_router.request import ChatPrompt, RawPrompt, map_sources

_MOST_REDIRECTS = 5
_AT_ONCE = 8  # for one request
_CARRIERS_OF_IPV4 = [ipaddress.ip_network(network) for network in ("::ffff:0:0/96", "64:ff9b::/96", "::/96")]


class FetchError(InvalidRequestError):
    pass


def urls_in(prompt: RawPrompt | ChatPrompt) -> list[str]:
    sources = [item.source for item in prompt.media]
    return [source for source in sources if isinstance(source, str) and is_url(source)]


def is_url(text: str) -> bool:
    return text[:64].lstrip().lower().startswith(("http://", "https://"))


def is_public(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:  # such as 2130706433, which the system would read as an address
        return False
    if isinstance(address, ipaddress.IPv6Address):
        if any(address in network for network in _CARRIERS_OF_IPV4):
            return is_public(str(ipaddress.IPv4Address(address.packed[-4:])))
        if address.sixtofour or address.teredo or address.is_site_local or address.is_reserved:
            return False
    return address.is_global and not address.is_multicast


class Fetcher:
    """For one request. Its limits on time and bytes are for all its URLs together."""

    def __init__(self, options: Options) -> None:
        self._options, self._bytes_left = options, options.max_media_bytes
        self._allowed = [host.strip().lower() for host in (options.allowed_media_hosts or "").split(",")]
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def with_files(self, prompts: Sequence[RawPrompt | ChatPrompt]) -> list[RawPrompt | ChatPrompt]:
        # Not at the top, as many servers never fetch; and not on the event loop, as it takes a while.
        await asyncio.to_thread(import_module, "aiohttp")
        seconds = self._options.media_timeout
        urls = dict.fromkeys(url for prompt in prompts for url in urls_in(prompt))
        tasks = {url: asyncio.create_task(self._fetch(url)) for url in urls}
        try:
            await asyncio.wait_for(asyncio.gather(*tasks.values()), seconds)
        except TimeoutError:
            raise FetchError(f"Could not fetch image: it took more than {seconds} s (--media-timeout)") from None
        finally:
            for task in tasks.values():
                task.cancel()

        def fetched(source: Any) -> Any:
            return tasks[source].result() if isinstance(source, str) and is_url(source) else source

        return [map_sources(prompt, fetched) for prompt in prompts]

    async def _fetch(self, url: str) -> bytes:
        import aiohttp

        async with self._turns:
            for _ in range(1 + _MOST_REDIRECTS):
                try:
                    result = await self._get(url.strip())
                except FetchError:
                    raise
                except (aiohttp.ClientError, OSError, ValueError) as error:
                    raise FetchError(f"Could not fetch image: {type(error).__name__}: {str(error)[:200]}") from error
                if isinstance(result, bytes):
                    return result
                url = result
        raise FetchError(f"Could not fetch image: it redirects more than {_MOST_REDIRECTS} times")

    async def _get(self, url: str) -> bytes | str:
        """The file, or where it is redirected to."""
        import aiohttp

        if not is_url(url):
            raise FetchError("Could not fetch image: it redirects to a URL that is neither http nor https")
        parts = urlsplit(url)
        refused: list[str] = []

        def guarded_socket(address_info: Any) -> socket.socket:
            """It sees the very address that is connected to, so a name cannot resolve anew after the check."""
            family, kind, protocol, _, (address, port, *_) = address_info
            if not (is_public(address) or self._is_allowed([parts.hostname or "", address], port)):
                refused.append(address)
                raise OSError("not public")
            return socket.socket(family, kind, protocol)

        connector = aiohttp.TCPConnector(socket_factory=guarded_socket, resolver=aiohttp.ThreadedResolver())
        try:
            async with (
                aiohttp.ClientSession(connector=connector, headers={"User-Agent": "trifocal"}) as session,
                session.get(url, allow_redirects=False, timeout=aiohttp.ClientTimeout(total=None)) as response,
            ):
                if response.status in (301, 302, 303, 307, 308) and "Location" in response.headers:
                    return urljoin(url, response.headers["Location"])
                if response.status != 200:
                    raise FetchError(f"Could not fetch image: {parts.hostname} answered {response.status}")
                return await self._read(response)
        except aiohttp.ClientConnectorError:
            if not refused:
                raise
        raise FetchError(
            f"Could not fetch image: the address of {parts.hostname} is not public; to allow it, name it in "
            "--allowed-media-hosts"
        )

    async def _read(self, response: Any) -> bytes:
        chunks = []
        fits = (response.content_length or 0) <= self._bytes_left
        while fits and (chunk := await response.content.read(1 << 20)):
            chunks.append(chunk)
            self._bytes_left -= len(chunk)
            fits = self._bytes_left >= 0
        if not fits:
            limit = self._options.max_media_bytes
            raise FetchError(
                f"Could not fetch image: it exceeds maximum allowed size of {limit} bytes (--max-media-bytes)"
            )
        return b"".join(chunks)

    def _is_allowed(self, names: Sequence[str], port: int) -> bool:
        for entry in filter(None, self._allowed):
            if any(entry in (name, f"{name}:{port}", f"[{name}]", f"[{name}]:{port}") for name in names):
                return True
            with suppress(ValueError):
                if ipaddress.ip_address(names[-1]) in ipaddress.ip_network(entry, strict=False):
                    return True
        return False
