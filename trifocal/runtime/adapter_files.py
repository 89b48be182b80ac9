"""Finds the folders of the adapters that requests may choose."""

from collections.abc import Iterable
from pathlib import Path

from trifocal_router.model_files import ADAPTER_FILES, CheckpointError, check_lora_module, find_adapter
from trifocal_router.options import LoraModule


def find_lora_modules(modules: Iterable[LoraModule]) -> dict[str, Path]:
    """Return each adapter's folder by its name, downloading it if need be. Raise for one that cannot be served."""
    folders = {}
    for module in modules:
        try:
            folder = find_adapter(module.path, module.revision)
        except CheckpointError as error:
            raise CheckpointError(f"for the name {module.name!r}, {error}") from error
        check_lora_module(module.name, folder)
        for file in ADAPTER_FILES:
            if not (folder / file).is_file():
                raise CheckpointError(f"the adapter {module.name!r}: {folder} has no {file}")
        folders[module.name] = folder
    return folders
