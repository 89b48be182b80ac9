"""A vision tower's attention through torch's own kernels, which read keys and values where the product left them.

Both kernels take sequences of any lengths in one launch, keep no matrix of scores, and come compiled. cuDNN's is not
used, because it builds a plan for each new shape, and nearly every image would bring one.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trifocal_kernels.gpu.card import Card
from trifocal_kernels.gpu.rotary import rotate_in_place
from trifocal_kernels.operands import Rotation
from trifocal_kernels.patch_attention import PatchSequences
from trifocal_kernels.transfer import upload

_HEAD_MULTIPLE = 8  # which both kernels need. Every published tower's heads are one.
_NO_MASK = 0


class _Batch(NamedTuple):
    """The sequences that a range of patches touches. The first and the last may have more keys than queries."""

    keys: slice  # of all patches
    query_starts: Tensor  # [sequences + 1], int32
    key_starts: Tensor  # [sequences + 1], int32, within `keys`
    max_queries: int
    max_keys: int


class VarlenPatchAttention:
    """A `PatchAttention` by FlashAttention, or in float32 and before Ampere by torch's memory-efficient attention."""

    def __init__(self, card: Card, heads: int, head_dim: int) -> None:
        self._card = card
        self._heads = heads
        self._head_dim = head_dim
        self._batches: dict[tuple[PatchSequences, range], _Batch] = {}  # later blocks mostly ask for the same again

    def store(self, qkv: Tensor, rotation: Rotation | None, sequences: PatchSequences, rows: slice) -> None:
        if rotation is not None:
            rotate_in_place(qkv, rotation, self._heads, self._head_dim)

    def attend(self, qkv: Tensor, sequences: PatchSequences, rows: slice) -> Tensor:
        name = sequences, range(rows.start, rows.stop)
        if name not in self._batches:
            self._batches[name] = _batch(sequences, rows, qkv.device)
        batch = self._batches[name]

        queries, keys, values = qkv.view(len(qkv), 3, self._heads, self._head_dim).unbind(1)
        operands = [queries[rows], keys[batch.keys], values[batch.keys]]  # each [patches, heads, head_dim]
        padding = -self._head_dim % _HEAD_MULTIPLE
        if padding:
            operands = [functional.pad(operand, (0, padding)) for operand in operands]
        kernel = _flash if self._card.has_flash_attention(qkv.dtype) else _memory_efficient
        out = kernel(operands, batch, scale=self._head_dim**-0.5)
        return out[:, :, : self._head_dim].flatten(1).contiguous()


def _batch(sequences: PatchSequences, rows: slice, device: torch.device) -> _Batch:
    all_query_starts = sequences.query_starts(rows)
    touched = np.flatnonzero(np.diff(all_query_starts))
    boundaries = slice(touched[0], touched[-1] + 2)
    query_starts = all_query_starts[boundaries]
    key_starts = sequences.starts[boundaries]
    on_device = upload(np.stack([query_starts, key_starts - key_starts[0]]), device)
    return _Batch(
        keys=slice(int(key_starts[0]), int(key_starts[-1])),
        query_starts=on_device[0],
        key_starts=on_device[1],
        max_queries=int(np.diff(query_starts).max()),
        max_keys=int(np.diff(key_starts).max()),
    )


def _flash(operands: list[Tensor], batch: _Batch, scale: float) -> Tensor:
    """Call the operator behind `varlen_attn`, whose own parameters differ between torch's releases."""
    out, *_ = torch.ops.aten._flash_attention_forward(
        *operands,
        cum_seq_q=batch.query_starts,
        cum_seq_k=batch.key_starts,
        max_q=batch.max_queries,
        max_k=batch.max_keys,
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        scale=scale,
    )
    return out


def _memory_efficient(operands: list[Tensor], batch: _Batch, scale: float) -> Tensor:
    """Call the operator behind `scaled_dot_product_attention`, which itself takes sequences of only one length."""
    out, *_ = torch.ops.aten._efficient_attention_forward(
        *(operand[None] for operand in operands),
        bias=None,
        cu_seqlens_q=batch.query_starts,
        cu_seqlens_k=batch.key_starts,
        max_seqlen_q=batch.max_queries,
        max_seqlen_k=batch.max_keys,
        dropout_p=0.0,
        custom_mask_type=_NO_MASK,
        scale=scale,
    )
    return out[0]
