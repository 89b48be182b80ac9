"""The tensors in an adapter's file, by the weight that each changes."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from trifocal_models.loading.adapters.config import read_adapter_config, weights_file
from trifocal_models.loading.checkpoint import CheckpointError, first_few
from trifocal_models.loading.tensors import open_tensors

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
WHOLE = "whole"  # the role of any other tensor: it takes the place of the checkpoint's
FACTORS = "lora_A.weight", "lora_B.weight"

Roles = dict[str, str]  # of one weight: by role, the tensor's name in the adapter's file


class Scaling(NamedTuple):
    rank: int
    scale: float  # of the product of the two factors


class AdapterFile:
    """Hands out each of an adapter's tensors once. Weights go by the names that `rename` gives."""

    def __init__(self, folder: Path, rename: Callable[[str], str]) -> None:
        self.config = read_adapter_config(folder)
        file = weights_file(folder)
        self._file = open_tensors(file)
        self.unread: dict[str, Roles] = {}  # by weight
        for stored in self._file.keys():  # noqa: SIM118
            if ".original_module." not in stored:  # the frozen copy of one of `modules_to_save`, which never runs
                name, role = _parse(stored)
                self.unread.setdefault(rename(name), {})[role] = stored
        if not self.unread:
            raise CheckpointError(f"{file} has no tensors")

    def values_by_weight(self) -> dict[str, int]:
        """Return how many values the unread tensors have, for each weight that they change. Only the header is read."""
        return {
            weight: sum(self._file.get_tensor(stored).numel() for stored in roles.values())
            for weight, roles in self.unread.items()
        }

    def scaling(self, stored: str) -> Scaling:
        module = stored.removeprefix("base_model.model.").rpartition(".lora_")[0]

        def setting(usual: str, exceptions: str) -> float:
            for pattern, value in (self.config.get(exceptions) or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return value
            return self.config[usual]

        try:
            rank = setting("r", "rank_pattern")
            alpha = setting("lora_alpha", "alpha_pattern")
            divisor = math.sqrt(rank) if self.config.get("use_rslora") else rank
            return Scaling(int(rank), alpha / divisor)
        except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
            raise CheckpointError(f"adapter_config.json gives no r and lora_alpha for {module}: {error!r}") from error

    def take(self, roles: Roles, role: str, *shape: int) -> Tensor:
        """Read the tensor in this role, and count it as read."""
        stored = roles.pop(role)
        tensor = self._file.get_tensor(stored)
        if tensor.shape != shape:
            raise CheckpointError(
                f"the adapter's {stored} is {list(tensor.shape)}, but this model and adapter_config.json imply "
                f"{list(shape)}; give the model that it was trained on, with the same vocabulary size"
            )
        return tensor

    def take_factors(
        self, roles: Roles, a: str, b: str, outputs: int, inputs: Sequence[int]
    ) -> tuple[Tensor, Tensor, float]:
        """Return A: [rank, *inputs], B: [outputs, rank], and their scale. A convolution's inputs include its window."""
        rank, scale = self.scaling(roles[a])
        ones = [1] * (len(inputs) - 1)  # a convolution's B has a window of one pixel
        return self.take(roles, a, rank, *inputs), self.take(roles, b, outputs, rank, *ones).flatten(1), scale

    def finish(self) -> None:
        """Refuse an adapter that has tensors which were not read."""
        left = sorted(stored for roles in self.unread.values() for stored in roles.values())
        if left:
            raise CheckpointError(f"the adapter has tensors that fit no weight of this model: {first_few(left)}")


def thirds_of(weight: str) -> list[str]:
    """Return the names under which the parts of a fused qkv may have been trained apart."""
    return [weight.replace(".qkv.", f".{third}_proj.") for third in "qkv"] if ".qkv." in weight else []


def _parse(stored: str) -> tuple[str, str]:
    """Return the name of the weight that a tensor changes, and its role."""
    name = re.sub(r"^base_model\.model\.|\.modules_to_save(\.default)?(?=\.)", "", stored)
    name = re.sub(r"(\.lora_[AB])\.default\.", r"\1.", name)  # saved from a state dict, as under FSDP or DeepSpeed
    for role, parameter in _ROLES.items():
        if name.endswith(f".{role}"):
            return name.removesuffix(role) + parameter, role
    return name, WHOLE
