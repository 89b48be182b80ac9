"""Merges a LoRA adapter, as PEFT saves it, into weights as they are read."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from trifocal_models.loading.checkpoint import CheckpointError, Json, first_few, read_json

# PEFT's name for a tensor ends in its role, and each role changes one of the module's parameters.
_ROLES = {
    "lora_A.weight": "weight",
    "lora_B.weight": "weight",
    "lora_B.bias": "bias",
    "lora_embedding_A": "weight",
    "lora_embedding_B": "weight",
    "lora_magnitude_vector": "weight",
    "base_layer.weight": "weight",  # a saved copy of what lies under the factors
    "base_layer.bias": "bias",
}
_WHOLE = "whole"  # the role of any other tensor: it takes the place of the checkpoint's

_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
# Other initialisations, such as PiSSA, also change the base weights.
_PLAIN_INITIALIZATIONS = True, False, "gaussian", "eva", "orthogonal"
_ALL = slice(None)

Roles = dict[str, str]  # of one weight: by role, the tensor's name in the adapter's file


class _Scaling(NamedTuple):
    rank: int
    scale: float  # of the product of the two factors


class Adapter:
    """Holds an adapter's tensors until each has been merged, once. The model then behaves as PEFT's does unmerged.

    Weights go by the names that `rename` gives.
    """

    def __init__(self, folder: Path, rename: Callable[[str], str]) -> None:
        self._config = _read_config(folder)
        file = folder / "adapter_model.safetensors"
        if not file.exists():
            raise CheckpointError(f"{folder} has no {file.name}; a .bin file is not read, so save it as safetensors")
        try:
            self._file = safe_open(file, framework="pt")
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"cannot read {file}: {error}") from error
        self._unmerged: dict[str, Roles] = {}  # by weight
        for stored in self._file.keys():  # noqa: SIM118
            if ".original_module." not in stored:  # the frozen copy of one of `modules_to_save`, which never runs
                name, role = _parse(stored)
                self._unmerged.setdefault(rename(name), {})[role] = stored
        if not self._unmerged:
            raise CheckpointError(f"{file} has no tensors")

    def unties(self, first: str, second: str) -> bool:
        """Return whether the adapter changes either of two tied weights. They then have only their base in common."""
        if first not in self._unmerged and second not in self._unmerged:
            return False
        first_roles = self._unmerged.setdefault(first, {})
        second_roles = self._unmerged.setdefault(second, {})
        base = (first_roles | second_roles).get("base_layer.weight")
        if base:
            first_roles.setdefault("base_layer.weight", base)
            second_roles.setdefault("base_layer.weight", base)
        return True

    def merged(self, name: str, weight: Tensor, part: tuple[slice, ...] = ()) -> Tensor:
        """Return `part` of the adapted weight. A sum is left in float32, so that it is rounded only once."""
        thirds = [name.replace(".qkv.", f".{third}_proj.") for third in "qkv"]
        if ".qkv." in name and any(third in self._unmerged for third in thirds):  # trained apart, and stored fused
            merged = []
            for third, third_weight in zip(thirds, weight.chunk(3), strict=True):
                merged.append(self.merged(third, third_weight))
            return torch.cat(merged)[part]
        roles = self._unmerged.get(name, {})
        for role in "base_layer.weight", "base_layer.bias", _WHOLE:
            if role in roles:
                weight = self._take(roles, role, *weight.shape)
        if "lora_B.bias" in roles:
            scale = self._scaling(roles["lora_B.bias"]).scale
            bias = self._take(roles, "lora_B.bias", *weight.shape)
            return (weight.float() + scale * bias.float())[part]
        if weight.ndim > 1 and {"lora_A.weight", "lora_B.weight"} <= roles.keys():
            return self._with_factors(roles, "lora_A.weight", "lora_B.weight", weight, *part)
        if weight.ndim == 2 and {"lora_embedding_A", "lora_embedding_B"} <= roles.keys():
            # A table is [inputs, outputs], the transpose of a linear layer's weight.
            rows = part[0] if part else _ALL
            columns = part[1] if len(part) > 1 else _ALL
            return self._with_factors(roles, "lora_embedding_A", "lora_embedding_B", weight.T, columns, rows).T
        return weight[part]

    def finish(self) -> None:
        """Refuse an adapter that has tensors which were not merged."""
        left = sorted(stored for roles in self._unmerged.values() for stored in roles.values())
        if left:
            raise CheckpointError(f"the adapter has tensors that fit no weight of this model: {first_few(left)}")

    def _with_factors(
        self, roles: Roles, a: str, b: str, weight: Tensor, rows: slice = _ALL, columns: slice = _ALL
    ) -> Tensor:
        """Return `(weight + scale * B @ A)[rows, columns]`. weight: [outputs, inputs, *a convolution's window]."""
        stored = roles[a]
        rank, scale = self._scaling(stored)
        outputs, *inputs = weight.shape
        ones = [1] * (weight.ndim - 2)  # a convolution's B has a window of one pixel
        is_dora = self._config.get("use_dora")
        needed = _ALL if is_dora else columns  # DoRA sets the length of each whole row
        down = self._take(roles, a, rank, *inputs)[:, needed].flatten(1).float()
        up = self._take(roles, b, outputs, rank, *ones)[rows].flatten(1).float()
        total = weight[rows, needed].flatten(1).to(torch.float32, copy=True).addmm_(up, down, alpha=scale)
        if is_dora:
            if "lora_magnitude_vector" not in roles:
                raise CheckpointError(f"the adapter has use_dora, but no lora_magnitude_vector beside {stored}")
            shape = [1, outputs, *ones] if ones else [outputs]
            lengths = self._take(roles, "lora_magnitude_vector", *shape)
            total *= lengths.reshape(-1, 1)[rows] / total.norm(dim=1, keepdim=True)
        total = total.unflatten(1, weight[:, needed].shape[1:])
        return total[:, columns] if is_dora else total

    def _scaling(self, stored: str) -> _Scaling:
        module = stored.removeprefix("base_model.model.").rpartition(".lora_")[0]

        def setting(usual: str, exceptions: str) -> float:
            for pattern, value in (self._config.get(exceptions) or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return value
            return self._config[usual]

        try:
            rank = setting("r", "rank_pattern")
            alpha = setting("lora_alpha", "alpha_pattern")
            divisor = math.sqrt(rank) if self._config.get("use_rslora") else rank
            return _Scaling(int(rank), alpha / divisor)
        except (KeyError, TypeError, ZeroDivisionError, re.error) as error:
            raise CheckpointError(f"adapter_config.json gives no r and lora_alpha for {module}: {error!r}") from error

    def _take(self, roles: Roles, role: str, *shape: int) -> Tensor:
        """Read the tensor in this role, and count it as merged."""
        stored = roles.pop(role)
        tensor = self._file.get_tensor(stored)
        if tensor.shape != shape:
            raise CheckpointError(
                f"the adapter's {stored} is {list(tensor.shape)}, but this model and adapter_config.json imply "
                f"{list(shape)}; give the model that it was trained on, with the same vocabulary size"
            )
        return tensor


def _read_config(folder: Path) -> Json:
    config = read_json(folder / "adapter_config.json")
    if not config:
        raise CheckpointError(f"{folder} has no adapter_config.json")
    refused = [name for name in _UNSUPPORTED if config.get(name)]
    if config.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        refused.append(f"init_lora_weights {config['init_lora_weights']!r}")
    if config.get("peft_type") != "LORA":
        refused = [f"peft_type {config.get('peft_type')!r}"]
    if refused:
        raise CheckpointError(f"an adapter with {refused[0]} is not supported; merge it with PEFT and serve the result")
    return config


def _parse(stored: str) -> tuple[str, str]:
    """Return the name of the weight that a tensor changes, and its role."""
    name = re.sub(r"^base_model\.model\.|\.modules_to_save(\.default)?(?=\.)", "", stored)
    for role, parameter in _ROLES.items():
        if name.endswith(f".{role}"):
            return name.removesuffix(role) + parameter, role
    return name, _WHOLE
