"""The pages that the benchmarks read. They are from Debian's manuals, on which nothing was tuned."""

import gzip
import io
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pypdfium2

_FOLDER = Path(__file__).parent.parent / "build" / "manuals"
_SCAN_DPI = 200


class Manual(NamedTuple):
    package: str
    file_name: str


class Page(NamedTuple):
    manual: Manual
    number: int  # from 1
    is_scanned: bool = False

    def __str__(self) -> str:
        return f"{self.manual.file_name}, page {self.number}"

    def as_pdf(self) -> bytes:
        """Return a PDF of this page alone. A scanned one has a grey JPEG of the page, and no text."""
        manual = pypdfium2.PdfDocument(_content_of(self.manual))
        file = io.BytesIO()
        if self.is_scanned:
            picture = manual[self.number - 1].render(scale=_SCAN_DPI / 72, grayscale=True).to_pil()
            picture.save(file, "PDF", resolution=_SCAN_DPI)
        else:
            alone = pypdfium2.PdfDocument.new()
            alone.import_pages(manual, [self.number - 1])
            alone.save(file)
        return file.getvalue()


_POLICY = Manual("debian-policy", "policy.pdf")
_FHS = Manual("debian-policy", "fhs-3.0.pdf")
_REFERENCE = Manual("developers-reference", "developers-reference.pdf")
_FAQ = Manual("debian-faq", "debian-faq.en.pdf")
_DEBMAKE = Manual("debmake-doc", "debmake-doc.en.pdf")
_GNUPLOT = Manual("gnuplot-doc", "gnuplot.pdf")
_OCTAVE = Manual("octave-doc", "octave.pdf")

# The numbers are those of Debian 12's editions. On the policy's page 40 the model loops, which is too easy.
PAGES = {
    "Prose": [Page(_POLICY, 41), *(Page(manual, 40) for manual in (_REFERENCE, _FAQ, _GNUPLOT, _OCTAVE))],
    "Tables": [Page(_FHS, 12), Page(_FHS, 15), Page(_DEBMAKE, 69), Page(_OCTAVE, 916)],
    "Scans": [Page(_REFERENCE, 40, is_scanned=True), Page(_GNUPLOT, 40, is_scanned=True)],
}


def _content_of(manual: Manual) -> bytes:
    """Return a manual's PDF. Its package is downloaded and unpacked once, and not installed."""
    unpacked = _FOLDER / manual.package
    if not unpacked.exists():
        _FOLDER.mkdir(parents=True, exist_ok=True)
        if subprocess.run(["apt-get", "download", "--quiet", "--quiet", manual.package], cwd=_FOLDER).returncode:
            sys.exit("The pages come from Debian's packages: run `apt-get update` first.")
        (package,) = _FOLDER.glob(f"{manual.package}_*.deb")
        subprocess.run(["dpkg", "--extract", package, unpacked], check=True)
    path = next(path for path in unpacked.rglob(f"{manual.file_name}*") if path.is_file())
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
