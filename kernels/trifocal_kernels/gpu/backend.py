"""The Triton kernels behind the common interface."""

import math
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from trifocal_kernels.gpu.attention import attend, join_splits
from trifocal_kernels.gpu.card import Card, find_card
from trifocal_kernels.gpu.int8 import multiply_int8
from trifocal_kernels.gpu.patch_attention import VarlenPatchAttention
from trifocal_kernels.gpu.rotary import rotate_into_pages
from trifocal_kernels.gpu.rowwise import cutoff, gated_silu, rms_norm
from trifocal_kernels.operands import Activation, AttentionMetadata, KvCache, Linear, Norm, QkNorm, Rotation
from trifocal_kernels.patch_attention import PatchAttention, PatchSequences
from trifocal_kernels.reference import Kernels

_PROGRAMS = 264  # two for each multiprocessor of an H100
_MAX_SPLITS = 64
_KEYS_PER_SPLIT = 64  # at least, for the longest sequence
_INT8_ROWS = 64  # for more, it is faster to widen the weights first and call cuBLAS


class TritonKernels(Kernels):
    """Launches depend on shapes alone and read nothing back, so a CUDA graph can replay them.

    The kernels index raw memory: tensors must be contiguous, and of the shapes that the interface names.
    """

    name = "triton"
    best_rows = 16384

    def __init__(self, device: torch.device, dtype: torch.dtype, card: Card | None = None) -> None:
        super().__init__(device, dtype)
        self.card = card or find_card(device)

    def describe(self) -> str:
        return f"triton (Triton {triton.__version__}, with cuBLAS for matrix products)"

    def multiply(self, x: Tensor, layer: Linear) -> Tensor:
        if layer.weight.dtype != torch.int8 or len(x) > _INT8_ROWS:
            return super().multiply(x, layer)
        outputs, inputs = layer.weight.shape
        out = x.new_empty(len(x), outputs)
        is_few_rows = len(x) <= 16
        block_outputs = 64 if outputs >= 64 * _PROGRAMS else 16
        row_bytes = 512 if is_few_rows else 256  # within the 99 KB of shared memory that smaller cards have
        multiply_int8[(triton.cdiv(outputs, block_outputs),)](
            out,
            x,
            layer.weight,
            layer.scale,
            layer.bias,
            len(x),
            OUTPUTS=outputs,
            INPUTS=inputs,
            BLOCK_ROWS=16 if is_few_rows else _INT8_ROWS,
            BLOCK_OUTPUTS=block_outputs,
            BLOCK_INPUTS=row_bytes // x.element_size(),
            num_stages=3,
        )
        return out

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.bias is not None:
            return super().normalize(x, norm)
        rows, width = x.shape
        out = torch.empty_like(x)
        block = triton.next_power_of_2(width)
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

    def rotate_and_cache(
        self, qkv: Tensor, rotation: Rotation | None, cache: KvCache, slot_mapping: Tensor, norm: QkNorm | None = None
    ) -> None:
        rotate_into_pages(qkv, rotation, cache, slot_mapping, norm)

    def attend(self, qkv: Tensor, cache: KvCache, metadata: AttentionMetadata) -> Tensor:
        tokens, width = qkv.shape
        sequences, table_width = metadata.page_table.shape
        group = width // (cache.kv_heads * cache.head_dim) - 2  # query heads for each key head
        heads = cache.kv_heads * group
        rows = metadata.max_queries * group
        block_q = 16 if rows <= 16 else 64  # decode, or prefill
        block_d = max(16, triton.next_power_of_2(cache.head_dim))
        query_blocks = triton.cdiv(rows, block_q)
        # From shapes alone, so that a CUDA graph can replay the launch for any lengths.
        most_keys = table_width * cache.page_size
        splits = min(_MAX_SPLITS, _PROGRAMS // (sequences * cache.kv_heads), most_keys // _KEYS_PER_SPLIT)
        is_split = metadata.max_queries == 1 and query_blocks == 1 and splits > 1

        out = qkv.new_empty(tokens, heads * cache.head_dim)
        parts = out
        log_totals = None
        if is_split:
            parts = qkv.new_empty(tokens, heads, splits, cache.head_dim, dtype=torch.float32)
            log_totals = parts.new_empty(tokens, heads, splits)
        attend[splits if is_split else query_blocks, sequences, cache.kv_heads](
            parts,
            log_totals,
            qkv,
            cache.keys,
            cache.values,
            metadata.query_starts,
            metadata.key_counts,
            metadata.page_table,
            table_width,
            scale=math.log2(math.e) / math.sqrt(cache.head_dim),
            KV_HEADS=cache.kv_heads,
            GROUP=group,
            HEAD_DIM=cache.head_dim,
            PAGE_SIZE=cache.page_size,
            CAUSAL=metadata.causal,
            BLOCK_Q=block_q,
            BLOCK_K=128 // qkv.element_size(),
            BLOCK_D=block_d,
            num_stages=2,
        )
        if is_split:
            join_splits[(tokens * heads,)](out, parts, log_totals, splits, cache.head_dim, _MAX_SPLITS, block_d)
        return out

    def new_patch_attention(
        self, divisions: Sequence[PatchSequences], heads: int, head_dim: int, page_size: int
    ) -> PatchAttention:
        return VarlenPatchAttention(self.card, heads, head_dim)

    def cutoff(self, scores: Tensor, weights: Tensor, targets: Tensor) -> Tensor:
        rows, width = scores.shape
        out = torch.empty_like(targets)
        cutoff[(rows,)](out, scores.contiguous(), weights.contiguous(), targets.contiguous(), width, 8192, num_warps=16)
        return out
