"""HTTP connections, with bounds on what a client may send, and hold, while the application has no request of it."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEAD_BYTES = 1 << 20


def bounded_protocol(head_seconds: float, max_idle_connections: int) -> type[asyncio.Protocol]:
    """Return uvicorn's protocol, but with limits on a request's head, in size and in time, and on idle connections.

    A connection is idle from a response until the next request begins. uvicorn's own timer for that stops at any byte,
    even an empty line or the rest of a body that was refused.
    """
    idle_timers: dict[HttpToolsProtocol, asyncio.TimerHandle] = {}  # the connection that is idle longest comes first

    def end_idleness(connection: HttpToolsProtocol) -> None:
        timer = idle_timers.pop(connection, None)
        if timer:
            timer.cancel()

    class BoundedProtocol(HttpToolsProtocol):
        _head_bytes = 0
        _head_timer: asyncio.TimerHandle | None = None  # while a head is awaited

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._await_head()

        def connection_lost(self, error: Exception | None) -> None:
            self._stop_timer()
            end_idleness(self)
            super().connection_lost(error)

        def data_received(self, data: bytes) -> None:
            if self._head_timer:
                self._head_bytes += len(data)
            super().data_received(data)
            if self._head_timer and self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The request's head is larger than {_MAX_HEAD_BYTES} bytes.")

        def on_message_begin(self) -> None:
            super().on_message_begin()
            end_idleness(self)
            if not self._head_timer:
                self._await_head()

        def on_headers_complete(self) -> None:
            self._stop_timer()
            super().on_headers_complete()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            has_next_request = self._head_timer or not self.cycle.response_complete
            if has_next_request or self.transport.is_closing():
                return
            self.headers.clear()  # which may be a megabyte
            idle_timers[self] = self.loop.call_later(self.timeout_keep_alive, self.transport.close)
            if len(idle_timers) > max_idle_connections:
                oldest = next(iter(idle_timers))
                end_idleness(oldest)
                oldest.transport.close()

        def _await_head(self) -> None:
            self._head_bytes = 0
            self._head_timer = self.loop.call_later(head_seconds, self.transport.close)

        def _stop_timer(self) -> None:
            if self._head_timer:
                self._head_timer.cancel()
                self._head_timer = None

    return BoundedProtocol
