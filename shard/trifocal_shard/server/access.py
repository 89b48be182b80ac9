"""Who may call a shard over TCP."""

import hmac
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc

from trifocal_proto import token_metadata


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


def listen(server: grpc.aio.Server, address: str, certificate: Path | None, key: Path | None) -> None:
    if certificate and key:
        server.add_secure_port(address, grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())]))
    else:
        server.add_insecure_port(address)
