"""Reads a PDF with PDFium. Only the worker process imports this."""

import ctypes
import mmap
from pathlib import Path

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c
from PIL import Image

from trifocal_models.processor import NO_PIXEL_LIMITS, PixelLimits, PreparedImage, Processor, Size, UnusableMediaError
from trifocal_router.intake.documents.pdf_job import JobContent
from trifocal_router.intake.media.files import open_content

_MAX_TEXT_CHARACTERS = 1 << 16
_STANDARD_INPUT = 0
_WHITE = 255, 255, 255, 255
_REASON_BY_ERROR = {
    pdfium_c.FPDF_ERR_PASSWORD: "it is a PDF that is locked with a password",
    pdfium_c.FPDF_ERR_SECURITY: "it is a PDF that is locked with a certificate or another unsupported scheme",
}


class PdfFile:
    """An open PDF. It lasts as long as its job's process does. Pages are counted from 1."""

    def __init__(self, content: JobContent) -> None:
        try:
            self._document = pdfium.PdfDocument(_in_memory(content))
        except pdfium.PdfiumError:
            damaged = "it is a PDF that is damaged, cut short or without pages"
            raise UnusableMediaError(_REASON_BY_ERROR.get(pdfium_c.FPDF_GetLastError(), damaged)) from None

    @property
    def page_count(self) -> int:
        return len(self._document)

    def prepare(self, number: int, processor: Processor, limits: PixelLimits) -> PreparedImage:
        return processor.prepare_resized(self.draw(number, processor, limits))

    def draw(self, number: int, processor: Processor, limits: PixelLimits = NO_PIXEL_LIMITS) -> Image.Image:
        """Draw a page at the size at which the model sees it."""
        self._document.init_forms()  # before any page is loaded
        page = self._page(number)
        width, height = page.get_size()  # of the crop box, after the rotation
        if not (width > 0 and height > 0):
            raise UnusableMediaError("this page of the PDF has no area: its crop box lies outside it")
        return self._render(page, processor.page_size(width, height, limits))

    def text(self, number: int) -> str:
        text_page = self._page(number).get_textpage()
        count = min(text_page.count_chars(), _MAX_TEXT_CHARACTERS)
        return text_page.get_text_range(count=count, errors="ignore")  # which drops lone surrogates

    def _page(self, number: int) -> pdfium.PdfPage:
        try:
            return self._document[number - 1]
        except pdfium.PdfiumError:
            raise UnusableMediaError("this page of the PDF is damaged or missing") from None

    def _render(self, page: pdfium.PdfPage, size: Size) -> Image.Image:
        """Draw a page at exactly this size, which may stretch it. `PdfPage.render` has one scale for both axes."""
        bitmap = pdfium.PdfBitmap.new_native(size.width, size.height, pdfium_c.FPDFBitmap_BGRx)
        bitmap.fill_rect(_WHITE, 0, 0, size.width, size.height)
        left = top = rotation = 0
        drawing = bitmap, page, left, top, size.width, size.height, rotation, pdfium_c.FPDF_ANNOT
        pdfium_c.FPDF_RenderPageBitmap(*drawing)
        if forms := self._document.formenv:
            pdfium_c.FPDF_RemoveFormFieldHighlight(forms)
            pdfium_c.FPDF_FFLDraw(forms, *drawing)
        image = Image.frombytes("RGB", size, bitmap.buffer, "raw", "BGRX")
        bitmap.close()
        return image


def _in_memory(content: JobContent) -> bytes | ctypes.Array:
    """Map a file, so that only what a page needs is read, and no position is shared with other jobs."""
    if isinstance(content, bytes):
        return content
    if isinstance(content, Path):
        with open_content(content) as file:
            return _mapped(file.fileno())
    return _mapped(_STANDARD_INPUT)


def _mapped(descriptor: int) -> ctypes.Array:
    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)  # ctypes takes only what it could write to
    return (ctypes.c_char * len(mapping)).from_buffer(mapping)
