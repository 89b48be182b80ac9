"""An aiohttp connector that bounds a response's whole head. aiohttp bounds only each header, and their number."""

import asyncio
from functools import partial
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler

_MAX_HEAD_BYTES = 1 << 19


class _BoundedHandler(ResponseHandler):
    _head_bytes = 0
    _has_head = False

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._has_head:
            return
        self._head_bytes += len(data)
        if self._head_bytes > _MAX_HEAD_BYTES:
            self.set_exception(ValueError(f"the response's headers have more than {_MAX_HEAD_BYTES >> 10} KiB"))
            self.close()

    def feed_data(self, data: Any, size: int = 0) -> None:
        """Take a head that has been parsed. One with a status below 200 is followed by another."""
        head, _ = data
        self._has_head = head.code >= 200
        super().feed_data(data, size)


class BoundedConnector(aiohttp.TCPConnector):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._factory: Any = partial(_BoundedHandler, loop=asyncio.get_running_loop())
