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
from trifocal_router.intake.media.media_worker import Allowance, AllowanceError, MediaWorker
from trifocal_router.intake.media.pixel_cache import PixelCache
from trifocal_router.intake.media.prepare import PdfPageJob

_TEXT_CPU_SECONDS = 2  # for one page


class PdfWorker(MediaWorker):
    """Owns the worker process for PDFs. Without a processor it can only count pages."""

    memory_flag = "--pdf-memory-mb"
    first_cpu_seconds = 2

    def __init__(
        self, processor: Processor | None, memory_bytes: int, media_workers: int, extracts_text: bool = True
    ) -> None:
        super().__init__(PdfReader, processor, memory_bytes, media_workers)
        self._extracts_text = extracts_text

    async def count_pages(
        self, content: bytes | Path | SpooledFile, ticket: Ticket, clock: DecodeClock, subject: Subject
    ) -> int:
        job_content, stdin = _for_job(content)

        async def attempt(allowance: Allowance) -> int:
            return await self._run(CountPages(job_content), allowance, clock, stdin)

        return await self._with_growing_allowance(attempt, ticket, clock, subject)

    async def render(
        self, job: PdfPageJob, cache: PixelCache, ticket: Ticket, clock: DecodeClock, subject: Subject
    ) -> PreparedImage:
        """Return a page as the model takes it, with its text layer. Cancelling this ends the work at once."""
        content, stdin = _for_job(job.pdf.content)

        async def attempt(allowance: Allowance) -> PreparedImage:
            if cached := cache.get(job.key):  # another request has brought the same page meanwhile
                return cached
            allowance = allowance.plus(job.prepared_bytes)  # which intake has taken from another budget
            image = await self._run(RenderPage(content, job.number, job.limits), allowance, clock, stdin)
            if self._extracts_text:
                text = await self._extract_text(ExtractText(content, job.number), allowance.memory_bytes, clock, stdin)
                image = replace(image, text_layer=text)
            cache.put(job.key, image)
            return image

        return await self._with_growing_allowance(attempt, ticket, clock, subject)

    async def _extract_text(
        self, job: ExtractText, memory_bytes: int, clock: DecodeClock, stdin: BinaryIO | None
    ) -> str:
        """Return a page's text, or an empty string. It is a job of its own, so that no failure costs the page."""
        with clock.optional_work() as seconds_left, suppress(UnusableMediaError, AllowanceError):
            if seconds_left > 0:
                return await self._run(
                    job, Allowance(memory_bytes, _TEXT_CPU_SECONDS), DecodeClock(seconds_left), stdin
                )
        return ""


def _for_job(content: bytes | Path | SpooledFile) -> tuple[JobContent, BinaryIO | None]:
    """Return what a job says of a file's content, and the job's standard input."""
    if isinstance(content, SpooledFile):
        return None, content.file
    return content, None
