"""Reads a `pytorch_model.bin`, without running any code that it names."""

import pickle
from pathlib import Path

import torch
from torch import Tensor

from trifocal_models.loading.checkpoint import CheckpointError


class PickledTensors:
    """Has the methods of an open safetensors file, and like it maps its tensors and does not read them."""

    def __init__(self, path: Path) -> None:
        not_plain = f"cannot read {path}: it holds more than tensors by name, so save the model as safetensors"
        try:
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            raise CheckpointError(not_plain) from error
        except (OSError, RuntimeError) as error:
            raise CheckpointError(f"cannot read {path}: it is missing, damaged, or older than torch 1.6") from error
        if not isinstance(tensors, dict) or not all(isinstance(each, Tensor) for each in tensors.values()):
            raise CheckpointError(not_plain)
        self._tensors: dict[str, Tensor] = tensors

    def keys(self) -> list[str]:
        return list(self._tensors)

    def get_tensor(self, name: str) -> Tensor:
        return self._tensors[name].detach().contiguous()
