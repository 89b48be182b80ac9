"""Weight-only quantisation to int8, with a scale for each output."""

from typing import NamedTuple

import torch
from torch import Tensor

_ROWS_AT_ONCE = 4096  # so that there is never a float32 copy of a whole weight


class Int8Weight(NamedTuple):
    codes: Tensor  # [..., outputs, inputs], int8
    scale: Tensor  # [..., outputs]


def quantize_int8(weight: Tensor, dtype: torch.dtype) -> Int8Weight:
    """Round an [outputs, inputs] weight, or a stack of them, to int8, by scales that `dtype` holds exactly."""
    shape = weight.shape
    weight = weight.flatten(0, -2)
    scale = (weight.abs().amax(1).float() / 127).clamp(min=2**-24).to(dtype)
    codes = []
    for rows, row_scales in zip(weight.split(_ROWS_AT_ONCE), scale.split(_ROWS_AT_ONCE), strict=True):
        scaled = rows / row_scales[:, None].float()
        codes.append(scaled.round_().clamp_(-127, 127).to(torch.int8))
    return Int8Weight(torch.cat(codes).reshape(shape), scale.reshape(shape[:-1]))
