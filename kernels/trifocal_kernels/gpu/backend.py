"""The Triton kernels behind the common interface."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
from torch import Tensor

from trifocal_kernels.gpu.attention import PlannedMetadata, paged_attention
from trifocal_kernels.gpu.card import Card, find_card
from trifocal_kernels.gpu.delta_chunked import run_chunked
from trifocal_kernels.gpu.delta_inputs import save_histories_and_drafts, sizes_of
from trifocal_kernels.gpu.delta_recurrent import run_recurrent
from trifocal_kernels.gpu.experts import ExpertProducts, matrices_per_expert
from trifocal_kernels.gpu.logits import mask_logits, penalize
from trifocal_kernels.gpu.lora import LoraProducts
from trifocal_kernels.gpu.patch_attention import VarlenPatchAttention
from trifocal_kernels.gpu.quantized import QuantizedProducts
from trifocal_kernels.gpu.rotary import rotate_into_pages
from trifocal_kernels.gpu.rowwise import cutoff, gated_silu, rms_norm, sigmoid_gate
from trifocal_kernels.gpu.state_copies import copy_in_order
from trifocal_kernels.gpu.weights import PackedWeight, look_up, pack_weight
from trifocal_kernels.operands import (
    Activation,
    AttentionMetadata,
    DeltaRule,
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
from trifocal_kernels.quantization import QuantizedWeight, Weight
from trifocal_kernels.reference import Kernels

_NARROW_CUTOFF = 512  # up to this width, as after top-k, one small block has a whole row


class TritonKernels(Kernels):
    """Launches depend on shapes alone and read nothing back, so a CUDA graph can replay them.

    The kernels index raw memory: tensors must be contiguous, and of the shapes that the interface names.
    """

    name = "triton"
    best_rows = 16384

    def __init__(self, device: torch.device, dtype: torch.dtype, card: Card | None = None) -> None:
        super().__init__(device, dtype)
        self.card = card or find_card(device)
        self._quantized = QuantizedProducts(self.card, device, dtype)
        self._lora = LoraProducts(self.card, device, dtype)
        self._experts = ExpertProducts(self.card, dtype)

    def describe(self) -> str:
        return f"triton (Triton {triton.__version__}, with cuBLAS for matrix products)"

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        scale: Tensor | None = None,
    ) -> Linear:
        if isinstance(weight, Tensor):
            return super().pack(weight, bias, activation, scale)
        layer = self._pack_quantized(weight, 1, bias, activation)
        self._quantized.compile(layer)
        return layer

    def pack_stack(self, weights: Weight, activation: Activation = Activation.NONE) -> Linear:
        matrices = weights.shape[0] * matrices_per_expert(activation)
        if isinstance(weights, Tensor):
            stack = super().pack_stack(weights, activation)
            values = stack.weight.view(matrices, stack.outputs, stack.inputs)
            stack = replace(stack, weight=PackedWeight(values, None, stack.outputs, stack.inputs))
        else:
            stack = self._pack_quantized(weights, matrices, None, activation)
        self._experts.compile(stack)
        return stack

    def _pack_quantized(
        self, weight: QuantizedWeight, matrices: int, bias: Tensor | None, activation: Activation
    ) -> Linear:
        outputs = weight.shape[-2] // 2 if activation == Activation.GATED_SILU else weight.shape[-2]
        if bias is not None:
            bias = bias.to(self.device, self.dtype).contiguous()
        return Linear(pack_weight(weight, matrices, self.device, self.dtype), activation, weight.inputs, outputs, bias)

    def pack_lora(self, adapters: Sequence[Sequence[LoraFactors]], inputs: int, outputs: int) -> Lora:
        return self._lora.pack(adapters, inputs, outputs)

    def embedding(self, table: Linear, ids: Tensor) -> Tensor:
        if isinstance(table.weight, PackedWeight):
            return look_up(table.weight, ids, self.dtype)
        return super().embedding(table, ids)

    def multiply(self, x: Tensor, layer: Linear) -> Tensor:
        if isinstance(layer.weight, PackedWeight):
            return self._quantized.multiply(x, layer)
        return super().multiply(x, layer)

    def add_lora(self, y: Tensor, x: Tensor, lora: Lora, adapters: Tensor) -> None:
        self._lora.add(y, x, lora, adapters)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.bias is not None:
            return super().normalize(x, norm)
        rows, width = x.shape
        out = torch.empty_like(x)
        block = max(2048, triton.next_power_of_2(width))  # so few sizes that the check compiles every tower's
        rms_norm[(rows,)](out, x, norm.weight, norm.epsilon, width, block, num_warps=8 if block > 2048 else 4)
        return out

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation != Activation.GATED_SILU:
            return super().activate(x, activation)
        width = x.shape[1] // 2
        out = x.new_empty(len(x), width)
        block = 1024
        gated_silu[len(x), triton.cdiv(width, block)](out, x, width, block)
        return out

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        rows, width = x.shape
        block = 1024
        sigmoid_gate[rows, triton.cdiv(width, block)](x, gate, width, ONE_GATE=gate.shape[1] == 1, BLOCK=block)

    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
        return self._experts.mix(x, router_logits, experts, residual)

    def rotate_and_cache(
        self, qkv: Tensor, rotation: Rotation | None, cache: KvCache, slot_mapping: Tensor, norm: QkNorm | None = None
    ) -> None:
        rotate_into_pages(qkv, rotation, cache, slot_mapping, norm)

    def begin_attention(self, metadata: AttentionMetadata) -> AttentionMetadata:
        return PlannedMetadata.of(metadata)

    def attend(self, qkv: Tensor, cache: KvCache, metadata: AttentionMetadata) -> Tensor:
        planned = metadata if isinstance(metadata, PlannedMetadata) else PlannedMetadata.of(metadata)
        return paged_attention(qkv, cache, planned, self.card)

    def copy_states(self, caches: list[StateCache], sources: list[int], destinations: list[int]) -> None:
        copy_in_order(caches, sources, destinations)

    def gated_delta(self, x: Tensor, rule: DeltaRule, cache: StateCache, metadata: StateMetadata) -> Tensor:
        sizes = sizes_of(rule.shape)
        out = x.new_empty(len(x), sizes.output_width)
        if metadata.running_count > 0:
            run_recurrent(out, x, rule, cache, metadata, sizes)
        if metadata.running_count < len(metadata.sources):
            run_chunked(out, x, rule, cache, metadata, sizes, self.card)
        save_histories_and_drafts(x, cache, metadata, sizes)
        return out

    def new_patch_attention(
        self, divisions: Sequence[PatchSequences], heads: int, head_dim: int, page_size: int
    ) -> PatchAttention:
        return VarlenPatchAttention(self.card, heads, head_dim)

    def penalize(self, logits: Tensor, tallies: Tensor, pairs: Tensor, penalties: Tensor) -> None:
        width = logits.shape[1]
        block = 2048
        penalize[len(pairs), triton.cdiv(width, block)](logits, tallies, pairs, penalties, width, block)

    def mask_logits(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        width = logits.shape[1]
        block = 2048
        mask_logits[len(rows), triton.cdiv(width, block)](logits, rows, allowed, width, allowed.shape[1], block)

    def cutoff(self, scores: Tensor, weights: Tensor, targets: Tensor) -> Tensor:
        rows, width = scores.shape
        out = torch.empty_like(targets)
        is_narrow = width <= _NARROW_CUTOFF
        cutoff[(rows,)](
            out,
            scores.contiguous(),
            weights.contiguous(),
            targets.contiguous(),
            width,
            WIDTH_MULTIPLE=1 if is_narrow or width % 4 else 4,
            BLOCK=_NARROW_CUTOFF if is_narrow else 8192,
            num_warps=4 if is_narrow else 16,
        )
        return out
