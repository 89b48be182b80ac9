"""The Triton kernels behind the common interface."""

import math

import torch
import triton
from torch import Tensor

from trifocal_kernels.gpu.attention import attend, join_splits
from trifocal_kernels.gpu.int8 import multiply_int8
from trifocal_kernels.gpu.rotary import rotate_and_cache
from trifocal_kernels.gpu.rowwise import cutoff, gated_silu, rms_norm
from trifocal_kernels.operands import Activation, AttentionMetadata, HeadNorm, KvCache, Linear, Norm, Rotation
from trifocal_kernels.reference import Kernels

_PROGRAMS = 264  # two for each multiprocessor of an H100
_MAX_SPLITS = 64
_KEYS_PER_SPLIT = 64  # at least, for the longest sequence
_INT8_ROWS = 64  # for more, it is faster to widen the weights first and call cuBLAS


class TritonKernels(Kernels):
    """The kernels index raw memory: tensors must be contiguous, and of the shapes that the interface names."""

    name = "triton"
    best_rows = 16384

    def describe(self) -> str:
        return f"triton (Triton {triton.__version__}, with cuBLAS for matrix products)"

    def multiply(self, x: Tensor, layer: Linear) -> Tensor:
        if layer.weight.dtype != torch.int8 or len(x) > _INT8_ROWS:
            return super().multiply(x, layer)
        outputs, inputs = layer.weight.shape
        out = x.new_empty(len(x), outputs)
        block_outputs = 64 if outputs >= 64 * _PROGRAMS else 16
        rows, row_bytes = (16, 512) if len(x) <= 16 else (_INT8_ROWS, 256)  # within the 99 KB that smaller cards share
        blocks = rows, block_outputs, row_bytes // x.element_size()
        multiply_int8[(triton.cdiv(outputs, block_outputs),)](
            out, x, layer.weight, layer.scale, layer.bias, len(x), outputs, inputs, *blocks, num_stages=3
        )
        return out

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.bias is not None:
            return super().normalize(x, norm)
        out, (rows, width) = torch.empty_like(x), x.shape
        block = triton.next_power_of_2(width)
        rms_norm[(rows,)](out, x, norm.weight, norm.epsilon, width, block, num_warps=8 if block > 2048 else 4)
        return out

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation != Activation.GATED_SILU:
            return super().activate(x, activation)
        rows, width, block = len(x), x.shape[1] // 2, 1024
        out = x.new_empty(rows, width)
        gated_silu[rows, triton.cdiv(width, block)](out, x, width, block)
        return out

    def rotate_and_cache(
        self, qkv: Tensor, rotation: Rotation | None, cache: KvCache, slots: Tensor, norm: HeadNorm | None = None
    ) -> None:
        all_heads, half, block_heads = qkv.shape[1] // cache.head_dim, cache.head_dim // 2, 16
        angles: tuple = (None, None, None, 0)
        if rotation is not None:
            angles = rotation.positions, rotation.frequencies, rotation.axes, rotation.positions.stride(0)
        rotate_and_cache[len(qkv), triton.cdiv(all_heads, block_heads)](
            qkv,
            cache.keys,
            cache.values,
            slots,
            *angles,
            *((norm.weights, norm.epsilon) if norm else (None, 0.0)),
            HEADS=all_heads - 2 * cache.kv_heads,
            KV_HEADS=cache.kv_heads,
            HALF=half,
            BLOCK_HEADS=block_heads,
            BLOCK_HALF=triton.next_power_of_2(half),
        )

    def attend(self, qkv: Tensor, cache: KvCache, sequences: AttentionMetadata) -> Tensor:
        group = qkv.shape[1] // (cache.kv_heads * cache.head_dim) - 2
        heads, block_d = cache.kv_heads * group, max(16, triton.next_power_of_2(cache.head_dim))
        out = qkv.new_empty(len(qkv), heads * cache.head_dim)
        rows = sequences.max_queries * group
        block_q = 16 if rows <= 16 else 64  # decode, or prefill
        count, table_width = sequences.page_table.shape
        # From shapes alone, so that a CUDA graph can replay the launch for any lengths.
        splits = min(
            _MAX_SPLITS, _PROGRAMS // (count * cache.kv_heads), table_width * cache.page_size // _KEYS_PER_SPLIT
        )
        parts, log_totals, programs = out, None, triton.cdiv(rows, block_q)
        if sequences.max_queries == 1 and programs == 1 and splits > 1:
            parts = qkv.new_empty(len(qkv), heads, splits, cache.head_dim, dtype=torch.float32)
            log_totals, programs = parts.new_empty(len(qkv), heads, splits), splits
        attend[programs, count, cache.kv_heads](
            parts,
            log_totals,
            qkv,
            cache.keys,
            cache.values,
            sequences.query_starts,
            sequences.key_counts,
            sequences.page_table,
            table_width,
            math.log2(math.e) / math.sqrt(cache.head_dim),
            KV_HEADS=cache.kv_heads,
            GROUP=group,
            HEAD_DIM=cache.head_dim,
            PAGE_SIZE=cache.page_size,
            CAUSAL=sequences.causal,
            BLOCK_Q=block_q,
            BLOCK_K=128 // qkv.element_size(),
            BLOCK_D=block_d,
            num_stages=2,
        )
        if log_totals is not None:
            join_splits[(len(qkv) * heads,)](out, parts, log_totals, splits, cache.head_dim, _MAX_SPLITS, block_d)
        return out

    def cutoff(self, scores: Tensor, weights: Tensor, targets: Tensor) -> Tensor:
        out, (rows, width) = torch.empty_like(targets), scores.shape
        cutoff[(rows,)](out, scores.contiguous(), weights.contiguous(), targets.contiguous(), width, 8192, num_warps=16)
        return out
