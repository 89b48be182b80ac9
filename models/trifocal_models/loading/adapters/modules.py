"""The adapters that requests choose among (`--lora-modules`), whose factors stay apart from the weights."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from trifocal_kernels.operands import LoraFactors
from trifocal_models.loading.adapters.config import check_lora_module, naming_adapter
from trifocal_models.loading.adapters.file import FACTORS, AdapterFile, thirds_of
from trifocal_models.loading.checkpoint import CheckpointError
from trifocal_models.loading.matrix import select_factors
from trifocal_models.loading.parts import part_of


class LoraModules:
    """Hands out, once for each layer, every adapter's changes to it. An adapter's number is its place in `folders`."""

    def __init__(self, folders: dict[str, Path], rename: Callable[[str], str]) -> None:
        self._files: dict[str, AdapterFile] = {}
        for name, folder in folders.items():
            check_lora_module(name, folder)
            with naming_adapter(name):
                self._files[name] = AdapterFile(folder, rename)
        changed = [[weight.startswith("decoder.") for weight in file.unread] for file in self._files.values()]
        self.of_decoder = frozenset(number for number, in_decoder in enumerate(changed) if any(in_decoder))
        self.of_tower = frozenset(number for number, in_decoder in enumerate(changed) if not all(in_decoder))

    def linear(self, layer: str, outputs: int, inputs: int, rows: slice, columns: slice) -> list[list[LoraFactors]]:
        """Return each adapter's changes to a part of a layer. The ranks' changes to their columns add up."""
        adapters = []
        for name, file in self._files.items():
            with naming_adapter(name):
                changes = _take(file, f"{layer}.weight", outputs, [inputs])
                for index, third in enumerate(thirds_of(f"{layer}.weight")):
                    changes += _take(file, third, outputs // 3, [inputs], first_output=index * outputs // 3)
            own = []
            for factors in changes:
                down = part_of(factors.down, slice(0, len(factors.down)), columns)
                own += select_factors(factors._replace(down=down), torch.arange(rows.start, rows.stop))
            adapters.append(own)
        return adapters

    def convolution(self, layer: str, outputs: int, window: Sequence[int]) -> list[list[LoraFactors]]:
        """Return each adapter's changes to a convolution, as to a linear layer on patches whose colours come last."""
        adapters = []
        for name, file in self._files.items():
            with naming_adapter(name):
                changes = _take(file, f"{layer}.weight", outputs, [3, *window])
            adapters.append([factors._replace(down=factors.down.movedim(1, -1).flatten(1)) for factors in changes])
        return adapters

    def finish(self) -> None:
        for name, file in self._files.items():
            with naming_adapter(name):
                file.finish()


def _take(
    file: AdapterFile, weight: str, outputs: int, inputs: Sequence[int], first_output: int = 0
) -> list[LoraFactors]:
    roles = file.unread.get(weight, {})
    if not set(FACTORS) <= roles.keys():
        return []
    module = roles[FACTORS[0]].rpartition(".lora_")[0]
    down, up, scale = file.take_factors(roles, *FACTORS, outputs, inputs)
    if not (math.isfinite(scale) and down.float().isfinite().all() and up.float().isfinite().all()):
        raise CheckpointError(f"it has a NaN or an infinity for {module}, as after a training run that diverged")
    return [LoraFactors(down, up, scale, first_output)]
