"""Writes a response for HTTP, whole or as numbered events. What may be large is written on a worker thread."""

from collections.abc import Callable
from functools import partial
from itertools import count

from trifocal_router.api.exchange import Exchange, listed_tokens
from trifocal_router.api.fields import Json
from trifocal_router.api.monitoring import note_error
from trifocal_router.api.openai.errors import error_reply
from trifocal_router.api.responses.output import Event
from trifocal_router.api.responses.reply import ResponseReply
from trifocal_router.api.transport import Write, event_bytes
from trifocal_router.errors import RequestError
from trifocal_router.fairness.workers import join_bytes
from trifocal_router.generation import read_tokens

_INLINE_LISTED_TOKENS = 64  # an event that lists no more is not worth a thread


class ResponseWriter:
    """Writes one response. Call either `whole` or `write_events`, once."""

    def __init__(self, exchange: Exchange, reply: ResponseReply, settings: bytes) -> None:
        """`settings` is the JSON of the fields that repeat the request."""
        self.generation = reply.generation
        self._exchange = exchange
        self._reply = reply
        self._settings = settings
        self._sequence_numbers = count()

    async def whole(self) -> bytes:
        """Wait for the answer, and return the response's JSON."""
        await self.generation.result()
        return await join_bytes(await self._with_settings(self._reply.whole))

    async def write_events(self, write: Write) -> None:
        for event_type in "response.created", "response.in_progress":
            await self._write_response(write, event_type, self._reply.in_progress)
        try:
            await self._write_output(write)
        except RequestError as error:
            await self._write_failure(write, error)
        else:
            await self._write_response(write, f"response.{self._reply.final_status}", self._reply.ended)

    async def _write_output(self, write: Write) -> None:
        reader = read_tokens([self.generation])
        while reader.has_more:
            await reader.wait()
            encoded = []  # of several tokens only if the router or the client has fallen behind
            try:
                for _, token in reader.take():
                    for event in self._reply.output.add(token):
                        encoded.append(await self._encode(event))
            except RequestError:
                await write(b"".join(encoded))  # so that no number is missing
                raise
            if encoded:
                await write(b"".join(encoded))

    async def _write_failure(self, write: Write, error: RequestError) -> None:
        """Write an `error` event.

        It has the error's fields twice: as its type defines them, and where they make OpenAI's SDKs raise.
        """
        note_error(error)
        details = error_reply(error).body["error"]
        await write(await self._encode(Event("error", details | {"error": details})))
        await self._write_response(write, "response.failed", partial(self._reply.failed, details))

    async def _write_response(self, write: Write, event_type: str, build: Callable[[], Json]) -> None:
        name = event_type.encode()
        number = next(self._sequence_numbers)
        start = b'event: %b\ndata: {"type":"%b","sequence_number":%d,"response":' % (name, name, number)
        await write(await join_bytes([start, *await self._with_settings(build), b"}\n\n"]))

    async def _with_settings(self, build: Callable[[], Json]) -> list[bytes]:
        """Return the pieces of one JSON object, which has the fields that `build` returns and then the settings."""
        own = await self._exchange.encode(listed_tokens([self.generation]), build, is_event=True)
        return [own[:-1], b",", self._settings[1:]]

    async def _encode(self, event: Event) -> bytes:
        fields = event.fields | {"type": event.type, "sequence_number": next(self._sequence_numbers)}
        data: Json | bytes = fields
        if event.listed_tokens > _INLINE_LISTED_TOKENS:
            data = await self._exchange.encode(event.listed_tokens, lambda: fields, is_event=True)
        return b"event: %b\n%b" % (event.type.encode(), event_bytes(data))
