"""vLLM's `LoRARequest`, and how an `LLM` finds or loads the adapter that one asks for."""

import itertools
import logging
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trifocal.offline.background import BackgroundEngine
from trifocal_router.errors import InvalidRequestError
from trifocal_router.options import LoraModule
from trifocal_router.options.lora_modules import PLACEHOLDER_NAMES

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoRARequest:
    """Asks for the adapter in a folder or on the hub or, with no `lora_path`, for the one that was given this name."""

    lora_name: str
    lora_int_id: int = 0  # has no effect: adapters are told apart by their paths
    lora_path: str | os.PathLike = ""


class LoadedAdapters:
    """Turns `LoRARequest`s into the names of an engine's adapters. With `enable_lora`, it adds those that are missing.

    Shards load their adapters with the model, so to add one is to restart the engine. Any thread may call this.
    """

    def __init__(self, background: BackgroundEngine) -> None:
        self._background = background
        self._lock = threading.Lock()
        self._versions = self._versions_on_disk()

    def names(self, requests: Sequence[Any]) -> list[str | None]:
        """Return the name of a loaded adapter for each request, or None for a None."""
        for request in requests:
            if request is not None and not (hasattr(request, "lora_name") and hasattr(request, "lora_path")):
                raise InvalidRequestError(
                    f"`lora_request` takes a LoRARequest, None or a list of them, not {request!r}"
                )
        keys = [request and (request.lora_name, os.fspath(request.lora_path or "")) for request in requests]
        if not any(keys):
            return [None] * len(keys)
        with self._lock:
            modules = list(self._background.engine.options.adapters)
            found = {key: self._find_or_add(*key, modules) for key in dict.fromkeys(keys) if key}
            self._load(modules, wanted=list(found.values()))
        return [key and found[key] for key in keys]

    def _find_or_add(self, name: str, path: str, modules: list[LoraModule]) -> str:
        taken = [module.name for module in modules]
        if not path:
            if name not in taken:
                raise InvalidRequestError(f"`lora_request` has no `lora_path`, and `lora_modules` has no {name!r}")
            return name
        for module in modules:
            if _location(module.path) == _location(path):
                return module.name
        taken += [self._background.engine.model_id, *PLACEHOLDER_NAMES, ""]
        spellings = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
        free_name = next(spelling for spelling in spellings if spelling not in taken)
        modules.append(LoraModule(free_name, _location(path)))
        return free_name

    def _load(self, modules: list[LoraModule], wanted: list[str]) -> None:
        """Restart the engine if a wanted adapter is new, or if its files have been written since it was loaded."""
        on_disk = self._versions_on_disk()
        missing = [name for name in wanted if name not in self._versions or on_disk[name] != self._versions[name]]
        if not missing:
            return
        if not self._background.engine.options.enable_lora:
            path = next(module.path for module in modules if module.name == missing[0])
            raise InvalidRequestError(
                f"`lora_request` asks for {path}, which is not loaded or has changed since; make the LLM with "
                "`lora_modules={name: path}`, or with `enable_lora=True`"
            )
        logger.warning(
            "Loading the model again with %s; `lora_modules` loads adapters at the start", ", ".join(missing)
        )
        self._background.restart_with(modules)
        self._versions = self._versions_on_disk()

    def _versions_on_disk(self) -> dict[str, list[int]]:
        """Return, by the name of each loaded adapter, when its files were last written."""
        return {
            name: [file.stat().st_mtime_ns for file in sorted(folder.glob("adapter_*"))]
            for name, folder in self._background.engine.checkpoint.lora_modules.items()
        }


def _location(path: str) -> str:
    """Return a hub id as it is, and the same for all the paths to one folder."""
    folder = Path(path).expanduser()
    return str(folder.resolve()) if folder.is_dir() else path
