"""Finds the folders of the adapters that requests may choose."""

from collections.abc import Iterable
from pathlib import Path

from trifocal_router.model_files import CheckpointError, check_lora_module, find_adapter
from trifocal_router.options import LoraModule


def find_lora_modules(modules: Iterable[LoraModule]) -> dict[str, Path]:
    """Return each adapter's folder by its name, downloading it if need be. Raise for one that cannot be served."""
    folders = {}
    for module in modules:
        try:
            folders[module.name] = find_adapter(module.path, module.revision)
        except CheckpointError as error:
            raise CheckpointError(f"for the name {module.name!r}, {error}") from error
        check_lora_module(module.name, folders[module.name])
    return folders
