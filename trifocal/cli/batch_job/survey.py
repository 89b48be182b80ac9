"""Counts the pages of a job's documents before the model is loaded, for the progress bar and for resuming.

What this cannot count, such as a URL or a damaged file, is found out when its turn comes.
"""

import asyncio
import itertools
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from trifocal.cli.batch_job.entries import Entry, local_format
from trifocal.cli.batch_job.lines import Lines
from trifocal.cli.batch_job.output import OutputFile
from trifocal_router.errors import RequestError
from trifocal_router.fairness.budget import Budget
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.fairness.workers import Workers
from trifocal_router.intake.documents.formats import DocumentFormat
from trifocal_router.intake.documents.opener import DocumentOpener
from trifocal_router.intake.documents.pdf_worker import PdfWorker
from trifocal_router.intake.media.clock import DecodeClock
from trifocal_router.intake.media.fetch import Fetcher
from trifocal_router.options import Options
from trifocal_router.request import ImageItem, MediaItem, RawPrompt, is_url

_ENTRIES_AT_ONCE = 16
_PDF_SECONDS = 10  # after which a count is not worth waiting for


def survey(entries: Iterable[Entry], lines: Lines, output: OutputFile, options: Options) -> None:
    """Tell `lines` of the documents' pages, and `output` of the older errors that a document now deserves to lose."""
    surveyor = _Surveyor(lines, output, options)
    remaining = iter(entries)
    try:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            while some := list(itertools.islice(remaining, _ENTRIES_AT_ONCE)):
                runner.run(surveyor.visit_all(some))
    finally:
        surveyor.close()


class _Surveyor:
    def __init__(self, lines: Lines, output: OutputFile, options: Options) -> None:
        workers = Workers()
        self._pdfs = PdfWorker(None, options.pdf_memory_mb << 20, workers.media_workers)
        self._opener = DocumentOpener(self._pdfs, workers)
        self._fetched = Budget(options.max_media_bytes)
        self._lines = lines
        self._output = output
        self._options = options

    def close(self) -> None:
        self._pdfs.stop("the pages have been counted")

    async def visit_all(self, entries: list[Entry]) -> None:
        await asyncio.gather(*map(self._visit, entries))

    async def _visit(self, entry: Entry) -> None:
        item = entry.lone_item
        if item is None or entry.id in self._output.refused_ids:
            return
        with suppress(RequestError):  # which the entry will meet again, and get a line for
            page_count = self._output.page_counts.get(entry.id) or await self._count_pages(entry, item)
            if page_count:
                self._lines.set_pages(entry.id, entry.page_numbers(page_count), page_count)

    async def _count_pages(self, entry: Entry, item: ImageItem) -> int | None:
        """Return how many pages an entry's file has, if it is a document and that is needed or cheap to learn."""
        file_format = local_format(item)
        if file_format is DocumentFormat.PDF or is_url(item.source) or entry.uses_file_key:
            self._output.retry_if_format_was_unknown(entry.id)
        if file_format is DocumentFormat.PDF and entry.id not in self._output.done_ids:
            return await self._opener.count_pages(item, DocumentFormat.PDF, DecodeClock(_PDF_SECONDS))
        if file_format is DocumentFormat.TIFF:
            return await self._count_tiff_pages(item)
        if entry.id in self._output.older_answer_ids and _is_url_of_a_tiff(item):
            with self._fetched.account(Ticket()) as files:
                (fetched,) = await Fetcher(self._options, files).fetch_all([RawPrompt("", [item])])
                (file,) = fetched.media
                return await self._count_tiff_pages(file) if local_format(file) is DocumentFormat.TIFF else None
        return None

    async def _count_tiff_pages(self, item: MediaItem) -> int | None:
        page_count = await self._opener.count_pages(
            item, DocumentFormat.TIFF, DecodeClock(self._options.decode_timeout)
        )
        return page_count if page_count > 1 else None


def _is_url_of_a_tiff(item: ImageItem) -> bool:
    with suppress(ValueError):
        return is_url(item.source) and urlsplit(item.source).path.lower().endswith((".tif", ".tiff"))
    return False
