"""Counts and renders the pages of PDFs in a worker process, within a budget of memory."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from trifocal_models.processor import PreparedImage, Processor, UnusableMediaError
from trifocal_router.document import SpooledFile
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.intake.documents.pdf_job import CountPages, ExtractText, JobContent, PdfReader, RenderPage
from trifocal_router.intake.media.clock import DecodeClock, Subject
from trifocal_router.intake.media.media_worker import MediaWorker
from trifocal_router.intake.media.pixel_cache import PixelCache
from trifocal_router.intake.media.prepare import PdfPageJob
from trifocal_router.worker_process import JobMemoryError

_TEXT_SECONDS = 5  # for one page


class PdfWorker(MediaWorker):
    """Owns the worker process for PDFs. Without a processor it can only count pages."""

    memory_flag = "--pdf-memory-mb"

    def __init__(self, processor: Processor | None, memory_bytes: int, media_workers: int) -> None:
        super().__init__(PdfReader, processor, memory_bytes, media_workers)

    async def count_pages(
        self, content: bytes | Path | SpooledFile, ticket: Ticket, clock: DecodeClock, subject: Subject
    ) -> int:
        job_content, stdin = _for_job(content)

        async def attempt(memory_bytes: int) -> int:
            return await self._run(CountPages(job_content), memory_bytes, clock, stdin)

        return await self._with_growing_memory(attempt, ticket, clock, subject)

    async def render(
        self, job: PdfPageJob, cache: PixelCache, ticket: Ticket, clock: DecodeClock, subject: Subject
    ) -> PreparedImage:
        """Return a page as the model takes it, with its text layer. Cancelling this ends the work at once."""
        content, stdin = _for_job(job.pdf.content)

        async def attempt(memory_bytes: int) -> PreparedImage:
            if cached := cache.get(job.key):  # another request has brought the same page meanwhile
                return cached
            memory_bytes += job.prepared_bytes  # which intake has taken from another budget
            image = await self._run(RenderPage(content, job.number, job.limits), memory_bytes, clock, stdin)
            text = await self._extract_text(ExtractText(content, job.number), memory_bytes, clock, stdin)
            image = replace(image, text_layer=text)
            cache.put(job.key, image)
            return image

        return await self._with_growing_memory(attempt, ticket, clock, subject)

    async def _extract_text(
        self, job: ExtractText, memory_bytes: int, clock: DecodeClock, stdin: BinaryIO | None
    ) -> str:
        """Return a page's text, or an empty string. It is a job of its own, so that no failure costs the page."""
        with clock.optional_work() as seconds_left, suppress(UnusableMediaError, JobMemoryError):
            if seconds_left > 0:
                return await self._run(job, memory_bytes, DecodeClock(min(seconds_left, _TEXT_SECONDS)), stdin)
        return ""


def _for_job(content: bytes | Path | SpooledFile) -> tuple[JobContent, BinaryIO | None]:
    """Return what a job says of a file's content, and the job's standard input."""
    if isinstance(content, SpooledFile):
        return None, content.file
    return content, None
