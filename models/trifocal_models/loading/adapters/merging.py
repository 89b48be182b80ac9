"""Merges an adapter (`--lora`) into weights as they are read."""

import torch
from torch import Tensor

from trifocal_models.loading.adapters.file import FACTORS, WHOLE, AdapterFile, Roles, thirds_of
from trifocal_models.loading.checkpoint import CheckpointError

_ALL = slice(None)


class MergedAdapter(AdapterFile):
    """Holds an adapter's tensors until each has been merged, once. The model then behaves as PEFT's does unmerged."""

    def changes(self, name: str) -> bool:
        return any(weight in self.unread for weight in [name, *thirds_of(name)])

    def unties(self, first: str, second: str) -> bool:
        """Return whether the adapter changes either of two tied weights. They then have only their base in common."""
        if first not in self.unread and second not in self.unread:
            return False
        first_roles = self.unread.setdefault(first, {})
        second_roles = self.unread.setdefault(second, {})
        base = (first_roles | second_roles).get("base_layer.weight")
        if base:
            first_roles.setdefault("base_layer.weight", base)
            second_roles.setdefault("base_layer.weight", base)
        return True

    def merged(self, name: str, weight: Tensor, part: tuple[slice, ...] = ()) -> Tensor:
        """Return `part` of the adapted weight. A sum is left in float32, so that it is rounded only once."""
        thirds = thirds_of(name)
        if any(third in self.unread for third in thirds):  # trained apart, and stored fused
            merged = []
            for third, third_weight in zip(thirds, weight.chunk(3), strict=True):
                merged.append(self.merged(third, third_weight))
            return torch.cat(merged)[part]
        roles = self.unread.get(name, {})
        for role in "base_layer.weight", "base_layer.bias", WHOLE:
            if role in roles:
                weight = self.take(roles, role, *weight.shape)
        if "lora_B.bias" in roles:
            scale = self.scaling(roles["lora_B.bias"]).scale
            bias = self.take(roles, "lora_B.bias", *weight.shape)
            return (weight.float() + scale * bias.float())[part]
        if weight.ndim > 1 and set(FACTORS) <= roles.keys():
            return self._with_factors(roles, *FACTORS, weight, *part)
        if weight.ndim == 2 and {"lora_embedding_A", "lora_embedding_B"} <= roles.keys():
            # A table is [inputs, outputs], the transpose of a linear layer's weight.
            rows = part[0] if part else _ALL
            columns = part[1] if len(part) > 1 else _ALL
            return self._with_factors(roles, "lora_embedding_A", "lora_embedding_B", weight.T, columns, rows).T
        return weight[part]

    def _with_factors(
        self, roles: Roles, a: str, b: str, weight: Tensor, rows: slice = _ALL, columns: slice = _ALL
    ) -> Tensor:
        """Return `(weight + scale * B @ A)[rows, columns]`. weight: [outputs, inputs, *a convolution's window]."""
        stored = roles[a]
        outputs, *inputs = weight.shape
        down, up, scale = self.take_factors(roles, a, b, outputs, inputs)
        is_dora = self.config.get("use_dora")
        needed = _ALL if is_dora else columns  # DoRA sets the length of each whole row
        down = down[:, needed].flatten(1).float()
        up = up[rows].float()
        total = weight[rows, needed].flatten(1).to(torch.float32, copy=True).addmm_(up, down, alpha=scale)
        if is_dora:
            if "lora_magnitude_vector" not in roles:
                raise CheckpointError(f"the adapter has use_dora, but no lora_magnitude_vector beside {stored}")
            ones = [1] * (weight.ndim - 2)
            shape = [1, outputs, *ones] if ones else [outputs]
            lengths = self.take(roles, "lora_magnitude_vector", *shape)
            total *= lengths.reshape(-1, 1)[rows] / total.norm(dim=1, keepdim=True)
        total = total.unflatten(1, weight[:, needed].shape[1:])
        return total[:, columns] if is_dora else total
