"""Says which of a checkpoint's files hold its weights, both to the download and to the loader. It needs no torch."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from trifocal_models.loading.checkpoint import read_json

_SINGLE_FILES = "model.safetensors", "pytorch_model.bin"  # by preference. LMDeploy has saved AWQ only as the second.


class WeightIndex(NamedTuple):
    """`name` is the index's file, or else the one file of weights, and then `files_by_tensor` is empty."""

    name: str
    files_by_tensor: dict[str, str]

    def files(self, unused: tuple[str, ...] = ()) -> list[str]:
        """Return the files of weights, less those whose tensors all begin with one of the `unused` prefixes."""
        if not self.files_by_tensor:
            return [self.name]
        return sorted({file for name, file in self.files_by_tensor.items() if not name.startswith(unused)})


def find_weight_index(folder: Path, exists: Callable[[str], bool]) -> WeightIndex | None:
    for single in _SINGLE_FILES:
        index = f"{single}.index.json"
        files_by_tensor = read_json(folder / index).get("weight_map") or {}
        if exists(single) and single not in files_by_tensor.values():  # any index is left from an earlier save
            return WeightIndex(single, {})
        if exists(index):
            return WeightIndex(index, files_by_tensor)
    return None
