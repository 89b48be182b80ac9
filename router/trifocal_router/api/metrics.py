"""The routes that a monitor polls: `/metrics` and `/version`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from trifocal_router.api.transport import engine_of
from trifocal_router.telemetry.metrics import REGISTRY

routes = APIRouter()

# Writing the series holds the GIL. With one thread for all scrapes, the event loop waits for it behind one at most.
_SCRAPE_THREAD = ThreadPoolExecutor(1, "scrape")


@routes.get("/metrics", response_class=Response)
async def scrape(http_request: HttpRequest) -> Response:
    await engine_of(http_request).update_gauges()
    content = await asyncio.get_running_loop().run_in_executor(_SCRAPE_THREAD, generate_latest, REGISTRY)
    return Response(content, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@routes.get("/version")
async def version() -> dict[str, str]:
    """Return Trifocal's version, in the form in which vLLM returns its own."""
    return {"version": metadata.version("trifocal")}
