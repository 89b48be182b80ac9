"""Reads a checkpoint's tensors by name, and notices those that are missing, misshapen or left over."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from trifocal_kernels.operands import Activation, Linear, Norm
from trifocal_kernels.reference import Kernels
from trifocal_models.checkpoint import Checkpoint, CheckpointError
from trifocal_models.ranks import Ranks


class Weights:
    """Hands out layers, packed for `kernels`. On the meta device it needs only the index, and no tensor file."""

    def __init__(self, checkpoint: Checkpoint, rename: Callable[[str], str], kernels: Kernels, ranks: Ranks) -> None:
        self.kernels, self.ranks = kernels, ranks
        self._folder = checkpoint.folder
        files = checkpoint.read_json("model.safetensors.index.json").get("weight_map")
        files = files or dict.fromkeys(self._open("model.safetensors").keys(), "model.safetensors")
        self._unread = {rename(stored): (stored, file) for stored, file in files.items()}
        hidden: dict[str, Any] = {"disable": True} if ranks.index else {}  # otherwise TQDM_DISABLE decides
        self._progress = tqdm(total=len(files), desc="Loading weights", unit=" tensors", delay=0.5, **hidden)

    def __contains__(self, name: str) -> bool:
        return name in self._unread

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
        if mapped.shape != shape:
            raise CheckpointError(f"the weight {stored} is {list(mapped.shape)}, but the config implies {list(shape)}")
        tensor = mapped[part]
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
    ) -> Linear:
        """One layer that stacks the named projections, each with its number of outputs.

        A rank may take some `rows` of each, or some `columns`. Only the rank with the first columns has the bias.
        """
        rows, columns = rows or [slice(0, outputs) for outputs in projections.values()], columns or slice(0, inputs)
        weights, biases = [], []
        for (name, outputs), own in zip(projections.items(), rows, strict=True):
            weights.append(self.tensor(f"{name}.weight", outputs, inputs, part=(own, columns)))
            if bias:
                biases.append(self.tensor(f"{name}.bias", outputs, part=(own,)))
        return self.kernels.pack(
            torch.cat(weights), torch.cat(biases) if bias and not columns.start else None, activation
        )

    def rms_norm(self, name: str, width: int, epsilon: float) -> Norm:
        return Norm(self.plain(f"{name}.weight", width), None, epsilon)

    def layer_norm(self, name: str, width: int, epsilon: float) -> Norm:
        return Norm(self.plain(f"{name}.weight", width), self.plain(f"{name}.bias", width), epsilon)

    def finish(self) -> None:
        self._progress.close()
        if unknown := sorted(stored for stored, _ in self._unread.values()):
            more = f" and {len(unknown) - 3} more" if len(unknown) > 3 else ""
            raise CheckpointError(
                f"the checkpoint has weights that its config does not: {', '.join(unknown[:3])}{more}"
            )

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
