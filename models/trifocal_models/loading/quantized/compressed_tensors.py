"""Reads compressed-tensors' formats: codes with a sign, which are bytes or are packed along the inputs."""

import torch
from torch import Tensor

from trifocal_kernels.quantization import QuantizedWeight
from trifocal_models.loading.quantized.config import Layout, Quantization
from trifocal_models.loading.quantized.scales import for_each_output, has_scales, read_scales
from trifocal_models.loading.quantized.stored import StoredWeight
from trifocal_models.loading.quantized.words import WORDS, as_codes, as_zeros, read_scattered_groups, word_count
from trifocal_models.loading.tensors import TensorFiles

MARKERS = ("weight_scale",)
_INT4_OFFSET = 8  # which packing adds to a code and to a zero


def read(files: TensorFiles, quantization: Quantization, name: str, outputs: int, inputs: int) -> StoredWeight:
    is_packed = f"{name}.weight_packed" in files

    def fits(layout: Layout) -> bool:
        if is_packed:
            has_its_codes = files.fits(f"{name}.weight_packed", [outputs, word_count(inputs, layout.bits)])
        else:
            has_its_codes = layout.bits == 8 and files.fits(f"{name}.weight", [outputs, inputs], _code_dtype(layout))
        return has_its_codes and has_scales(files, f"{name}.weight_scale", layout, outputs, inputs)

    layout = next(filter(fits, quantization.layouts), quantization.layouts[0])
    if is_packed:
        words = files.take(f"{name}.weight_packed", [outputs, word_count(inputs, layout.bits)], WORDS)
        codes = as_codes(words, layout.bits, inputs)
        files.skip(f"{name}.weight_shape")
    else:
        codes = files.take(f"{name}.weight", [outputs, inputs], [_code_dtype(layout)])
    scales = read_scales(files, f"{name}.weight_scale", layout, outputs, inputs)
    zeros = _read_zeros(files, f"{name}.weight_zero_point", layout, outputs, inputs)
    if codes.dtype == torch.uint8 and zeros is None:
        zeros = torch.full_like(scales, _INT4_OFFSET, dtype=torch.int8)
    group_size = layout.group_size or inputs
    groups = read_scattered_groups(files, f"{name}.weight_g_idx", inputs, group_size)
    return StoredWeight(QuantizedWeight(codes, scales, zeros, group_size, inputs), groups)


def _code_dtype(layout: Layout) -> torch.dtype:
    return torch.float8_e4m3fn if layout.is_float else torch.int8


def _read_zeros(files: TensorFiles, name: str, layout: Layout, outputs: int, inputs: int) -> Tensor | None:
    if layout.is_float or name not in files:
        files.skip(name)  # FP8 has no zeros, though some releases save a tensor of them
        return None
    rows, groups = layout.scales_shape(outputs, inputs)
    stored = files.peek(name)
    if stored is not None and stored.dtype == torch.int32:
        words = files.take(name, [word_count(rows, layout.bits), groups], WORDS)
        return for_each_output(as_zeros(words.T.contiguous(), layout.bits, rows), layout, outputs)
    zeros = read_scales(files, name, layout, outputs, inputs, [torch.int8])
    return zeros + _INT4_OFFSET if layout.bits == 4 else zeros
