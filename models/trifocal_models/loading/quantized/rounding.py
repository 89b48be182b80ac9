"""`--quantize`: which of a checkpoint's layers are rounded as they are read, and to what."""

import torch
from torch import Tensor

from trifocal_kernels.quantization import Weight, WeightFormat, quantize_int4, quantize_int8
from trifocal_models.loading.quantized.config import Quantization

# Four bits would cost far more quality in these than they save: the head, the routers, and DeltaNet's gates.
_AT_LEAST_INT8 = ("lm_head", ".mlp.gate", ".shared_expert_gate", ".in_proj_a", ".in_proj_b")


def rounding_of(quantization: Quantization, name: str) -> WeightFormat | None:
    """Return what a layer is rounded to. The vision tower is bound by arithmetic, and would gain no speed."""
    if not quantization.rounding or not name.startswith(("decoder.layers.", "lm_head")):
        return None
    return WeightFormat.INT8 if name.endswith(_AT_LEAST_INT8) else WeightFormat(quantization.rounding)


def rounded_formats(quantization: Quantization) -> list[WeightFormat]:
    return sorted({WeightFormat.INT8, WeightFormat(quantization.rounding)}) if quantization.rounding else []


def rounded(weight: Tensor, format: WeightFormat | None, dtype: torch.dtype) -> Weight:
    if format is None:
        return weight
    return quantize_int4(weight, dtype) if format == WeightFormat.INT4 else quantize_int8(weight, dtype)
