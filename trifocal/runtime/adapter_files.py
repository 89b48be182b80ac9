"""Finds the folders of the adapters that requests may choose."""

from collections.abc import Iterable
from pathlib import Path

from trifocal_router.model_files import ADAPTER_FILES, CheckpointError, check_lora_module, find_adapter
from trifocal_router.options import LoraModule

FilesVersion = list[tuple[int, int, int]]  # each file's inode, size and time of writing


def find_lora_modules(modules: Iterable[LoraModule]) -> dict[str, Path]:
    """Return each adapter's folder by its name, downloading it if need be. Raise for one that cannot be served."""
    folders = {}
    for module in modules:
        try:
            folder = find_adapter(module.path, module.revision)
        except CheckpointError as error:
            raise CheckpointError(f"for the name {module.name!r}, {error}") from error
        check_lora_module(module.name, folder)
        folders[module.name] = folder
    return folders


def files_version(folder: Path) -> FilesVersion | None:
    """Return what changes whenever an adapter is saved again, or None if a file is missing."""
    try:
        statuses = [(folder / name).stat() for name in ADAPTER_FILES]
    except OSError:
        return None
    return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]
