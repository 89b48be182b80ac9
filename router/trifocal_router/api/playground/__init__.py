"""The browser playground at `/ui`: the files of this folder, served as they are."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import RedirectResponse

routes = APIRouter(prefix="/ui")

# Not left to `mimetypes`, which asks the host: a browser refuses a module that comes with the wrong type.
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FOLDER = Path(__file__).parent
_ASSETS = {file.name: file for file in _FOLDER.iterdir() if file.suffix in _MEDIA_TYPES}
_CONTENT_SECURITY_POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # so that the browser itself refuses to parse a string as HTML
]
_HEADERS = {
    "content-security-policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@routes.get("")
def page() -> Response:
    return Response((_FOLDER / "index.html").read_bytes(), media_type="text/html", headers=_HEADERS)


@routes.get("/")
def page_with_slash() -> Response:
    """Redirect to `/ui`, which the page's URLs need. The target is relative, as a proxy may have stripped a prefix."""
    return RedirectResponse("../ui")


@routes.get("/{name}")
def asset(name: str) -> Response:
    file = _ASSETS.get(name)
    if file is None:
        raise HTTPException(404)
    return Response(file.read_bytes(), media_type=_MEDIA_TYPES[file.suffix], headers=_HEADERS)
