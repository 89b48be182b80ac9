"""`trifocal serve`: the engine behind an HTTP port."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager

import uvicorn
import uvloop
from fastapi import FastAPI

from trifocal.runtime.launcher import Launched, launch, resolve
from trifocal.runtime.supervisor import RemoteShards
from trifocal_router.api.app import create_app
from trifocal_router.model_files import find_checkpoint
from trifocal_router.options import KEY_VARIABLE, Options

logger = logging.getLogger(__name__)

UNREAD_SECONDS = 60  # after which a client that reads nothing is dropped


class ListenError(Exception):
    pass


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `_run` handles them, because it has more to stop than this server


def serve(options: Options, hostname: str, port: int, grace_seconds: float, remote: RemoteShards | None = None) -> None:
    """Run until SIGINT, or until requests have finished after SIGTERM, for which they get `grace_seconds`."""
    _listen(hostname, port).close()  # a port in use should not come to light only after a long download
    if remote:
        checkpoint = find_checkpoint(str(options.model_id), options.revision, ranks=None)
    else:
        options, checkpoint = resolve(options)
    with contextlib.suppress(asyncio.CancelledError):
        uvloop.run(
            _run(create_app(options), launch(options, checkpoint, remote), _listen(hostname, port), grace_seconds)
        )


def _listen(hostname: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in hostname else socket.AF_INET
        listener = socket.create_server((hostname, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise ListenError(
            f"cannot listen on {hostname}:{port}: {reason}; choose another --port or --hostname"
        ) from error
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # which its connections inherit
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNREAD_SECONDS)
    return listener


async def _run(
    app: FastAPI, launching: AbstractAsyncContextManager[Launched], listener: socket.socket, grace_seconds: float
) -> None:
    loop, this_task = asyncio.get_running_loop(), asyncio.current_task()
    assert this_task is not None
    for stop_signal in signal.SIGINT, signal.SIGTERM:
        loop.add_signal_handler(stop_signal, this_task.cancel)
    config = uvicorn.Config(app, log_config=None, log_level="warning", lifespan="off", timeout_graceful_shutdown=2)
    server = _HttpServer(config)
    serving = asyncio.create_task(server.serve([listener]))
    terminated = loop.create_future()

    def terminate() -> None:
        loop.add_signal_handler(signal.SIGTERM, this_task.cancel)
        terminated.set_result(None)

    try:
        async with launching as (engine, failure):
            app.state.engine = engine
            loop.add_signal_handler(signal.SIGTERM, terminate)
            print(_invitation(listener, bool(engine.options.api_key)), flush=True)
            await asyncio.wait([failure, terminated], return_when=asyncio.FIRST_COMPLETED)
            engine.refuse_newcomers()
            if not failure.done() and (running := set(server.server_state.tasks)):
                logger.info("Waiting for %d requests to finish; signal again to stop at once", len(running))
                await asyncio.wait(running, timeout=grace_seconds)
            if failure.done():
                failure.result()
    finally:
        server.should_exit = True
        await serving


def _invitation(listener: socket.socket, has_key: bool) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    body = json.dumps({"messages": [{"role": "user", "content": "What is a trifocal lens?"}], "max_tokens": 64})
    key = f"${KEY_VARIABLE}" if KEY_VARIABLE in os.environ else "YOUR_KEY"
    headers = "-H 'Content-Type: application/json'" + has_key * f' -H "Authorization: Bearer {key}"'
    return f"Ready at {url}. Try:\ncurl {url}/v1/chat/completions {headers} -d '{body}'"
