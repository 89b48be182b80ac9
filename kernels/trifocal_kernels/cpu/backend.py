"""The CPU kernels behind the common interface. Activations are float32 whatever the weights are."""

import torch  # isort: skip  (before Numba, so that both use torch's OpenMP library)
import numba
import numpy as np
from torch import Tensor

from trifocal_kernels.cpu import target
from trifocal_kernels.cpu.arena import Arena
from trifocal_kernels.cpu.arrays import AddressedStack, of_cache, of_norm, of_sequences, shared_array
from trifocal_kernels.cpu.attention import attend
from trifocal_kernels.cpu.cutoff import cutoff
from trifocal_kernels.cpu.fixed_point import LONGEST, round_rows
from trifocal_kernels.cpu.layers import run_layers
from trifocal_kernels.cpu.linear import STRIP, in_strips, linear, pack_panels
from trifocal_kernels.cpu.norm import normalize
from trifocal_kernels.cpu.panel import stored_column
from trifocal_kernels.cpu.rotary import rotate_and_cache
from trifocal_kernels.cpu.target import PANEL
from trifocal_kernels.operands import (
    Activation,
    AttentionMetadata,
    HeadNorm,
    KvCache,
    Layer,
    Linear,
    Norm,
    Places,
    Rotation,
    Stack,
)
from trifocal_kernels.reference import Add, Kernels

_NO_ROTATION = np.empty((0, 0, 0), np.float32)


def in_fixed_point(weight: Tensor) -> tuple[Tensor, Tensor]:
    """An [outputs, inputs] weight as int16, and what a unit is worth in each output."""
    shorts, units = torch.empty(weight.shape, dtype=torch.int16), torch.empty(len(weight))
    for out, unit, rows in zip(*(each.split(256) for each in (shorts, units, weight)), strict=True):
        round_rows(out.numpy(), unit.numpy(), rows.float().contiguous().numpy(), LONGEST)
    return shorts, units


class CpuKernels(Kernels):
    """The kernels index raw memory: tensors must be contiguous, and of the shapes that the interface names."""

    name = "cpu"
    best_rows = 1024

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.activation_dtype = torch.float32
        self.is_fixed_point = target.FIXED_POINT and dtype == torch.bfloat16
        self.product_step = 2**-13 if self.is_fixed_point else torch.finfo(torch.float32).eps
        self.threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self.threads)
        torch.set_num_threads(self.threads)  # again, as Numba's start has set the pool that they share to all cores
        self._arena = Arena()

    def describe(self) -> str:
        products = " with 16-bit fixed-point products" if self.is_fixed_point else ""
        return f"cpu (Numba, {target.NAME}{products}, {self.threads} threads)"

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        scale: Tensor | None = None,
    ) -> Linear:
        gated = activation == Activation.GATED_SILU
        outputs, inputs = weight.shape
        bias, scale = (
            torch.full([outputs], neutral) if vector is None else vector.to(self.dtype).float()
            for vector, neutral in ((bias, 0.0), (scale, 1.0))
        )
        if weight.dtype != torch.int8:
            weight = weight.to(self.dtype)
            if self.is_fixed_point:
                weight, units = in_fixed_point(weight)
                scale = scale * units
        panels = shared_array(self._arena.place(pack_panels(weight, gated)))
        factors = torch.stack([in_strips(vector, gated).reshape(-1, STRIP) for vector in (scale, bias)], dim=1)
        return Linear(panels, None, activation, inputs, outputs // (1 + gated), self._arena.place(factors).numpy())

    def lookup(self, table: Linear, ids: Tensor) -> Tensor:
        strip, place = np.divmod(ids.numpy(), STRIP)
        panel, column = np.divmod(place, PANEL)
        if table.weight.dtype in (np.int8, np.int32):
            kind, pair = (np.int8, np.int16) if table.weight.dtype == np.int8 else (np.int16, np.int32)
            rows = np.ascontiguousarray(table.weight.view(pair)[panel, strip, :, column]).view(kind)
            return torch.from_numpy(rows[:, : table.inputs] * table.scale[strip, 0, place, None])
        column = stored_column(column, table.weight.dtype == np.uint16)
        rows = np.ascontiguousarray(table.weight[panel, strip, :, column])
        return torch.from_numpy(rows).view(self.dtype)[:, : table.inputs].float().contiguous()

    def linear(self, x: Tensor, layer: Linear, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        source = x.numpy()
        out = np.empty((len(source), layer.outputs), np.float32) if residual is None else residual.numpy()
        activation, add = int(layer.activation), residual is not None
        linear(out, source, layer.weight, layer.scale, activation, add, *of_norm(norm), self.threads)
        return torch.from_numpy(out) if residual is None else residual

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        out = torch.empty_like(x)
        normalize(out.numpy(), x.numpy(), *of_norm(norm))
        return out

    def new_cache(self, pages: int, page_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> KvCache:
        keys = torch.empty(pages, kv_heads, page_size // PANEL, head_dim, PANEL, dtype=dtype)
        values = torch.empty(pages, kv_heads, -(-head_dim // PANEL), page_size, PANEL, dtype=dtype)
        return KvCache(keys, values, page_size, kv_heads, head_dim)

    def copy_pages(self, caches: list[KvCache], sources: list[int], destinations: list[int]) -> None:
        for cache in caches:
            for array in of_cache(cache):
                for source, destination in zip(sources, destinations, strict=True):
                    array[destination] = array[source]

    def rotate_and_cache(
        self, qkv: Tensor, rotation: Rotation | None, cache: KvCache, slots: Tensor, norm: HeadNorm | None = None
    ) -> None:
        cos_sin = _NO_ROTATION if rotation is None else rotation.cos_sin.numpy()
        rotate_and_cache(qkv.numpy(), *of_norm(norm), cos_sin, *of_cache(cache), slots.numpy(), self.threads)

    def attend(self, qkv: Tensor, cache: KvCache, sequences: AttentionMetadata) -> Tensor:
        source = qkv.numpy()
        out = np.empty((len(source), source.shape[1] - 2 * cache.kv_heads * cache.head_dim), np.float32)
        attend(out, source, *of_cache(cache), *of_sequences(sequences), sequences.causal, self.threads)
        return torch.from_numpy(out)

    def stack(self, layers: list[Layer], caches: list[KvCache]) -> Stack:
        return AddressedStack.of(layers, caches)

    def run_layers(self, x: Tensor, stack: Stack, part: slice, places: Places, add: Add | None = None) -> Tensor:
        if add or not isinstance(stack, AddressedStack):
            return super().run_layers(x, stack, part, places, add)
        layer = stack.layers[0]
        sizes, epsilon = (layer.qkv.outputs, layer.output.inputs, layer.gate_up.outputs), layer.attention_norm.epsilon
        where = places.rotation.cos_sin.numpy(), places.slots.numpy(), *of_sequences(places.sequences)
        run_layers(x.numpy(), stack.arrays[0], stack.addresses[part], sizes, epsilon, where, self.threads)
        return x

    def argmax(self, x: Tensor) -> Tensor:
        return torch.from_numpy(x.numpy().argmax(-1))  # torch's does not use vector instructions

    def cutoff(self, scores: Tensor, weights: Tensor, targets: Tensor) -> Tensor:
        out = torch.empty_like(targets)
        cutoff(out.numpy(), scores.contiguous().numpy(), weights.contiguous().numpy(), targets.contiguous().numpy())
        return out
