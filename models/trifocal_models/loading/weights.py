"""Reads a checkpoint's tensors by name, and notices those that are missing, misshapen or left over."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from trifocal_kernels.operands import Activation, Linear, Norm, quantized
from trifocal_kernels.reference import Kernels
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError, first_few
from trifocal_models.loading.lora import Adapter
from trifocal_models.ranks import Ranks


class Weights:
    """Hands out layers, packed for `kernels`. On the meta device it needs only the index, and no tensor file."""

    def __init__(self, checkpoint: Checkpoint, rename: Callable[[str], str], kernels: Kernels, ranks: Ranks) -> None:
        self.kernels, self.ranks = kernels, ranks
        self._folder = checkpoint.folder
        self._adapter = Adapter(checkpoint.adapter, rename) if checkpoint.adapter else None
        if (self._folder / "model.safetensors").exists():  # an index beside it is left from an earlier save
            files = dict.fromkeys(self._open("model.safetensors").keys(), "model.safetensors")
        elif not (files := checkpoint.read_json("model.safetensors.index.json").get("weight_map", {})):
            raise CheckpointError(
                f"{self._folder} has no model.safetensors, and no index of several; "
                "pytorch_model.bin is not read, so save the model as safetensors"
            )
        self._unread = {rename(stored): (stored, file) for stored, file in files.items()}
        hidden: dict[str, Any] = {"disable": True} if ranks.index else {}  # otherwise TQDM_DISABLE decides
        self._progress = tqdm(total=len(files), desc="Loading weights", unit=" tensors", delay=0.5, **hidden)

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def tie(self, first: str, second: str) -> bool:
        """Whether `first` can serve as `second` too. Not if both are stored, or if the adapter changes either."""
        if (first in self) == (second in self):
            return False
        self._unread[first] = self._unread.pop(first if first in self else second)
        if self._adapter and self._adapter.unties(first, second):
            self._unread[second] = self._unread[first]
            self._progress.total = self._progress.n + len(self._unread)
        return second not in self

    def tensor(self, name: str, *shape: int, part: tuple[slice, ...] = ()) -> Tensor:
        """Only `part` is read from the disk. Where it runs past the tensor's end, it is padded with zeros."""
        if name not in self._unread:
            raise CheckpointError(f"the checkpoint lacks the weight {name}")
        stored, file = self._unread.pop(name)
        self._progress.update()
        wanted = [*(cut.stop - cut.start for cut in part), *shape[len(part) :]]
        if self.kernels.device.type == "meta":
            return torch.empty(wanted, device="meta")
        try:
            # The file is mapped anew for each tensor, so that what has been packed does not also stay resident.
            mapped = self._open(file).get_tensor(stored)
        except SafetensorError as error:
            raise CheckpointError(f"cannot read the weight {stored} from {self._folder / file}: {error}") from error
        if not mapped.is_floating_point() or mapped.itemsize < 2:
            raise CheckpointError(f"the weight {stored} is quantised ({mapped.dtype}); use the 16-bit original")
        if mapped.shape != shape:
            raise CheckpointError(f"the weight {stored} is {list(mapped.shape)}, but the config implies {list(shape)}")
        tensor = self._adapter.merged(name, mapped, part) if self._adapter else mapped[part]
        padding = [
            size for have, want in zip(tensor.shape[::-1], wanted[::-1], strict=True) for size in (0, want - have)
        ]
        return functional.pad(tensor, padding) if any(padding) else tensor

    def plain(self, name: str, *shape: int) -> Tensor:
        """A tensor that takes part in the arithmetic as it is."""
        kernels = self.kernels
        return self.tensor(name, *shape).to(kernels.dtype).to(kernels.device, kernels.activation_dtype, copy=True)

    def linear(
        self,
        projections: dict[str, int],
        inputs: int,
        activation: Activation = Activation.NONE,
        *,
        bias: bool,
        rows: Sequence[slice] = (),
        columns: slice | None = None,
        scale: str | None = None,
        int8: bool = False,
    ) -> Linear:
        """One layer that stacks the named projections, each with its number of outputs.

        A rank may take some `rows` of each, or some `columns`. Only the rank with the first columns has the bias.
        `scale` names a vector that multiplies the layer's result.
        """
        rows, columns = rows or [slice(0, outputs) for outputs in projections.values()], columns or slice(0, inputs)
        weights, biases = [], []
        for (name, outputs), own in zip(projections.items(), rows, strict=True):
            weights.append(self.tensor(f"{name}.weight", outputs, inputs, part=(own, columns)))
            if bias:
                biases.append(self.tensor(f"{name}.bias", outputs, part=(own,)))
        factors = self.tensor(scale, sum(projections.values())) if scale else None
        summand = (
            torch.cat(biases).float() * (1 if factors is None else factors) if bias and not columns.start else None
        )
        weight = torch.cat(weights)
        if int8:
            weight, factors = quantized(weight, self.kernels.dtype)
        return self.kernels.pack(weight, summand, activation, factors)

    def mlp(
        self, first: str, second: str, inputs: int, width: int, activation: Activation, outputs: int | None = None
    ) -> tuple[Linear, Linear]:
        """Two layers with biases, whole on each rank."""
        up = self.linear({first: width}, inputs, activation, bias=True)
        return up, self.linear({second: outputs or inputs}, width, bias=True)

    def convolution(self, name: str, outputs: int, *window: int) -> Linear:
        """One that steps by its window, as a layer on patches whose colours come last."""
        weight = self.tensor(f"{name}.weight", outputs, 3, *window).movedim(1, -1).flatten(1)
        return self.kernels.pack(weight, self.tensor(f"{name}.bias", outputs) if f"{name}.bias" in self else None)

    def rms_norm(self, name: str, width: int, epsilon: float) -> Norm:
        return Norm(self.plain(f"{name}.weight", width), None, epsilon)

    def layer_norm(self, name: str, width: int, epsilon: float) -> Norm:
        return Norm(self.plain(f"{name}.weight", width), self.plain(f"{name}.bias", width), epsilon)

    def finish(self) -> None:
        self._progress.close()
        if unknown := sorted(stored for stored, _ in self._unread.values()):
            raise CheckpointError(f"the checkpoint has weights that its config does not: {first_few(unknown)}")
        if self._adapter:
            self._adapter.finish()

    def _open(self, file: str) -> Any:
        try:
            return safe_open(self._folder / file, framework="pt")
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"cannot read {self._folder / file}: {error}") from error


def replace_prefix(name: str, prefixes: dict[str, str]) -> str:
    """Rename by the first prefix that matches."""
    for old, new in prefixes.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name
