"""Hands out a checkpoint's tensors by name, and notices those that are missing, misshapen or left over."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError, first_few
from trifocal_models.loading.pickled import PickledTensors
from trifocal_models.loading.weight_index import find_weight_index

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
# What has been read stays resident while its file is open. But a file of experts takes long to open for each tensor.
_REOPEN_AFTER_BYTES = 16 << 20


class _Stored(NamedTuple):
    name: str  # in the checkpoint, before the family's `rename`
    file: str


class TensorFiles:
    """Hands out each tensor once, as it is stored and without reading it: it is mapped from its file.

    With `is_meta` it needs only the index, and no tensor file. Tensors whose names begin with one of the `unused`
    prefixes are skipped.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        rename: Callable[[str], str],
        unused: tuple[str, ...],
        is_meta: bool,
        shows_progress: bool,
    ) -> None:
        self.is_meta = is_meta
        self._folder = checkpoint.folder
        files = _files_by_tensor(checkpoint.folder, unused, is_meta)
        self._unread = {rename(name): _Stored(name, file) for name, file in files.items()}
        self._open_files: dict[str, Any] = {}
        self._bytes_since_opening = 0
        # tqdm reads the variable as it is imported, which may be before `--json-output` has set it.
        is_hidden = not shows_progress or os.environ.get("TQDM_DISABLE") == "1"
        hidden: dict[str, Any] = {"disable": True} if is_hidden else {}
        self._progress = tqdm(total=len(files), desc="Loading weights", unit=" tensors", delay=0.5, **hidden)

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def alias(self, name: str, stored_as: str) -> None:
        """Let an unread tensor be taken once more, by another name."""
        self._unread[name] = self._unread[stored_as]
        self._progress.total = self._progress.n + len(self._unread)

    def peek(self, name: str) -> Tensor | None:
        """Return a tensor and leave it unread, or None if there is no such tensor or no file."""
        return self._map(self._unread[name]) if name in self and not self.is_meta else None

    def fits(self, name: str, shape: Sequence[int], dtype: torch.dtype | None = None) -> bool:
        """Return whether an unread tensor has this shape, and this dtype if one is given. Without files, any does."""
        stored = self.peek(name)
        if stored is None:
            return name in self
        return stored.shape == tuple(shape) and dtype in (None, stored.dtype)

    def take(self, name: str, shape: Sequence[int], dtypes: Sequence[torch.dtype] = FLOATS) -> Tensor:
        if name not in self:
            raise CheckpointError(f"the checkpoint lacks the weight {name}")
        stored = self._unread[name]
        self.skip(name)
        if self.is_meta:
            return torch.empty(shape, dtype=dtypes[0], device="meta")
        mapped = self._map(stored)
        self._bytes_since_opening += mapped.nbytes
        if self._bytes_since_opening > _REOPEN_AFTER_BYTES:
            self._open_files.clear()
            self._bytes_since_opening = 0
        if mapped.dtype not in dtypes:
            kind = "quantised" if dtypes == FLOATS else "of another type"
            raise CheckpointError(
                f"the weight {stored.name} is {kind} ({mapped.dtype}), unlike what the config implies"
            )
        if mapped.shape != tuple(shape):
            raise CheckpointError(
                f"the weight {stored.name} is {list(mapped.shape)}, but the config implies {list(shape)}"
            )
        return mapped

    def skip(self, name: str) -> None:
        """Count a tensor as read, if there is one."""
        if self._unread.pop(name, None):
            self._progress.update()

    def skip_endings(self, endings: tuple[str, ...]) -> None:
        for name in [name for name in self._unread if name.endswith(endings)]:
            self.skip(name)

    def finish(self) -> None:
        """Refuse a checkpoint that has tensors which the model has not read."""
        self._progress.close()
        if self._unread:
            unknown = sorted(stored.name for stored in self._unread.values())
            raise CheckpointError(f"the checkpoint has weights that its config does not: {first_few(unknown)}")

    def _map(self, stored: _Stored) -> Tensor:
        name, file = stored
        if file not in self._open_files:
            self._open_files[file] = open_tensors(self._folder / file)
        try:
            return self._open_files[file].get_tensor(name)
        except SafetensorError as error:
            raise CheckpointError(f"cannot read the weight {name} from {self._folder / file}: {error}") from error


class TensorSize(NamedTuple):
    values: int
    itemsize: int
    is_float: bool  # of 16 bits or more


def tensor_sizes(checkpoint: Checkpoint, unused: tuple[str, ...]) -> dict[str, TensorSize]:
    """Return the size of each of a checkpoint's tensors, by its stored name. Only headers are read."""
    open_once = cache(open_tensors)
    sizes: dict[str, TensorSize] = {}
    for name, file in _files_by_tensor(checkpoint.folder, unused).items():
        mapped = open_once(checkpoint.folder / file).get_tensor(name)
        sizes[name] = TensorSize(mapped.numel(), mapped.itemsize, mapped.dtype in FLOATS)
    return sizes


def _files_by_tensor(folder: Path, unused: tuple[str, ...], is_meta: bool = False) -> dict[str, str]:
    """The files say which tensors there are. An index may be stale, and then hide one that a format can do without."""
    index = find_weight_index(folder, lambda name: (folder / name).exists())
    if index is None:
        raise CheckpointError(f"{folder} has no model.safetensors or pytorch_model.bin, and no index of several")
    if is_meta and index.files_by_tensor:
        files = index.files_by_tensor
    else:
        files = {}
        for file in index.files(unused):
            for name in open_tensors(folder / file).keys():  # noqa: SIM118
                if name not in files or index.files_by_tensor.get(name) == file:
                    files[name] = file
    return {name: file for name, file in files.items() if not name.startswith(unused)}


def open_tensors(path: Path) -> Any:
    if path.suffix == ".bin":
        return PickledTensors(path)
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
