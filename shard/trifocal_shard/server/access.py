"""Who may call a shard: anyone who can open its Unix socket, or over TCP whoever has the shared token."""

import hmac
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc

from trifocal_proto import CHANNEL_OPTIONS, KEEPALIVE_OPTIONS, TOKEN_VARIABLE, token_metadata


class TokenGuard(grpc.aio.ServerInterceptor):
    """Refuses a call without the shared token, before its message is read."""

    def __init__(self, token: str) -> None:
        ((self._key, self._value),) = token_metadata(token)

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        given = dict(details.invocation_metadata or ()).get(self._key, b"")
        if hmac.compare_digest(given, self._value):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: Any, context: grpc.aio.ServicerContext) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is wrong")


def new_server(address: str) -> grpc.aio.Server:
    if address.startswith("unix:"):
        return grpc.aio.server(options=CHANNEL_OPTIONS)
    options = [*CHANNEL_OPTIONS, *KEEPALIVE_OPTIONS, ("grpc.so_reuseport", 0)]
    return grpc.aio.server(options=options, interceptors=[TokenGuard(os.environ[TOKEN_VARIABLE])])


def listen(server: grpc.aio.Server, address: str, certificate: Path | None, key: Path | None) -> None:
    if certificate and key:
        server.add_secure_port(address, grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())]))
    else:
        server.add_insecure_port(address)
