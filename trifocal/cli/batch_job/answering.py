"""Runs a job's entries through the engine, and its documents page by page."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from trifocal.cli.batch_job.adapters import AdapterStamp
from trifocal.cli.batch_job.entries import Entry
from trifocal.cli.batch_job.lines import Line, Lines
from trifocal.cli.batch_job.output import Record, answer_record, error_record
from trifocal.cli.batch_job.page_queue import PageQueue
from trifocal.offline.background import BackgroundEngine
from trifocal_router.api.openai.reply import ChatReply
from trifocal_router.api.openai.request import ChatBody
from trifocal_router.document import Document, held_bytes
from trifocal_router.errors import GenerationError, InvalidRequestError, OriginError
from trifocal_router.generation import Generation
from trifocal_router.intake.documents.opener import DocumentFoundError
from trifocal_router.pages import PageChoice
from trifocal_router.request import ImageItem, Request, is_url
from trifocal_router.structured.constraint import tools_of
from trifocal_router.structured.tools import Tools


class _Asked(NamedTuple):
    entry: Entry
    body: ChatBody
    tools: Tools | None
    page: Line | None = None


_Labelled = tuple[_Asked, Request]


class Answering:
    """Asks for each entry as if it were a picture. If intake finds a document, its pages come before other entries.

    So a document is known by its content, and is fetched, opened and hashed once while there is room.
    """

    def __init__(
        self,
        engine: BackgroundEngine,
        lines: Lines,
        defaults: dict[str, Any],
        page_defaults: dict[str, Any],
        stamps: Mapping[str, AdapterStamp],
    ) -> None:
        self._engine = engine
        self._lines = lines
        self._defaults = defaults
        self._page_defaults = page_defaults
        self._stamps = stamps
        self._pages = PageQueue[_Labelled](engine.engine.options.intake_bytes(engine.engine.info.device))
        self._invalid: list[Record] = []

    def records(self, entries: Iterable[Entry]) -> Iterator[Record]:
        """Yield a record for each missing line as it finishes. Those of entries that are no valid request come last."""
        with closing(self._engine.as_completed(self._requests(entries), self._pages)) as completed:
            for asked, future in completed:
                yield from self._records_of(asked, future)
                if asked.page:
                    self._pages.note_page_done(asked.entry.id)
                else:
                    self._pages.note_entry_done(asked.entry.id)
        yield from self._invalid

    def _requests(self, entries: Iterable[Entry]) -> Iterator[_Labelled]:
        for entry in entries:
            missing = self._lines.missing(entry.id)
            if not missing:
                continue
            try:
                labelled = self._ask_as_picture(entry)
            except InvalidRequestError as error:
                self._invalid += [error_record(line, error) for line in missing]
            else:
                yield labelled

    def _ask_as_picture(self, entry: Entry) -> _Labelled:
        asked, request = self._ask(entry, self._defaults)
        return asked, replace(request, refuses_documents=entry.lone_item is not None or "pages" in entry.fields)

    def _ask(self, entry: Entry, defaults: dict[str, Any]) -> _Labelled:
        body = entry.to_body(defaults)
        request = entry.to_request(body, self._engine.generation_config)
        return _Asked(entry, body, tools_of(request)), request

    def _records_of(self, asked: _Asked, future: Future[Generation]) -> list[Record]:
        try:
            if isinstance(found := future.exception(), DocumentFoundError):
                self._queue_pages(asked.entry, found.document)
                return []
            return [self._answer(asked, future.result())]
        except (InvalidRequestError, GenerationError, OriginError) as error:
            lines = [asked.page] if asked.page else self._lines.missing(asked.entry.id)
            return [error_record(line, error) for line in lines]

    def _answer(self, asked: _Asked, generation: Generation) -> Record:
        if not asked.page and any(line.page for line in self._lines.missing(asked.entry.id)):
            raise InvalidRequestError("the file was a document, and has been replaced by a picture")
        body = asked.body
        has_details = body.logprobs or body.prompt_logprobs is not None or body.return_token_ids or body.return_stages
        engine = self._engine.engine
        name = engine.models.name_of(generation.prompt.adapter)
        reply = ChatReply(body, [generation], name, asked.tools, engine.prompts.tool_format)
        line = asked.page or Line(asked.entry.id)
        record = answer_record(line, generation, reply if asked.tools or has_details else None)
        if name in self._stamps:
            record |= self._stamps[name]._asdict()
        return record

    def _queue_pages(self, entry: Entry, document: Document) -> None:
        if entry.lone_item is None:
            raise InvalidRequestError(
                "`pages` is for a line with one `file` or `image`; in `messages`, each part can have its own"
            )
        fetched_bytes = held_bytes(document) if is_url(entry.lone_item.source) else 0
        if not self._pages.has_room(entry.id, fetched_bytes):
            self._pages.postpone(entry.id, self._ask_as_picture(entry))
            return
        self._lines.set_pages(entry.id, entry.page_numbers(document.page_count), document.page_count)
        asked, request = self._ask(entry, self._page_defaults)
        (item,) = request.prompt.media

        def page_request(line: Line) -> _Labelled:
            page = ImageItem(document, item.limits, PageChoice.read(line.page))
            return asked._replace(page=line), replace(request, prompt=replace(request.prompt, media=[page]))

        missing = self._lines.missing(entry.id)
        self._pages.add(entry.id, map(page_request, missing), len(missing), fetched_bytes)
