"""Writes PDFs and multi-page TIFFs."""

import base64
import hashlib
import io
import struct
import zlib
from dataclasses import dataclass

LETTER = 612, 792  # in points
_FONTS = "/Font << /F1 << /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >> >>"
# What the PDF standard pads every password with.
_PASSWORD_PADDING = bytes.fromhex("28BF4E5E4E758A4164004E56FFFA01082E2E00B6D0683E802F0CA9FE6453697A")
_FILE_ID = bytes(range(16))
_PERMISSIONS = -44


@dataclass
class PdfPage:
    content: str = ""  # drawing operators, in which /F1 is Helvetica
    size: tuple[float, float] = LETTER
    entries: str = ""  # more of the page's dictionary, such as "/Rotate 90"
    resources: str = _FONTS


def text_page(text: str, size: tuple[float, float] = LETTER) -> PdfPage:
    """Return a page with a line for each of the text's. It may have the characters of Windows-1252."""
    lines = "".join(f"<{line.encode('cp1252').hex()}> Tj T* " for line in text.splitlines())
    return PdfPage(f"BT /F1 11 Tf 14 TL 50 {size[1] - 60} Td {lines}ET", size)


def pdf_of(texts: list[str]) -> bytes:
    """Return a PDF with a page for each text."""
    return pdf_file([text_page(text) for text in texts])


def pdf_file(
    pages: list[PdfPage | None],
    objects: tuple[bytes, ...] = (),
    catalog: str = "",
    user_password: str | None = None,
) -> bytes:
    """Return a PDF. `objects` are numbered from 3, for pages to refer to, and a page that is None is missing.

    With a `user_password`, which may be empty, it is encrypted and also has an owner's password.
    """
    key, encryption = (b"", "") if user_password is None else _encryption(user_password)
    bodies = [f"<< /Type /Catalog /Pages 2 0 R {catalog} >>".encode(), b"", *objects]
    kids = []
    for page in pages:
        number = len(bodies) + 1
        kids.append(f"{number} 0 R")
        if page is None:
            bodies.append(b"null")
            continue
        width, height = page.size
        bodies.append(
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {width} {height}] /Contents {number + 1} 0 R "
            f"/Resources << {page.resources} >> {page.entries} >>".encode()
        )
        content = zlib.compress(page.content.encode())
        if key:
            content = _rc4(hashlib.md5(key + struct.pack("<I", number + 1)[:3] + bytes(2)).digest()[:10], content)
        bodies.append(pdf_stream(content, "/Filter /FlateDecode"))
    bodies[1] = f"<< /Type /Pages /Count {len(pages)} /Kids [{' '.join(kids)}] >>".encode()

    file = io.BytesIO()
    file.write(b"%PDF-1.7\n")
    table = f"xref\n0 {len(bodies) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(bodies, start=1):
        table += f"{file.tell():010} 00000 n \n"
        file.write(b"%d 0 obj\n%b\nendobj\n" % (number, body))
    trailer = f"<< /Size {len(bodies) + 1} /Root 1 0 R {encryption} >>"
    file.write(f"{table}trailer\n{trailer}\nstartxref\n{file.tell()}\n%%EOF\n".encode())
    return file.getvalue()


def pdf_stream(data: bytes, entries: str = "") -> bytes:
    return b"<< /Length %d %b >>\nstream\n%b\nendstream" % (len(data), entries.encode(), data)


def endless_pdf() -> bytes:
    """Return a small PDF whose page takes hours to draw, in little memory: it has many costly shadings."""
    shading = "<< /ShadingType 1 /ColorSpace /DeviceGray /Matrix [612 0 0 792 0 0] /Function 3 0 R >>"
    function = pdf_stream(b"{ add " + b"sin " * 20_000 + b"}", "/FunctionType 4 /Domain [0 1 0 1] /Range [0 1]")
    return pdf_file([PdfPage("/S sh " * 1000, resources=f"/Shading << /S {shading} >>")], (function,))


def tiff_of(images, **options) -> bytes:
    """Return a TIFF with a page for each PIL image."""
    file = io.BytesIO()
    first, *others = (image.copy() for image in images)  # saving leaves its settings on an image
    first.save(file, "TIFF", save_all=True, append_images=others, **options)
    return file.getvalue()


def file_part(content: bytes, **fields) -> dict:
    """Return OpenAI's part for a file. `fields` go beside its `file_data`."""
    data = f"data:application/pdf;base64,{base64.b64encode(content).decode()}"
    return {"type": "file", "file": {"filename": "a.pdf", "file_data": data, **fields}}


def _encryption(user_password: str) -> tuple[bytes, str]:
    """Return the key of the standard security handler's second revision, and the trailer's entries for it."""

    def padded(password: str) -> bytes:
        return (password.encode() + _PASSWORD_PADDING)[:32]

    owner = _rc4(hashlib.md5(padded("owner")).digest()[:5], padded(user_password))
    key = hashlib.md5(padded(user_password) + owner + struct.pack("<i", _PERMISSIONS) + _FILE_ID).digest()[:5]
    user = _rc4(key, _PASSWORD_PADDING)
    handler = f"/Filter /Standard /V 1 /R 2 /O <{owner.hex()}> /U <{user.hex()}> /P {_PERMISSIONS}"
    return key, f"/Encrypt << {handler} >> /ID [<{_FILE_ID.hex()}> <{_FILE_ID.hex()}>]"


def _rc4(key: bytes, data: bytes) -> bytes:
    state = list(range(256))
    j = 0
    for i in range(256):
        j = (j + state[i] + key[i % len(key)]) % 256
        state[i], state[j] = state[j], state[i]
    result = bytearray()
    j = 0
    for count, byte in enumerate(data, start=1):
        i = count % 256
        j = (j + state[i]) % 256
        state[i], state[j] = state[j], state[i]
        result.append(byte ^ state[(state[i] + state[j]) % 256])
    return bytes(result)
