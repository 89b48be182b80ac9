"""A model's linear layer, which hides its weights' formats and its adapters from the layers that use it."""

from dataclasses import dataclass

from torch import Tensor

from trifocal_kernels.operands import Activation, Linear, Lora, Norm
from trifocal_kernels.reference import Kernels


@dataclass(frozen=True)
class Projection:
    """Usually one product, into which the kernels fuse the norm, the activation and the residual.

    It has several `parts`, side by side, where a checkpoint quantises the weights of one fused layer differently.
    Then, and where adapters change it, the activation is a step of its own.
    """

    parts: tuple[Linear, ...]
    weight_bytes: int  # without the adapters
    lora: Lora | None = None
    late_activation: Activation = Activation.NONE  # which no part has

    def forward(
        self,
        kernels: Kernels,
        x: Tensor,
        adapters: Tensor | None = None,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Do what `Kernels.linear` does, with each row's adapter. adapters: [rows], as in a `ForwardContext`."""
        is_adapted = self.lora is not None and adapters is not None
        if len(self.parts) == 1 and self.late_activation == Activation.NONE and not is_adapted:
            return kernels.linear(x, self.parts[0], norm, residual)

        if norm is not None:
            x = kernels.normalize(x, norm)
        if len(self.parts) == 1 and self.late_activation == Activation.NONE:
            y = kernels.linear(x, self.parts[0], residual=residual)
        else:
            assert residual is None, "a layer with a residual has one weight and no activation"
            products = [kernels.linear(x, part) for part in self.parts]
            y = kernels.concatenate(products) if len(products) > 1 else products[0]
        if self.lora is not None and adapters is not None:
            kernels.add_lora(y, x, self.lora, adapters)
        return y if self.late_activation == Activation.NONE else kernels.activate(y, self.late_activation)

    @property
    def inputs(self) -> int:
        return self.parts[0].inputs

    @property
    def outputs(self) -> int:
        """Return the width after the activation."""
        width = sum(part.outputs for part in self.parts)
        return width // 2 if self.late_activation == Activation.GATED_SILU else width

    @property
    def flops_per_row(self) -> int:
        return sum(part.flops_per_row for part in self.parts)
