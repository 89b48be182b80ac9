"""How a model is quantised: by the checkpoint's `quantization_config`, or by `--quantize` as it is read.

The config's lists of layers are not read, since they often name tensors that do not exist, or by another layout's
names. A layer is quantised if it has a format's tensors, and in the layout that their shapes fit.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError, Json

ROUNDINGS = "int8", "int4"
_MARLIN_METHODS = "awq", "gptq", "compressed-tensors"  # TGI's `marlin` names a kernel for these


class Layout(NamedTuple):
    """One way in which a checkpoint's layers are quantised."""

    bits: int
    group_size: int | None  # the inputs that share a scale; None for all
    block_rows: int | None = 1  # and the outputs
    is_float: bool = False
    has_zeros: bool = False

    def scales_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return -(-outputs // (self.block_rows or outputs)), -(-inputs // (self.group_size or inputs))


@dataclass(frozen=True)
class Quantization:
    """At most one of `method` and `rounding` is set."""

    method: str | None = None  # the checkpoint's
    layouts: tuple[Layout, ...] = ()
    zeros_are_less_one: bool = False  # as in GPTQ's first format
    rounding: str | None = None  # of a checkpoint of floats

    @property
    def name(self) -> str:
        return self.method or self.rounding or ""


def read_quantization(checkpoint: Checkpoint, quantize: str | None = None) -> Quantization:
    """Refuse by name a scheme that no reader knows, and a `--quantize` that does not agree with the checkpoint."""
    config = checkpoint.quantization_config
    if not config:
        if quantize and quantize not in ROUNDINGS:
            raise CheckpointError(
                f"--quantize {quantize} needs a checkpoint that is quantised so, and this one is not quantised; "
                "--quantize int8 or int4 rounds it as it is loaded"
            )
        return Quantization(rounding=quantize)

    method = str(config.get("quant_method") or "an unnamed method").lower()
    if method not in _METHODS:
        raise CheckpointError(
            f"the checkpoint is quantised with {method}, which is not supported; "
            f"the supported methods are {', '.join(_METHODS)}"
        )
    if quantize and quantize != method and not (quantize == "marlin" and method in _MARLIN_METHODS):
        raise CheckpointError(f"the checkpoint is quantised with {method}, so leave out --quantize {quantize}")
    try:
        return _METHODS[method](config)
    except _UnsupportedError as error:
        raise CheckpointError(f"the checkpoint is quantised with {method} and {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(f"cannot read the quantization_config for {method}: {error}") from error


class _UnsupportedError(Exception):
    def __init__(self, name: str, value: Any, supported: Collection[Any] = ()) -> None:
        hint = f"; it can be {' or '.join(map(str, supported))}" if supported else ""
        super().__init__(f"{name} {value!r:.80}, which is not supported{hint}")


def _setting(config: Json, name: str, supported: Collection[Any], default: Any = None) -> Any:
    value = config.get(name)
    if value is None:
        value = default
    if isinstance(value, str):
        value = value.lower()
    if value not in supported:
        raise _UnsupportedError(name, value, supported)
    return value


def _refuse_any(config: Json, *names: str) -> None:
    for name in names:
        if config.get(name):
            raise _UnsupportedError(name, config[name])


def _size(name: str, value: Any) -> int | None:
    """Return the size of a group or a block, or None for a whole row."""
    if value == -1:
        return None
    if not isinstance(value, int) or value < 1:
        raise _UnsupportedError(name, value)
    return value


def _grouped_layouts(config: Json, supported_bits: Collection[int]) -> tuple[Layout, ...]:
    """Return the layout of AWQ or GPTQ, and those that `dynamic` gives some layers instead."""
    overrides: list[Json] = [{}]
    overrides += [settings for pattern, settings in (config.get("dynamic") or {}).items() if pattern[:2] != "-:"]
    layouts = []
    for override in overrides:
        settings = config | (override or {})
        _refuse_any(settings, "rotation", "adapter")
        _setting(settings, "pack_dtype", ["int32"], default="int32")
        bits = _setting(settings, "bits", supported_bits, default=4)
        layouts.append(Layout(bits, _size("group_size", settings.get("group_size", 128)), has_zeros=True))
    return tuple(layouts)


def _awq(config: Json) -> Quantization:
    for name in "version", "format", "checkpoint_format":
        _setting(config, name, ["gemm"], default="gemm")
    return Quantization("awq", _grouped_layouts(config, [4]))


def _gptq(config: Json) -> Quantization:
    _refuse_any(config, "is_marlin_format")
    name = "checkpoint_format" if config.get("checkpoint_format") else "format"
    version = _setting(config, name, ["gptq", "gptq_v2"], default="gptq")
    return Quantization("gptq", _grouped_layouts(config, [4, 8]), zeros_are_less_one=version == "gptq")


def _compressed_tensors(config: Json) -> Quantization:
    _refuse_any(config, "transform_config")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _UnsupportedError("the sparse format", sparsity)
    formats = ["pack-quantized", "int-quantized", "float-quantized", "naive-quantized"]
    layouts = []
    for group in (config.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            is_packed = _setting(group, "format", formats, default=config.get("format")) == "pack-quantized"
            layouts.append(_compressed_layout(weights, is_packed))
    return Quantization("compressed-tensors", tuple(layouts))


def _compressed_layout(weights: Json, is_packed: bool) -> Layout:
    is_float = _setting(weights, "type", ["int", "float"], default="int") == "float"
    bits = _setting(weights, "num_bits", [8] if is_float else [4, 8], default=8)
    group_size = _size("group_size", weights.get("group_size") or -1)
    usual_strategy = "group" if group_size else "tensor"
    strategy = _setting(weights, "strategy", ["tensor", "channel", "group", "block"], default=usual_strategy)
    block_rows = None if strategy == "tensor" else 1
    if strategy == "block":
        block_rows, group_size = _block(weights, "block_structure")
    has_zeros = not is_float and not weights.get("symmetric", True)
    return Layout(bits if is_packed else 8, group_size, block_rows, is_float, has_zeros)


def _fp8(config: Json) -> Quantization:
    _setting(config, "fmt", ["e4m3"], default="e4m3")
    if not config.get("weight_block_size"):
        return Quantization("fp8", (Layout(8, None, None, is_float=True), Layout(8, None, is_float=True)))
    block_rows, group_size = _block(config, "weight_block_size")
    return Quantization("fp8", (Layout(8, group_size, block_rows, is_float=True),))


def _block(config: Json, name: str) -> tuple[int | None, int | None]:
    block = config.get(name)
    if not isinstance(block, list) or len(block) != 2:
        raise _UnsupportedError(name, block)
    return _size(name, block[0]), _size(name, block[1])


_METHODS: dict[str, Callable[[Json], Quantization]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
}
