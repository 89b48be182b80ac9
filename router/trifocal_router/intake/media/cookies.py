"""The cookies of one fetch."""

from collections.abc import Iterable
from email.message import Message
from http.cookiejar import CookieJar, DefaultCookiePolicy
from types import SimpleNamespace
from urllib.request import Request

from yarl import URL

_MAX_CHARACTERS = 1 << 15  # of all the Set-Cookie headers that are read, since they are parsed on the event loop


class Cookies:
    """Sends cookies back as a browser does: unchanged, and only to their own host or domain, path and scheme."""

    def __init__(self) -> None:
        self._jar = CookieJar(DefaultCookiePolicy(strict_ns_domain=DefaultCookiePolicy.DomainStrictNonDomain))
        self._characters_left = _MAX_CHARACTERS

    def keep(self, url: URL, set_cookie_headers: Iterable[str]) -> None:
        headers = Message()
        for value in set_cookie_headers:
            if len(value) <= self._characters_left:
                self._characters_left -= len(value)
                headers["Set-Cookie"] = value
        self._jar.extract_cookies(SimpleNamespace(info=lambda: headers), _request(url))  # type: ignore[arg-type]

    def headers_for(self, url: URL) -> dict[str, str]:
        request = _request(url)
        self._jar.add_cookie_header(request)
        return dict(request.header_items())


def _request(url: URL) -> Request:
    return Request(str(url.with_user(None)))
