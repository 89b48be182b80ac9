"""Finds the images and documents in a folder, its subfolders and the folders that it links to."""

import stat
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".gif", ".tif", ".tiff", ".bmp"),
    *(".avif", ".heic", ".heif", ".hif", ".pbm", ".pgm", ".ppm", ".pnm", ".pdf"),
}


class Found(NamedTuple):
    """An image, a document, or something that may hold images but cannot be read."""

    name: Path  # within the folder
    error: str = ""


def list_images(root: Path, warn: Callable[[str], None]) -> list[Found]:
    """Return a folder's images and documents in the order of their names, and tell `warn` of all that is left out."""
    search = _Search(root, warn)
    search.run()
    if search.left_out:
        counts = ", ".join(f"{count} {kind}" for kind, count in search.left_out.most_common())
        warn(f"Left out what is hidden or has no image's or document's suffix: {counts}.")
    return sorted(search.found)


class _Search:
    """Reads each folder once. Links come last, so a folder that has a path without links is named by that path."""

    def __init__(self, root: Path, warn: Callable[[str], None]) -> None:
        self.found: list[Found] = []
        self.left_out: Counter[str] = Counter()  # by suffix, or as "hidden"
        self._root = root
        self._warn = warn
        self._waiting = deque([root])

    def run(self) -> None:
        above_root = self._root.resolve().parents
        read_as: dict[Path, Path] = {}  # by real path
        while self._waiting:
            folder = self._waiting.popleft()
            real = folder.resolve()
            if real in read_as:
                self._warn(f"Left out {folder}, which is the same folder as {read_as[real]}.")
            elif real in above_root:
                self._warn(f"Left out {folder}, which links to a folder above {self._root}.")
            else:
                read_as[real] = folder
                self._read(folder)

    def _read(self, folder: Path) -> None:
        try:
            paths = sorted(folder.iterdir())
        except OSError as error:
            if folder == self._root:
                raise
            self._add(folder, f"cannot read the folder: {error}")
            return
        for path in paths:
            self._visit(path)

    def _visit(self, path: Path) -> None:
        if path.name.startswith("."):
            self.left_out["hidden"] += 1
            return
        suffix = path.suffix.lower()
        try:
            mode = path.stat().st_mode
        except OSError as error:  # a broken link, for instance to a disk that is not mounted
            if suffix in _SUFFIXES or not suffix:
                self._add(path, f"cannot read the file or folder: {error}")
            else:
                self._warn(f"Left out {path}, which cannot be read: {error.strerror}.")
            return
        if stat.S_ISDIR(mode) and path.is_symlink():
            self._waiting.append(path)
        elif stat.S_ISDIR(mode):
            self._waiting.appendleft(path)
        elif suffix not in _SUFFIXES:
            self.left_out[suffix or "without a suffix"] += 1
        elif stat.S_ISREG(mode):
            self._add(path)
        else:  # to open a pipe would wait for ever
            self._add(path, "it is not a regular file")

    def _add(self, path: Path, error: str = "") -> None:
        self.found.append(Found(path.relative_to(self._root), error))
