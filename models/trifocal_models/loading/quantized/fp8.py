"""Reads FP8 weights with a scale for each block, which multiplies although its name ends in `_inv`; or with one."""

from collections.abc import Iterator

import torch

from trifocal_kernels.quantization import QuantizedWeight
from trifocal_models.loading.quantized.config import Quantization
from trifocal_models.loading.quantized.scales import for_each_output, has_scales, read_scales
from trifocal_models.loading.quantized.stored import StoredWeight
from trifocal_models.loading.tensors import TensorFiles

MARKERS = ("weight_scale_inv", "weight_scale")
_CODES = (torch.float8_e4m3fn,)


def read(files: TensorFiles, quantization: Quantization, name: str, outputs: int, inputs: int) -> StoredWeight:
    scales_name = next(f"{name}.{marker}" for marker in MARKERS if f"{name}.{marker}" in files)
    layouts = quantization.layouts
    layout = next((each for each in layouts if has_scales(files, scales_name, each, outputs, inputs)), layouts[0])
    codes = files.take(f"{name}.weight", [outputs, inputs], _CODES)
    scales = read_scales(files, scales_name, layout, outputs, inputs)
    return StoredWeight(QuantizedWeight(codes, scales, None, layout.group_size or inputs, inputs))


def is_stack(files: TensorFiles, quantization: Quantization, name: str) -> bool:
    return quantization.method == "fp8" and f"{name}_scale_inv" in files


def read_stack(
    files: TensorFiles, quantization: Quantization, name: str, shape: tuple[int, int, int], is_transposed: bool
) -> Iterator[StoredWeight]:
    """Read each expert's weight from one tensor of [experts, outputs, inputs], or of [experts, inputs, outputs]."""
    count, outputs, inputs = shape
    layout = quantization.layouts[0]
    blocks, groups = layout.scales_shape(outputs, inputs)
    if is_transposed:
        codes = files.take(name, [count, inputs, outputs], _CODES).mT
        scales = files.take(f"{name}_scale_inv", [count, groups, blocks]).mT
    else:
        codes = files.take(name, shape, _CODES)
        scales = files.take(f"{name}_scale_inv", [count, blocks, groups])
    for own_codes, own_scales in zip(codes, scales, strict=True):
        own_scales = for_each_output(own_scales, layout, outputs)
        yield StoredWeight(QuantizedWeight(own_codes, own_scales, None, layout.group_size or inputs, inputs))
