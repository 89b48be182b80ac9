"""Opens the documents among a request's images, and finds the pages that each part stands for."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from trifocal_models.processor import UnusableMediaError
from trifocal_router.document import Document, Page, Pdf, SpooledFile, Tiff, has_pages
from trifocal_router.errors import InvalidRequestError
from trifocal_router.fairness.budget import Account
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.fairness.workers import Workers
from trifocal_router.intake.costs import inspect_seconds
from trifocal_router.intake.documents.formats import DocumentFormat, format_of
from trifocal_router.intake.documents.pdf_worker import PdfWorker
from trifocal_router.intake.media.clock import DecodeClock, Subject, refusal
from trifocal_router.intake.media.files import content_of, digest_of, open_content
from trifocal_router.intake.media.images import page_directories
from trifocal_router.pages import ALL_PAGES, PageChoice
from trifocal_router.request import FileSource, ImageItem, MediaItem

T = TypeVar("T")

_MAX_SENT_BYTES = 1 << 20  # of a PDF that goes to the worker process with each job; a larger one is spooled
_SECONDS_PER_HEAD = 1e-4


class DocumentFoundError(InvalidRequestError):
    """A request that `refuses_documents` has one. Its caller can ask for each page, without opening it again."""

    def __init__(self, document: Document) -> None:
        super().__init__("the request has a document")
        self.document = document


class DocumentOpener:
    """Reads what all of a document's pages need, once: its bytes, its digest, and how many pages there are."""

    def __init__(self, pdfs: PdfWorker, workers: Workers) -> None:
        self._pdfs = pdfs
        self._workers = workers

    async def open_all(self, media: Sequence[MediaItem], files: Account, clock: DecodeClock) -> list[Document | None]:
        """Return the document behind each of a prompt's fetched media, or None for what is no document."""
        formats = await self._formats_of(media, files.ticket)
        opened: dict[int | Path, Document] = {}  # parts that choose pages from one file share it
        documents: list[Document | None] = []
        for subject, file_format in zip(Subject.of_each(media), formats, strict=True):
            source = subject.item.source
            if file_format is None:
                documents.append(source if isinstance(source, Document) else None)
                continue
            key = source if isinstance(source, Path) else id(source)
            if key not in opened:
                if isinstance(source, str):
                    await files.take(len(source) * 3 // 4)  # what its base64 holds
                opened[key] = await self._open(subject, file_format, files.ticket, clock)
            documents.append(opened[key])
        return documents

    async def count_pages(self, item: MediaItem, file_format: DocumentFormat, clock: DecodeClock) -> int:
        """Return how many pages a fetched file has, without reading all of it."""
        subject = Subject(item, 1)
        ticket = Ticket()
        content = await self._on_thread(partial(_content_of, item, clock), subject, ticket, clock)
        if file_format is DocumentFormat.PDF:
            return await self._pdfs.count_pages(content, ticket, clock, subject)
        return len(await self._on_thread(partial(_directories_of, content, clock), subject, ticket, clock))

    async def _formats_of(self, media: Sequence[MediaItem], ticket: Ticket) -> list[DocumentFormat | None]:
        sources = [item.source if item.kind == "image" else None for item in media]

        def read_formats() -> list[DocumentFormat | None]:
            return [format_of(source) if isinstance(source, FileSource) else None for source in sources]

        if len(sources) <= 1 and not any(isinstance(source, Path) for source in sources):
            return read_formats()  # which is quicker than the way to a thread
        return await self._workers.run(ticket, len(sources) * _SECONDS_PER_HEAD, read_formats)

    async def _open(
        self, subject: Subject, file_format: DocumentFormat, ticket: Ticket, clock: DecodeClock
    ) -> Document:
        def read_tiff() -> Tiff:
            content = _content_of(subject.item, clock)
            return Tiff(content, digest_of(content), _directories_of(content, clock))

        def read_pdf() -> tuple[bytes | Path | SpooledFile, bytes]:
            content = _content_of(subject.item, clock)
            return _spooled_if_large(content), digest_of(content)

        if file_format is DocumentFormat.TIFF:
            return await self._on_thread(read_tiff, subject, ticket, clock)
        content, digest = await self._on_thread(read_pdf, subject, ticket, clock)
        return Pdf(content, digest, await self._pdfs.count_pages(content, ticket, clock, subject))

    async def _on_thread(self, read: Callable[[], T], subject: Subject, ticket: Ticket, clock: DecodeClock) -> T:
        def job() -> T:
            with clock.running(subject):
                return read()

        return await self._workers.run(ticket, inspect_seconds(subject.item), job)


def pages_of(subject: Subject, document: Document | None) -> list[range]:
    """Return the pages that a part stands for. Anything but a document has one."""
    choice = subject.item.pages if isinstance(subject.item, ImageItem) else None
    if choice is None or (choice.only_for_documents and not has_pages(document)):
        choice = ALL_PAGES
    return chosen_pages(subject, choice, document.page_count if document else 1)


def chosen_pages(subject: Subject, choice: PageChoice, page_count: int) -> list[range]:
    """Return the chosen pages, or refuse the part if its file lacks one."""
    try:
        return choice.among(page_count)
    except UnusableMediaError as error:
        raise refusal(subject, str(error)) from None


def page_items(item: MediaItem, document: Document | None, pages: list[range]) -> list[MediaItem]:
    """Return the items that take a part's place."""
    if document is None or not isinstance(item, ImageItem):
        return [item]
    numbers = [number for span in pages for number in span]
    return [replace(item, source=Page(document, number, not index), pages=None) for index, number in enumerate(numbers)]


def _content_of(item: MediaItem, clock: DecodeClock) -> bytes | Path:
    assert isinstance(item.source, FileSource)
    return content_of(item.source, clock.check)


def _directories_of(content: bytes | Path, clock: DecodeClock) -> list[int]:
    with open_content(content) as file:
        return page_directories(file, clock.check)


def _spooled_if_large(content: bytes | Path) -> bytes | Path | SpooledFile:
    if isinstance(content, bytes) and len(content) > _MAX_SENT_BYTES:
        with suppress(OSError):  # with no room on the disk, it is only slower
            return SpooledFile(content)
    return content
