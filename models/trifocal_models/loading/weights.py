"""Reads a checkpoint's tensors by name, and notices those that are missing, misshapen or left over."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from trifocal_kernels.operands import Activation, Linear, Norm
from trifocal_kernels.quantization import quantize_int8
from trifocal_kernels.reference import Kernels
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError, first_few
from trifocal_models.loading.lora import Adapter
from trifocal_models.ranks import Ranks


class Mlp(NamedTuple):
    up: Linear  # with the activation
    down: Linear


class _Stored(NamedTuple):
    name: str  # in the checkpoint, before the family's `rename`
    file: str


class Weights:
    """Hands out each of a checkpoint's tensors once, with any LoRA adapter merged, and as layers packed for `kernels`.

    On the meta device it needs only the index, and no tensor file. Tensors whose names begin with one of the `unused`
    prefixes are skipped.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        rename: Callable[[str], str],
        kernels: Kernels,
        ranks: Ranks,
        unused: tuple[str, ...] = (),
    ) -> None:
        self.kernels = kernels
        self.ranks = ranks
        self._folder = checkpoint.folder
        self._adapter = Adapter(checkpoint.adapter, rename) if checkpoint.adapter else None
        files = {name: file for name, file in _files_by_tensor(checkpoint).items() if not name.startswith(unused)}
        self._unread = {rename(name): _Stored(name, file) for name, file in files.items()}
        hidden: dict[str, Any] = {"disable": True} if ranks.index else {}  # otherwise TQDM_DISABLE decides
        self._progress = tqdm(total=len(files), desc="Loading weights", unit=" tensors", delay=0.5, **hidden)

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def tie(self, first: str, second: str) -> bool:
        """Let `first` serve as `second` too, unless both are stored or the adapter changes either. Returns whether."""
        if (first in self) == (second in self):
            return False
        stored = self._unread.pop(first if first in self else second)
        self._unread[first] = stored
        if self._adapter and self._adapter.unties(first, second):
            self._unread[second] = stored
            self._progress.total = self._progress.n + len(self._unread)
            return False
        return True

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        """Return the shape of an unread tensor, or None if there is no such tensor or no file to say."""
        if name not in self or self.kernels.device.type == "meta":
            return None
        return tuple(self._map(self._unread[name]).shape)

    def tensor(self, name: str, *shape: int, part: tuple[slice, ...] = ()) -> Tensor:
        """Read `part` of a tensor, and no more of it. A part that runs past the tensor's end is padded with zeros."""
        if name not in self._unread:
            raise CheckpointError(f"the checkpoint lacks the weight {name}")
        stored = self._unread.pop(name)
        self._progress.update()
        part_shape = [*(span.stop - span.start for span in part), *shape[len(part) :]]
        if self.kernels.device.type == "meta":
            return torch.empty(part_shape, device="meta")
        mapped = self._map(stored)
        if mapped.shape != shape:
            raise CheckpointError(
                f"the weight {stored.name} is {list(mapped.shape)}, but the config implies {list(shape)}"
            )
        tensor = self._adapter.merged(name, mapped, part) if self._adapter else mapped[part]
        return padded(tensor, part_shape)

    def activation_tensor(self, name: str, *shape: int) -> Tensor:
        """Read a tensor that meets the activations unpacked, such as a norm's weight, in their dtype and device."""
        rounded = self.tensor(name, *shape).to(self.kernels.dtype)
        return rounded.to(self.kernels.device, self.kernels.activation_dtype, copy=True)

    def linear(
        self,
        projections: dict[str, int],
        inputs: int,
        activation: Activation = Activation.NONE,
        *,
        bias: bool,
        rows: Sequence[slice] = (),
        columns: slice | None = None,
        layer_scale: str | None = None,
        int8: bool = False,
    ) -> Linear:
        """Read one layer that stacks the named projections, each given with its number of outputs.

        A rank may take some `rows` of each, or some `columns`. Only the rank with the first columns has the bias.
        `layer_scale` names a vector that multiplies the layer's result.
        """
        rows = rows or [slice(0, outputs) for outputs in projections.values()]
        columns = columns or slice(0, inputs)
        weights = []
        biases = []
        for (name, outputs), own_rows in zip(projections.items(), rows, strict=True):
            weights.append(self.tensor(f"{name}.weight", outputs, inputs, part=(own_rows, columns)))
            if bias:
                biases.append(self.tensor(f"{name}.bias", outputs, part=(own_rows,)))
        scale = self.tensor(layer_scale, sum(projections.values())) if layer_scale else None

        own_bias = None
        if bias and columns.start == 0:
            own_bias = torch.cat(biases).float()
            if scale is not None:  # the kernels add the bias after they scale
                own_bias = own_bias * scale
        if scale is not None:
            return self.kernels.pack(torch.cat(weights), own_bias, activation, scale)
        return self.pack(torch.cat(weights), own_bias, activation, int8=int8)

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation = Activation.NONE, *, int8: bool
    ) -> Linear:
        """Make a layer of an [outputs, inputs] weight that has been read."""
        if not int8:
            return self.kernels.pack(weight, bias, activation)
        codes, scale = quantize_int8(weight, self.kernels.dtype)
        return self.kernels.pack(codes, bias, activation, scale)

    def pack_stack(self, weights: Tensor, activation: Activation = Activation.NONE, *, int8: bool) -> Linear:
        """Make a layer for each expert, of [experts, outputs, inputs] weights that have been read."""
        if not int8:
            return self.kernels.pack_stack(weights, activation)
        codes, scales = quantize_int8(weights, self.kernels.dtype)
        return self.kernels.pack_stack(codes, activation, scales)

    def mlp(
        self, up: str, down: str, inputs: int, width: int, activation: Activation, outputs: int | None = None
    ) -> Mlp:
        """Read two layers with biases, whole on each rank."""
        return Mlp(
            up=self.linear({up: width}, inputs, activation, bias=True),
            down=self.linear({down: outputs or inputs}, width, bias=True),
        )

    def convolution(self, name: str, outputs: int, *window: int) -> Linear:
        """Read a convolution that steps by its window, as a linear layer on patches whose colours come last."""
        weight = self.tensor(f"{name}.weight", outputs, 3, *window).movedim(1, -1).flatten(1)
        bias = self.tensor(f"{name}.bias", outputs) if f"{name}.bias" in self else None
        return self.kernels.pack(weight, bias)

    def rms_norm(self, name: str, width: int, epsilon: float, is_zero_centered: bool = False) -> Norm:
        weight = self.activation_tensor(f"{name}.weight", width).float()
        return Norm(1 + weight if is_zero_centered else weight, None, epsilon)

    def layer_norm(self, name: str, width: int, epsilon: float) -> Norm:
        weight = self.activation_tensor(f"{name}.weight", width)
        return Norm(weight, self.activation_tensor(f"{name}.bias", width), epsilon)

    def finish(self) -> None:
        """Refuse a checkpoint or an adapter that has tensors which the model has not read."""
        self._progress.close()
        if self._unread:
            unknown = sorted(stored.name for stored in self._unread.values())
            raise CheckpointError(f"the checkpoint has weights that its config does not: {first_few(unknown)}")
        if self._adapter:
            self._adapter.finish()

    def _map(self, stored: _Stored) -> Tensor:
        name, file = stored
        try:
            # The file is mapped anew for each tensor, so that what has been packed does not also stay resident.
            mapped = _open(self._folder / file).get_tensor(name)
        except SafetensorError as error:
            raise CheckpointError(f"cannot read the weight {name} from {self._folder / file}: {error}") from error
        if not mapped.is_floating_point() or mapped.itemsize < 2:
            raise CheckpointError(f"the weight {name} is quantised ({mapped.dtype}); use the 16-bit original")
        return mapped


def count_values(checkpoint: Checkpoint) -> dict[str, int]:
    """Return the number of values in each of a checkpoint's tensors, by its stored name. Only headers are read."""
    counts: dict[str, int] = {}
    for file in sorted(set(_files_by_tensor(checkpoint).values())):
        opened = _open(checkpoint.folder / file)
        counts |= {name: math.prod(opened.get_slice(name).get_shape()) for name in opened.keys()}  # noqa: SIM118
    return counts


def _files_by_tensor(checkpoint: Checkpoint) -> dict[str, str]:
    single = checkpoint.folder / "model.safetensors"
    if single.exists():  # an index beside it is left from an earlier save
        return dict.fromkeys(_open(single).keys(), single.name)
    files = checkpoint.read_json("model.safetensors.index.json").get("weight_map")
    if not files:
        raise CheckpointError(
            f"{checkpoint.folder} has no model.safetensors, and no index of several; "
            "pytorch_model.bin is not read, so save the model as safetensors"
        )
    return files


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error


def padded(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the tensor with zeros at the end of each dimension that is shorter than in `shape`."""
    padding = []  # before and after each dimension, the last one first
    for have, want in zip(reversed(tensor.shape), reversed(shape), strict=True):
        padding += [0, want - have]
    return functional.pad(tensor, padding) if any(padding) else tensor


def replace_prefix(name: str, prefixes: dict[str, str]) -> str:
    """Rename by the first prefix that matches."""
    for old, new in prefixes.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name
