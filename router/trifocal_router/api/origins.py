"""Which web pages may use the server.

CORS alone only keeps a page from reading the answer. A browser sends a `text/plain` POST for any page without asking,
so the server must itself refuse to do the work.
"""

from collections.abc import Collection

from fastapi.middleware.cors import CORSMiddleware
from starlette.datastructures import Headers
from starlette.types import ASGIApp

from trifocal_router.errors import ForbiddenOriginError

# A page can add a header to a request for another origin only after a preflight, which only named origins pass.
_PLAYGROUND_HEADER = "x-trifocal-playground"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def parse_origins(flag: str | None) -> list[str]:
    """Return the origins that --cors-allow-origin names, written as browsers write them."""
    origins = [origin.strip().rstrip("/") for origin in (flag or "").split(",")]
    return [origin for origin in origins if origin]


def with_cors(app: ASGIApp, allowed_origins: Collection[str]) -> ASGIApp:
    """Return the application, wrapped so that pages of the allowed origins may read its answers."""
    if not allowed_origins:
        return app
    return CORSMiddleware(
        app, allow_origins=allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=["*"]
    )


def check_origin(headers: Headers, allowed_origins: Collection[str]) -> None:
    """Raise if a request comes from a page of another origin that is not among the allowed ones."""
    origin = headers.get("origin")
    if "*" in allowed_origins or origin in allowed_origins or not _is_cross_origin(headers):
        return
    page = f"the origin {origin[:200]!r}" if origin else "another origin"
    raise ForbiddenOriginError(f"a page of {page} may not use this server, unless --cors-allow-origin names it")


def _is_cross_origin(headers: Headers) -> bool:
    """Return whether a browser sent this request for a page that the server did not serve."""
    site = headers.get("sec-fetch-site")
    if site is not None:
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    if origin is None:
        return False  # the client is not a browser
    if origin == "null":
        return True  # a sandboxed frame or a local file
    # Browsers send Sec-Fetch-Site only over HTTPS and to localhost, and a proxy may have hidden the page's host.
    return not (_matches_host(origin, headers) or _PLAYGROUND_HEADER in headers)


def _matches_host(origin: str, headers: Headers) -> bool:
    """Return whether an origin has the host and port that the request was sent to, directly or through proxies."""
    scheme, _, origin_host = origin.lower().partition("://")
    default_port = _DEFAULT_PORTS.get(scheme)
    if default_port is None:
        return False
    hosts = ",".join(headers.getlist("host") + headers.getlist("x-forwarded-host")).lower().split(",")
    return any(host.strip().removesuffix(default_port) == origin_host for host in hosts)
