"""The jobs that the worker process does on a PDF."""

from pathlib import Path
from typing import NamedTuple

from trifocal_models.processor import PixelLimits, PreparedImage, Processor, UnusableMediaError

JobContent = bytes | Path | None  # None for the job's standard input


class CountPages(NamedTuple):
    content: JobContent


class RenderPage(NamedTuple):
    content: JobContent
    number: int
    limits: PixelLimits


class ExtractText(NamedTuple):
    content: JobContent
    number: int


PdfJob = CountPages | RenderPage | ExtractText


class PdfReader:
    """Holds the model's processor. The helper process builds it once, and each job's process calls it once."""

    def __init__(self, processor: Processor | None) -> None:
        # Here, since PDFium is not thread-safe, and so is never loaded into the router's own process.
        from trifocal_router.intake.documents.pdf import PdfFile

        self._open = PdfFile
        self._processor = processor

    def __call__(self, job: PdfJob) -> int | PreparedImage | str | UnusableMediaError:
        try:
            pdf = self._open(job.content)
            if isinstance(job, CountPages):
                return pdf.page_count
            if isinstance(job, ExtractText):
                return pdf.text(job.number)
            assert self._processor
            return pdf.prepare(job.number, self._processor, job.limits)
        except UnusableMediaError as error:
            return error
