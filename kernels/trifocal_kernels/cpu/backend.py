"""The CPU kernels behind the common interface. Activations are float32 whatever the weights are."""

from collections.abc import Sequence

import torch  # isort: skip  (before Numba, so that both use torch's OpenMP library)
import numba
import numpy as np
from torch import Tensor

from trifocal_kernels.cpu import target
from trifocal_kernels.cpu.arena import Arena, empty_on_huge_pages
from trifocal_kernels.cpu.arrays import (
    PackedWeight,
    cache_arrays,
    metadata_arrays,
    norm_arrays,
    rule_arrays,
    state_arrays,
    state_metadata_arrays,
)
from trifocal_kernels.cpu.attention import attend
from trifocal_kernels.cpu.cutoff import cutoff
from trifocal_kernels.cpu.delta import TILE, gated_delta
from trifocal_kernels.cpu.experts import mix_experts, workspace_width
from trifocal_kernels.cpu.fixed_point_packing import pack_in_fixed_point
from trifocal_kernels.cpu.gate import sigmoid_gate
from trifocal_kernels.cpu.grouped_packing import pack_grouped
from trifocal_kernels.cpu.linear import linear
from trifocal_kernels.cpu.logits import log_softmax, mask_logits, penalize
from trifocal_kernels.cpu.lora import add_lora, sort_into_blocks
from trifocal_kernels.cpu.lora_packing import pack_adapters
from trifocal_kernels.cpu.norm import normalize
from trifocal_kernels.cpu.packing import Unpacked, pack_weights, unpack_rows
from trifocal_kernels.cpu.patch_attention import FixedPointPatchAttention
from trifocal_kernels.cpu.recorder import record
from trifocal_kernels.cpu.rotary import rotate_and_cache
from trifocal_kernels.cpu.rowwise import activate, activated_width
from trifocal_kernels.cpu.target import PANEL
from trifocal_kernels.operands import (
    Activation,
    AttentionMetadata,
    DeltaRule,
    DeltaShape,
    Experts,
    KvCache,
    Linear,
    Lora,
    LoraFactors,
    Norm,
    QkNorm,
    Rotation,
    StateCache,
    StateMetadata,
)
from trifocal_kernels.patch_attention import PatchAttention, PatchSequences
from trifocal_kernels.quantization import QuantizedWeight, Weight, WeightFormat
from trifocal_kernels.reference import Forward, FusedForward, Kernels

_NO_ROTATION = np.empty((0, 0, 0), np.float32)


class CpuKernels(Kernels):
    """Owns the memory of the weights that it packs. A row's result never depends on the other rows of a call.

    The kernels index raw memory: tensors must be contiguous, and of the shapes that the interface names.
    """

    name = "cpu"
    best_rows = 1024

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.activation_dtype = torch.float32
        self.is_fixed_point = target.FIXED_POINT and dtype == torch.bfloat16
        self.product_precision = 2**-13 if self.is_fixed_point else torch.finfo(torch.float32).eps
        self.threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self.threads)
        torch.set_num_threads(self.threads)  # again, as Numba's start has set the pool that they share to all cores
        self._arena = Arena()

    def describe(self) -> str:
        products = " with 16-bit fixed-point products" if self.is_fixed_point else ""
        return f"cpu (Numba, {target.NAME}{products}, {self.threads} threads)"

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        scale: Tensor | None = None,
    ) -> Linear:
        outputs, inputs = weight.shape
        is_gated = activation == Activation.GATED_SILU
        packed = self._pack_layers([weight], scale, bias, is_gated)
        return Linear(packed, activation, inputs, outputs // 2 if is_gated else outputs)

    def pack_stack(self, weights: Weight, activation: Activation = Activation.NONE) -> Linear:
        count, outputs, inputs = weights.shape
        is_gated = activation == Activation.GATED_SILU
        packed = self._pack_layers([weights[i] for i in range(count)], None, None, is_gated)
        return Linear(packed, activation, inputs, outputs // 2 if is_gated else outputs)

    def _pack_layers(
        self, layers: list[Weight], scale: Tensor | None, bias: Tensor | None, is_gated: bool
    ) -> PackedWeight:
        bias = torch.zeros(layers[0].shape[0]) if bias is None else bias.to(self.dtype).float()
        grouped = [
            layer for layer in layers if isinstance(layer, QuantizedWeight) and layer.format != WeightFormat.INT8
        ]
        if grouped:
            return pack_grouped(grouped, bias, is_gated, self._arena, as_floats=self.dtype == torch.float32)
        converted = (self._convert(layer, scale, bias) for layer in layers)
        if self.is_fixed_point and not isinstance(layers[0], QuantizedWeight):
            return pack_in_fixed_point(converted, len(layers), is_gated, self._arena)
        return pack_weights(converted, len(layers), is_gated, self._arena)

    def _convert(self, weight: Weight, scale: Tensor | None, bias: Tensor) -> Unpacked:
        if isinstance(weight, QuantizedWeight):
            return Unpacked(weight.codes, weight.scales[:, 0].float(), bias)
        scale = torch.ones(len(weight)) if scale is None else scale.to(self.dtype).float()
        return Unpacked(weight.to(self.dtype), scale, bias)

    def pack_lora(self, adapters: Sequence[Sequence[LoraFactors]], inputs: int, outputs: int) -> Lora:
        return Lora(pack_adapters(adapters, inputs, outputs, self.dtype, self._arena), inputs, outputs)

    def embedding(self, table: Linear, ids: Tensor) -> Tensor:
        return unpack_rows(table.weight, ids.numpy(), table.inputs, self.dtype)

    def linear(self, x: Tensor, layer: Linear, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        source = x.numpy()
        out = np.empty((len(source), layer.outputs), np.float32) if residual is None else residual.numpy()
        accumulate = residual is not None
        linear(out, source, layer.weight, int(layer.activation), accumulate, norm_arrays(norm), self.threads)
        return torch.from_numpy(out) if residual is None else residual

    def add_lora(self, y: Tensor, x: Tensor, lora: Lora, adapters: Tensor) -> None:
        add_lora(y.numpy(), x.numpy(), lora.factors, sort_into_blocks(adapters.numpy()), self.threads)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation == Activation.NONE:
            return x
        source = x.numpy()
        out = np.empty((len(source), activated_width(source.shape[1], activation)), np.float32)
        activate(out, source, int(activation))
        return torch.from_numpy(out)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        out = torch.empty_like(x)
        normalize(out.numpy(), x.numpy(), norm_arrays(norm))
        return out

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        sigmoid_gate(x.numpy(), gate.numpy())

    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
        source = x.numpy()
        rows, hidden = source.shape
        width = experts.down.inputs
        out = np.empty((rows, hidden), np.float32) if residual is None else residual.numpy()
        workspace = np.empty(rows * workspace_width(experts), np.float32)
        mix_experts(
            out,
            source,
            router_logits.numpy(),
            experts.gate_up.weight,
            experts.down.weight,
            width,
            experts.active,
            residual is not None,
            workspace,
            self.threads,
        )
        return torch.from_numpy(out) if residual is None else residual

    def new_cache(self, pages: int, page_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> KvCache:
        keys = empty_on_huge_pages([pages, kv_heads, page_size // PANEL, head_dim, PANEL], dtype)
        values = empty_on_huge_pages([pages, kv_heads, -(-head_dim // PANEL), page_size, PANEL], dtype)
        return KvCache(keys, values, page_size, kv_heads, head_dim)

    def copy_pages(self, caches: list[KvCache], sources: list[int], destinations: list[int]) -> None:
        for cache in caches:
            for array in cache_arrays(cache):
                for source, destination in zip(sources, destinations, strict=True):
                    array[destination] = array[source]

    def rotate_and_cache(
        self, qkv: Tensor, rotation: Rotation | None, cache: KvCache, slot_mapping: Tensor, norm: QkNorm | None = None
    ) -> None:
        cos_sin = _NO_ROTATION if rotation is None else rotation.cos_sin.numpy()
        slots = slot_mapping.numpy()
        rotate_and_cache(qkv.numpy(), norm_arrays(norm), cos_sin, cache_arrays(cache), slots, self.threads)

    def attend(self, qkv: Tensor, cache: KvCache, metadata: AttentionMetadata) -> Tensor:
        source = qkv.numpy()
        tokens, width = source.shape
        out = np.empty((tokens, width - 2 * cache.kv_heads * cache.head_dim), np.float32)
        attend(out, source, cache_arrays(cache), metadata_arrays(metadata), self.threads)
        return torch.from_numpy(out)

    def new_patch_attention(
        self, divisions: Sequence[PatchSequences], heads: int, head_dim: int, page_size: int
    ) -> PatchAttention:
        if self.is_fixed_point:
            return FixedPointPatchAttention(divisions, heads, head_dim, self.threads)
        return super().new_patch_attention(divisions, heads, head_dim, page_size)

    def new_state_cache(self, states: int, shape: DeltaShape, drafted_tokens: int) -> StateCache:
        return StateCache(
            matrices=torch.empty(states, shape.value_heads, -(-shape.value_dim // TILE), shape.key_dim, TILE),
            history=torch.empty(states, shape.taps - 1, shape.channels),
            draft_inputs=torch.empty(drafted_tokens, shape.input_width),
        )

    def gated_delta(self, x: Tensor, rule: DeltaRule, cache: StateCache, metadata: StateMetadata) -> Tensor:
        source = x.numpy()
        out = np.empty((len(source), rule.shape.output_width), np.float32)
        gated_delta(out, source, rule_arrays(rule), state_arrays(cache), state_metadata_arrays(metadata), self.threads)
        return torch.from_numpy(out)

    def fuse(self, forward: Forward, width: int) -> FusedForward:
        return record(forward, width, self.threads)

    def penalize(self, logits: Tensor, tallies: Tensor, pairs: Tensor, penalties: Tensor) -> None:
        penalize(logits.numpy(), tallies.numpy(), pairs.numpy(), penalties.numpy())

    def mask_logits(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        mask_logits(logits.numpy(), rows.numpy(), allowed.numpy())

    def log_softmax(self, logits: Tensor) -> Tensor:
        source = logits.numpy()
        out = np.empty_like(source)
        log_softmax(out, source)
        return torch.from_numpy(out)

    def argmax(self, x: Tensor) -> Tensor:
        return torch.from_numpy(x.numpy().argmax(-1))  # torch's does not use vector instructions

    def cutoff(self, scores: Tensor, weights: Tensor, targets: Tensor) -> Tensor:
        out = torch.empty_like(targets)
        cutoff(out.numpy(), scores.contiguous().numpy(), weights.contiguous().numpy(), targets.contiguous().numpy())
        return out
