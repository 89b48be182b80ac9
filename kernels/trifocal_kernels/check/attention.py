"""The cases of attention: a decoder's, a vision tower's, and a decoder's inside a fused function."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise, takewhile

import torch
from torch import Tensor

from trifocal_kernels.check.case import EPSILON, Case, Inputs, has_own_fusion
from trifocal_kernels.operands import Activation, AttentionMetadata, ForwardContext, QkNorm
from trifocal_kernels.patch_attention import PatchSequences
from trifocal_kernels.reference import Kernels

# The new tokens of each sequence, step by step. In the long steps a GPU splits the keys: of a short chunk after a long
# one, and of sequences that decode, beside chunks and alone.
_ATTENTION_STEPS = {"long": [[530, 1, 19], [7, 1, 70], [1, 1, 33], [1, 1, 1]], "short": [[5, 2], [1, 1]]}
# A tower's patches, as frames and as windows, and where it pauses: inside a sequence, after one patch, between two.
_FRAMES = [204, 1, 35]
_WINDOWS = [64, 64, 48, 28, 1, 4, 31]
_PAUSES = [0, 71, 72, 205, 240]


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    causal: bool  # a decoder, whose cache has the weights' dtype; otherwise a vision tower
    is_normed: bool = False  # each query and key head
    rotary_dim: int | None = None  # under partial rotary

    @property
    def rotary_pairs(self) -> int:
        return (self.rotary_dim or self.head_dim) // 2

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim


def attention_cases(kernels: Kernels, shape: AttentionShape) -> Iterator[Case]:
    cache_precision = torch.finfo(kernels.dtype).eps
    if not shape.causal:
        yield Case(f"a tower's rotary and attention, {shape}", partial(_patch_attention, shape), cache_precision)
        return
    for length, steps in _ATTENTION_STEPS.items():
        name = f"rotary, cache write and {length} attention, {shape}"
        yield Case(name, partial(_attention, shape, steps), cache_precision)
    if has_own_fusion(kernels):
        name = f"fused products and attention, {shape}"
        yield Case(name, partial(_fused, shape), cache_precision)


def _qk_norm(shape: AttentionShape, inputs: Inputs) -> QkNorm | None:
    if not shape.is_normed:
        return None
    return QkNorm(1 + inputs.floats(2, shape.head_dim, scale=0.2).float(), EPSILON)


def _attention(shape: AttentionShape, steps: list[list[int]], kernels: Kernels, inputs: Inputs) -> Tensor:
    """Feed sequences their tokens step by step, through pages in shuffled order."""
    sequences = len(steps[0])
    longest = max(sum(counts) for counts in zip(*steps, strict=True))
    pages = sequences * -(-longest // shape.page_size)
    cache = kernels.new_cache(pages, shape.page_size, shape.kv_heads, shape.head_dim, inputs.dtype)
    page_table = torch.randperm(pages, generator=inputs.generator).view(sequences, -1)
    slots = (page_table[:, :, None] * shape.page_size + torch.arange(shape.page_size)).flatten(1)

    key_counts = [0] * sequences
    outputs = []
    for query_counts in steps:
        new_slots = []
        for sequence, count in enumerate(query_counts):
            new_slots.append(slots[sequence, key_counts[sequence] :][:count])
            key_counts[sequence] += count
        slot_mapping = inputs.integers(torch.cat(new_slots))
        qkv = inputs.floats(len(slot_mapping), shape.qkv_width)
        rotation = inputs.rotation(len(qkv), shape.rotary_pairs)
        kernels.rotate_and_cache(qkv, rotation, cache, slot_mapping, _qk_norm(shape, inputs))
        metadata = AttentionMetadata(
            query_starts=inputs.integers([0, *accumulate(query_counts)]),
            key_counts=inputs.integers(key_counts),
            page_table=inputs.integers(page_table),
            max_queries=max(query_counts),
            causal=True,
            decode_count=len(list(takewhile(lambda count: count == 1, query_counts))),
        )
        outputs.append(kernels.attend(qkv, cache, kernels.begin_attention(metadata)))
    return torch.cat(outputs)


def _patch_attention(shape: AttentionShape, kernels: Kernels, inputs: Inputs) -> Tensor:
    """Run a block over frames with no rotary positions, and then one over windows with them, pausing in both."""
    frames = PatchSequences(_FRAMES)
    windows = PatchSequences(_WINDOWS)
    attention = kernels.new_patch_attention([frames, windows], shape.heads, shape.head_dim, shape.page_size)
    ranges = [slice(start, stop) for start, stop in pairwise(_PAUSES)]
    outputs = []
    for sequences in frames, windows:
        qkv = inputs.floats(_PAUSES[-1], shape.qkv_width)
        for rows in ranges:
            rotation = inputs.rotation(len(qkv[rows]), shape.rotary_pairs) if sequences is windows else None
            attention.store(qkv[rows], rotation, sequences, rows)
        outputs += [attention.attend(qkv, sequences, rows) for rows in ranges]
    return torch.cat(outputs)


def _fused(shape: AttentionShape, kernels: Kernels, inputs: Inputs) -> Tensor:
    """Run a prompt through a chain of products and attention."""
    width = 48
    norm = inputs.norm(width)
    qk_norm = _qk_norm(shape, inputs)
    to_qkv = inputs.linear(shape.qkv_width, width)
    gated = inputs.linear(160, shape.heads * shape.head_dim, Activation.GATED_SILU)
    to_residual = inputs.linear(width, gated.outputs)
    cache = kernels.new_cache(1, shape.page_size, shape.kv_heads, shape.head_dim, inputs.dtype)

    def chain(kernels: Kernels, x: Tensor, context: ForwardContext) -> Tensor:
        for _ in range(2):
            qkv = kernels.linear(x, to_qkv, norm)
            kernels.rotate_and_cache(qkv, context.rotation, cache, context.slot_mapping, qk_norm)
            y = kernels.linear(kernels.attend(qkv, cache, context.attention), gated)
            x = kernels.linear(y, to_residual, residual=x)
        return x

    x = inputs.floats(5, width, scale=0.1)  # small, so that what is added to it counts
    return kernels.fuse(chain, width)(x, inputs.context(shape.rotary_pairs))
