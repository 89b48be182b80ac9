"""Merges a LoRA adapter, as PEFT saves it, into weights as they are read."""

import math
import re
from collections.abc import Callable
from pathlib import Path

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
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"  # others, such as PiSSA, also change the base weights
_ALL = slice(None)


class Adapter:
    """The model behaves as PEFT's does unmerged. Weights go by the names that `rename` gives."""

    def __init__(self, folder: Path, rename: Callable[[str], str]) -> None:
        self._config = _read_config(folder)
        if not (file := folder / "adapter_model.safetensors").exists():
            raise CheckpointError(f"{folder} has no {file.name}; a .bin file is not read, so save it as safetensors")
        try:
            self._file = safe_open(file, framework="pt")
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"cannot read {file}: {error}") from error
        self._unmerged: dict[str, dict[str, str]] = {}  # by weight and role, the name in the file
        for stored in self._file.keys():  # noqa: SIM118
            if ".original_module." not in stored:  # the frozen copy of one of `modules_to_save`, which never runs
                name, role = _parse(stored)
                self._unmerged.setdefault(rename(name), {})[role] = stored
        if not self._unmerged:
            raise CheckpointError(f"{file} has no tensors")

    def unties(self, first: str, second: str) -> bool:
        """Whether it changes either of two tied weights. They then have only their base in common."""
        if first not in self._unmerged and second not in self._unmerged:
            return False
        both = [self._unmerged.setdefault(name, {}) for name in (first, second)]
        if base := (both[0] | both[1]).get("base_layer.weight"):
            for roles in both:
                roles.setdefault("base_layer.weight", base)
        return True

    def merged(self, name: str, weight: Tensor, part: tuple[slice, ...] = ()) -> Tensor:
        """`part` of the weight, changed. A sum is left in float32, so that it is rounded only once."""
        thirds = [name.replace(".qkv.", f".{third}_proj.") for third in "qkv"]
        if ".qkv." in name and any(third in self._unmerged for third in thirds):  # trained apart, and stored fused
            return torch.cat([self.merged(*pair) for pair in zip(thirds, weight.chunk(3), strict=True)])[part]
        roles = self._unmerged.get(name, {})
        for role in "base_layer.weight", "base_layer.bias", _WHOLE:
            if role in roles:
                weight = self._take(roles, role, *weight.shape)
        if "lora_B.bias" in roles:
            _, scale = self._rank_and_scale(roles["lora_B.bias"])
            return (weight.float() + scale * self._take(roles, "lora_B.bias", *weight.shape).float())[part]
        if weight.ndim > 1 and {"lora_A.weight", "lora_B.weight"} <= roles.keys():
            return self._with_factors(roles, "lora_A.weight", "lora_B.weight", weight, *part)
        if weight.ndim == 2 and {"lora_embedding_A", "lora_embedding_B"} <= roles.keys():
            rows, columns = (*part, _ALL, _ALL)[:2]  # a table is [inputs, outputs]
            return self._with_factors(roles, "lora_embedding_A", "lora_embedding_B", weight.T, columns, rows).T
        return weight[part]

    def finish(self) -> None:
        if left := sorted(stored for roles in self._unmerged.values() for stored in roles.values()):
            raise CheckpointError(f"the adapter has tensors that fit no weight of this model: {first_few(left)}")

    def _with_factors(
        self, roles: dict[str, str], a: str, b: str, weight: Tensor, rows: slice = _ALL, columns: slice = _ALL
    ) -> Tensor:
        """(weight + scale * B @ A)[rows, columns], for a weight of [outputs, inputs, *a convolution's window]."""
        stored, (outputs, *inputs) = roles[a], weight.shape
        rank, scale = self._rank_and_scale(stored)
        ones, is_dora = [1] * (weight.ndim - 2), self._config.get("use_dora")
        needed = _ALL if is_dora else columns  # DoRA sets the length of each whole row
        down = self._take(roles, a, rank, *inputs)[:, needed].flatten(1).float()
        up = self._take(roles, b, outputs, rank, *ones)[rows].flatten(1).float()
        total = weight[rows, needed].flatten(1).to(torch.float32, copy=True).addmm_(up, down, alpha=scale)
        if is_dora:
            if "lora_magnitude_vector" not in roles:
                raise CheckpointError(f"the adapter has use_dora, but no lora_magnitude_vector beside {stored}")
            lengths = self._take(roles, "lora_magnitude_vector", *([1, outputs, *ones] if ones else [outputs]))
            total *= lengths.reshape(-1, 1)[rows] / total.norm(dim=1, keepdim=True)
        total = total.unflatten(1, weight[:, needed].shape[1:])
        return total[:, columns] if is_dora else total

    def _rank_and_scale(self, stored: str) -> tuple[int, float]:
        module = stored.removeprefix("base_model.model.").rpartition(".lora_")[0]

        def setting(usual: str, exceptions: str) -> float:
            for pattern, value in (self._config.get(exceptions) or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return value
            return self._config[usual]

        try:
            rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
            return int(rank), alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
        except (KeyError, TypeError, ZeroDivisionError, re.error) as error:
            raise CheckpointError(f"adapter_config.json gives no r and lora_alpha for {module}: {error!r}") from error

    def _take(self, roles: dict[str, str], role: str, *shape: int) -> Tensor:
        tensor = self._file.get_tensor(stored := roles.pop(role))
        if tensor.shape != shape:
            raise CheckpointError(
                f"the adapter's {stored} is {list(tensor.shape)}, but this model and adapter_config.json imply "
                f"{list(shape)}; give the model that it was trained on, with the same vocabulary size"
            )
        return tensor


def _read_config(folder: Path) -> Json:
    if not (config := read_json(folder / "adapter_config.json")):
        raise CheckpointError(f"{folder} has no adapter_config.json")
    refused = [name for name in _UNSUPPORTED if config.get(name)]
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.append(f"init_lora_weights {config['init_lora_weights']!r}")
    if config.get("peft_type") != "LORA":
        refused = [f"peft_type {config.get('peft_type')!r}"]
    if refused:
        raise CheckpointError(f"an adapter with {refused[0]} is not supported; merge it with PEFT and serve the result")
    return config


def _parse(stored: str) -> tuple[str, str]:
    """The name of the weight that a tensor changes, and its role."""
    name = re.sub(r"^base_model\.model\.|\.modules_to_save(\.default)?(?=\.)", "", stored)
    for role, parameter in _ROLES.items():
        if name.endswith(f".{role}"):
            return name.removesuffix(role) + parameter, role
    return name, _WHOLE
