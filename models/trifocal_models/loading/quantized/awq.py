"""Reads AWQ's `gemm` layout, which packs eight outputs into a word, in an order of its own."""

import torch
from torch import Tensor

from trifocal_kernels.quantization import QuantizedWeight
from trifocal_models.loading.parts import padded
from trifocal_models.loading.quantized.config import Quantization
from trifocal_models.loading.quantized.stored import StoredWeight
from trifocal_models.loading.quantized.words import WORDS, as_zeros, word_count
from trifocal_models.loading.tensors import TensorFiles

MARKERS = ("qweight",)
_SLOT_OF_OUTPUT = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])


def read(files: TensorFiles, quantization: Quantization, name: str, outputs: int, inputs: int) -> StoredWeight:
    layouts = quantization.layouts
    fitting = (each for each in layouts if files.fits(f"{name}.scales", each.scales_shape(outputs, inputs)[::-1]))
    layout = next(fitting, layouts[0])
    _, groups = layout.scales_shape(outputs, inputs)
    words = word_count(outputs, 4)
    scales = files.take(f"{name}.scales", [groups, outputs])
    zeros = as_zeros(files.take(f"{name}.qzeros", [groups, words], WORDS), 4, 8 * words)
    codes = _pairs_of_inputs(files.take(f"{name}.qweight", [inputs, words], WORDS))
    slots = (8 * torch.arange(words)[:, None] + _SLOT_OF_OUTPUT).flatten()[:outputs]
    return StoredWeight(QuantizedWeight(codes[slots], scales.T, zeros[slots], layout.group_size or inputs, inputs))


def _pairs_of_inputs(words: Tensor) -> Tensor:
    """Turn [inputs, words] into [slots, inputs / 2] bytes, without ever giving a code a byte of its own."""
    pairs_of_slots = words.view(torch.uint8)
    even = pairs_of_slots[::2]
    odd = padded(pairs_of_slots[1::2], even.shape)
    low_slots = even & 0x0F | odd << 4
    high_slots = even >> 4 | odd & 0xF0
    return torch.stack([low_slots.T.contiguous(), high_slots.T.contiguous()], dim=1).flatten(0, 1)
