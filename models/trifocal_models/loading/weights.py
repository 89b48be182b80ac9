"""Reads a checkpoint's weights as a model's layers, whatever their format, and with their adapters."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from trifocal_kernels.operands import Activation, Norm
from trifocal_kernels.quantization import Weight
from trifocal_kernels.reference import Kernels
from trifocal_models.layers.projection import Projection
from trifocal_models.loading.adapters.merging import MergedAdapter
from trifocal_models.loading.adapters.modules import LoraModules
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError
from trifocal_models.loading.matrix import Matrix, pack_projection
from trifocal_models.loading.parts import padded, part_of, part_shape
from trifocal_models.loading.quantized.config import Quantization
from trifocal_models.loading.quantized.readers import ACTIVATION_TENSORS, is_quantized, read_quantized
from trifocal_models.loading.quantized.rounding import rounded, rounding_of
from trifocal_models.loading.tensors import TensorFiles
from trifocal_models.ranks import Ranks


class Mlp(NamedTuple):
    up: Projection  # with the activation
    down: Projection


class Weights:
    """Hands out each of a checkpoint's weights once, with any `--lora` merged, and as layers packed for `kernels`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        quantization: Quantization,
        rename: Callable[[str], str],
        kernels: Kernels,
        ranks: Ranks,
        unused: tuple[str, ...] = (),
    ) -> None:
        self.kernels = kernels
        self.ranks = ranks
        self.quantization = quantization
        self.lora_modules = LoraModules(checkpoint.lora_modules, rename)
        self._merged = MergedAdapter(checkpoint.adapter, rename) if checkpoint.adapter else None
        is_meta = kernels.device.type == "meta"
        self.files = TensorFiles(checkpoint, rename, unused, is_meta, shows_progress=ranks.index == 0)
        if quantization.method:
            self.files.skip_endings(ACTIVATION_TENSORS)

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def has_layer(self, name: str) -> bool:
        return f"{name}.weight" in self or self.is_quantized(name)

    def is_quantized(self, name: str) -> bool:
        return is_quantized(self.files, self.quantization, name)

    def tie(self, first: str, second: str) -> bool:
        """Let the layer `first` serve as `second` too, unless both are stored or `--lora` changes either.

        Returns whether it does.
        """
        if self.is_quantized(first) or self.has_layer(first) == self.has_layer(second):
            return False
        first = f"{first}.weight"
        second = f"{second}.weight"
        stored_as, other = (first, second) if first in self else (second, first)
        self.files.alias(other, stored_as)
        if self._merged and self._merged.unties(first, second):
            return False
        self.files.skip(second)
        return True

    def tensor(self, name: str, *shape: int, part: tuple[slice, ...] = ()) -> Tensor:
        """Read `part` of a tensor of floats, and no more of it. Past the tensor's end, a part is zeros."""
        stored = self.files.take(name, shape)
        if self._merged is None or stored.is_meta:
            return part_of(stored, *part)
        return padded(self._merged.merged(name, stored, part), part_shape(shape, part))

    def activation_tensor(self, name: str, *shape: int) -> Tensor:
        """Read a tensor that meets the activations unpacked, such as a norm's weight, in their dtype and device."""
        rounded = self.tensor(name, *shape).to(self.kernels.dtype)
        return rounded.to(self.kernels.device, self.kernels.activation_dtype, copy=True)

    def weight(self, name: str, outputs: int, inputs: int, rows: slice, columns: slice) -> Weight:
        """Read a part of a linear layer's weight: as it is quantised in the checkpoint, or as `--quantize` says."""
        if not self.is_quantized(name):
            return self.rounded(name, self.tensor(f"{name}.weight", outputs, inputs, part=(rows, columns)))
        if self._merged and self._merged.changes(f"{name}.weight"):
            raise CheckpointError(
                f"--lora cannot merge into {name}, which is quantised; serve the adapter with --lora-modules"
            )
        return read_quantized(self.files, self.quantization, name, outputs, inputs).part(rows, columns)

    def rounded(self, name: str, weight: Tensor) -> Weight:
        return rounded(weight, rounding_of(self.quantization, name), self.kernels.dtype)

    def matrix(
        self,
        name: str,
        outputs: int,
        inputs: int,
        *,
        bias: bool,
        rows: slice | None = None,
        columns: slice | None = None,
    ) -> Matrix:
        """Read a linear layer, or a rank's `rows` or `columns` of it. Only the first columns come with the bias."""
        rows = rows or slice(0, outputs)
        columns = columns or slice(0, inputs)
        weight = self.weight(name, outputs, inputs, rows, columns)
        own_bias = None
        if bias:
            own_bias = self.tensor(f"{name}.bias", outputs, part=(rows,))
        else:
            self.skip_bias_of_zeros(name)
        adapters = self.lora_modules.linear(name, outputs, inputs, rows, columns)
        return Matrix(weight, own_bias if columns.start == 0 else None, adapters)

    def skip_bias_of_zeros(self, name: str) -> None:
        """AutoGPTQ saves one for each layer that has no bias."""
        if self.quantization.method == "gptq":
            stored = self.files.peek(f"{name}.bias")
            if stored is None or not stored.any():
                self.files.skip(f"{name}.bias")

    def pack(self, *matrices: Matrix, activation: Activation = Activation.NONE) -> Projection:
        """Make one layer whose outputs are those of the matrices, side by side."""
        return pack_projection(self.kernels, matrices, activation)

    def linear(
        self,
        projections: dict[str, int],
        inputs: int,
        activation: Activation = Activation.NONE,
        *,
        bias: bool,
        rows: slice | None = None,
        columns: slice | None = None,
        layer_scale: str | None = None,
    ) -> Projection:
        """Read one layer that stacks the named projections, each given with its number of outputs.

        `layer_scale` names a vector that multiplies the result of a single projection.
        """
        matrices = [
            self.matrix(name, outputs, inputs, bias=bias, rows=rows, columns=columns)
            for name, outputs in projections.items()
        ]
        if layer_scale:
            (matrix,) = matrices
            matrices = [matrix.scaled(self.tensor(layer_scale, matrix.outputs))]
        return self.pack(*matrices, activation=activation)

    def mlp(
        self, up: str, down: str, inputs: int, width: int, activation: Activation, outputs: int | None = None
    ) -> Mlp:
        """Read two layers with biases, whole on each rank."""
        return Mlp(
            up=self.linear({up: width}, inputs, activation, bias=True),
            down=self.linear({down: outputs or inputs}, width, bias=True),
        )

    def convolution(self, name: str, outputs: int, *window: int) -> Projection:
        """Read a convolution that steps by its window, as a linear layer on patches whose colours come last."""
        weight = self.tensor(f"{name}.weight", outputs, 3, *window).movedim(1, -1).flatten(1)
        bias = self.tensor(f"{name}.bias", outputs) if f"{name}.bias" in self else None
        return self.pack(Matrix(weight, bias, self.lora_modules.convolution(name, outputs, window)))

    def rms_norm(self, name: str, width: int, epsilon: float, is_zero_centered: bool = False) -> Norm:
        weight = self.activation_tensor(f"{name}.weight", width).float()
        return Norm(1 + weight if is_zero_centered else weight, None, epsilon)

    def layer_norm(self, name: str, width: int, epsilon: float) -> Norm:
        weight = self.activation_tensor(f"{name}.weight", width)
        return Norm(weight, self.activation_tensor(f"{name}.bias", width), epsilon)

    def finish(self) -> None:
        """Refuse a checkpoint or an adapter that has tensors which the model has not read."""
        self.files.finish()
        if self._merged:
            self._merged.finish()
        self.lora_modules.finish()


def replace_prefix(name: str, prefixes: dict[str, str]) -> str:
    """Rename by the first prefix that matches."""
    for old, new in prefixes.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name
