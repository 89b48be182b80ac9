"""The table of readers. Each has `read`, and `MARKERS`: the tensors of which a quantised layer has one."""

from types import ModuleType

from trifocal_kernels.quantization import WeightFormat
from trifocal_models.loading.checkpoint import CheckpointError
from trifocal_models.loading.quantized import awq, compressed_tensors, fp8, gptq
from trifocal_models.loading.quantized.config import Layout, Quantization
from trifocal_models.loading.quantized.stored import StoredWeight
from trifocal_models.loading.tensors import TensorFiles

_READERS: dict[str, ModuleType] = {"awq": awq, "gptq": gptq, "compressed-tensors": compressed_tensors, "fp8": fp8}

# These say how to round activations and the KV cache, which stay as they are here.
ACTIVATION_TENSORS = (
    *(f".{owner}_{kind}" for owner in ("input", "output", "q", "k", "v") for kind in ("scale", "zero_point")),
    ".kv_scale",
    "activation_scale",
)


def is_quantized(files: TensorFiles, quantization: Quantization, name: str) -> bool:
    """Return whether an unread layer is stored quantised."""
    if quantization.method and quantization.layouts:
        return any(f"{name}.{marker}" in files for marker in _READERS[quantization.method].MARKERS)
    if f"{name}.qweight" in files or f"{name}.weight_packed" in files:
        raise CheckpointError(f"the layer {name} is quantised, but config.json has no quantization_config for it")
    return False


def read_quantized(
    files: TensorFiles, quantization: Quantization, name: str, outputs: int, inputs: int
) -> StoredWeight:
    assert quantization.method is not None
    return _READERS[quantization.method].read(files, quantization, name, outputs, inputs)


def stored_formats(quantization: Quantization) -> list[WeightFormat]:
    """Return the formats that the checkpoint's layers will have once they are read."""
    return sorted({_format_of(layout) for layout in quantization.layouts})


def _format_of(layout: Layout) -> WeightFormat:
    if layout.is_float:
        return WeightFormat.FP8
    if layout.bits == 4:
        return WeightFormat.INT4
    return WeightFormat.GROUPED_INT8 if layout.group_size or layout.has_zeros else WeightFormat.INT8
