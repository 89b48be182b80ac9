"""Reads scales that belong to a whole tensor, to an output, to a group or to a block, as scales of each output."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trifocal_models.loading.quantized.config import Layout
from trifocal_models.loading.tensors import FLOATS, TensorFiles


def has_scales(files: TensorFiles, name: str, layout: Layout, outputs: int, inputs: int) -> bool:
    return any(files.fits(name, shape) for shape in _shapes(layout, outputs, inputs))


def read_scales(
    files: TensorFiles, name: str, layout: Layout, outputs: int, inputs: int, dtypes: Sequence[torch.dtype] = FLOATS
) -> Tensor:
    """Return [outputs, groups]."""
    shapes = _shapes(layout, outputs, inputs)
    shape = next((shape for shape in shapes if files.fits(name, shape)), shapes[0])
    return for_each_output(files.take(name, shape, dtypes).reshape(shapes[0]), layout, outputs)


def for_each_output(scales: Tensor, layout: Layout, outputs: int) -> Tensor:  # [blocks, groups] to [outputs, groups]
    return scales[torch.arange(outputs) // (layout.block_rows or outputs)]


def _shapes(layout: Layout, outputs: int, inputs: int) -> list[tuple[int, ...]]:
    """Return the scales' shape, and then the same without its last dimensions of one."""
    shapes: list[tuple[int, ...]] = [layout.scales_shape(outputs, inputs)]
    while shapes[-1][-1:] == (1,):
        shapes.append(shapes[-1][:-1])
    return shapes
