"""The operands as the NumPy arrays that compiled code takes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.operands import AttentionMetadata, HeadNorm, KvCache, Layer, Norm, Stack

_NO_NORM = np.empty((0, 0), np.float32)


def shared_array(tensor: Tensor) -> np.ndarray:
    """A tensor's memory. Numba has no 16-bit floats: bfloat16 goes as uint16, float16 as int16."""
    carrier = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}.get(tensor.dtype, tensor.dtype)
    return tensor.view(carrier).numpy()


def of_norm(norm: Norm | HeadNorm | None) -> tuple[np.ndarray, float]:
    """Its vectors, [0, 1 or 2, width], and its epsilon."""
    if norm is None:
        return _NO_NORM, 0.0
    if isinstance(norm, HeadNorm):
        return norm.weights.numpy(), norm.epsilon
    weight = norm.weight.numpy()
    return weight[None] if norm.bias is None else np.stack([weight, norm.bias.numpy()]), norm.epsilon


def of_cache(cache: KvCache) -> tuple[np.ndarray, np.ndarray]:
    return shared_array(cache.keys), shared_array(cache.values)


def of_sequences(sequences: AttentionMetadata) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return sequences.query_starts.numpy(), sequences.key_counts.numpy(), sequences.page_table.numpy()


@dataclass(frozen=True)
class AddressedStack(Stack):
    """In the order that `layers.py` reads."""

    arrays: list[tuple[np.ndarray, ...]]  # of each layer
    addresses: np.ndarray  # [layers, arrays]

    @classmethod
    def of(cls, layers: list[Layer], caches: list[KvCache]) -> "AddressedStack":
        arrays = [
            (
                *(of_norm(norm)[0] for norm in (layer.attention_norm, layer.head_norm, layer.mlp_norm)),
                *of_cache(cache),
                *(array for linear in layer.linears for array in (linear.weight, linear.scale)),
            )
            for layer, cache in zip(layers, caches, strict=True)
        ]
        assert len({tuple((array.shape, array.dtype) for array in own) for own in arrays}) == 1
        return cls(layers, caches, arrays, np.array([[array.ctypes.data for array in own] for own in arrays]))
