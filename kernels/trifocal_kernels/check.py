"""Compares a backend with the float32 reference on seeded inputs. It runs at every start, and in the tests."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise, takewhile

import torch
from torch import Tensor

from trifocal_kernels.operands import Activation, AttentionMetadata, ForwardContext, Linear, Norm, QkNorm, Rotation
from trifocal_kernels.patch_attention import PatchSequences
from trifocal_kernels.quantization import Int8Weight, quantize_int8
from trifocal_kernels.reference import Kernels

_EPSILON = 1e-6
_INT8_PRECISION = 2**-14  # beside int8 weights, a CPU's activations are int16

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

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim


@dataclass(frozen=True)
class Comparison:
    kernel: str
    error: float  # the largest difference, as a share of the largest expected value
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


class _Inputs:
    """Draws the same values for every backend: those that `dtype` can hold exactly."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self.kernels = kernels
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self._draw(shape, scale).to(self.kernels.device, self.kernels.activation_dtype)

    def int8_weight(self, outputs: int, depth: int, scale: float = 1.0) -> Int8Weight:
        return quantize_int8(self._draw((outputs, depth), scale), self.dtype)

    def _draw(self, shape: tuple[int, ...], scale: float) -> Tensor:
        return (torch.randn(shape, generator=self.generator) * scale).to(self.dtype)

    def integers(self, values: list | Tensor) -> Tensor:
        return torch.as_tensor(values).to(self.kernels.device, torch.int32)

    def norm(self, width: int, has_bias: bool = False) -> Norm:
        return Norm(self.floats(width), self.floats(width) if has_bias else None, _EPSILON)

    def rotation(self, tokens: int, head_dim: int) -> Rotation:
        half = head_dim // 2
        positions = self.integers(torch.randint(5000, (3, tokens), generator=self.generator))
        frequencies = (50.0 ** -(torch.arange(half) / half)).to(self.kernels.device)
        return Rotation(positions, frequencies, axes=self.integers(torch.arange(half) % 3))

    def qk_norm(self, shape: AttentionShape) -> QkNorm | None:
        if not shape.is_normed:
            return None
        return QkNorm(1 + self.floats(2, shape.head_dim, scale=0.2), _EPSILON)


@dataclass(frozen=True)
class Case:
    """One use of a kernel, which both the backend and the reference can run."""

    name: str
    run: Callable[[Kernels, _Inputs], Tensor]
    precision: float  # the coarsest step that the backend rounds to on the way


def compare_with_reference(kernels: Kernels, shapes: list[AttentionShape], int8: bool = True) -> Iterator[Comparison]:
    for case in cases(kernels, shapes, int8):
        yield compare(kernels, case)


def run_case(kernels: Kernels, case: Case) -> Tensor:
    return case.run(kernels, _Inputs(kernels, kernels.dtype))


def compare(kernels: Kernels, case: Case) -> Comparison:
    """Run a case, which also compiles its kernels, and say how far the backend is from the reference."""
    reference = Kernels(kernels.device, torch.float32)
    actual = run_case(kernels, case).float()
    expected = case.run(reference, _Inputs(reference, kernels.dtype))
    error = (actual - expected).abs().max() / expected.abs().max()
    return Comparison(case.name, error.item(), tolerance=max(2e-5, 3 * case.precision))


def cases(kernels: Kernels, shapes: list[AttentionShape], int8: bool = True) -> Iterator[Case]:
    """List the cases that cover a backend, with attention at these shapes."""
    activation_precision = torch.finfo(kernels.activation_dtype).eps
    cache_precision = torch.finfo(kernels.dtype).eps
    # A GPU compiles for each of these kinds of width, and a start need not run the tower that has one.
    for width in 1280, 2100, 3200:
        yield Case(f"RMSNorm, {width} wide", partial(_norm, width, False), activation_precision)
    yield Case("LayerNorm", partial(_norm, 2100, True), activation_precision)
    yield Case("gated activation", _gated_activation, activation_precision)
    yield Case("lookup", _embedding, kernels.product_precision)
    for width in 50, 8300, 8301:
        yield Case(f"cutoff, {width} wide", partial(_cutoff, width), activation_precision)
    yield Case("penalties", _penalize, torch.finfo(torch.float32).eps)
    yield Case("grammar masks", _mask_logits, torch.finfo(torch.float32).eps)

    for activation in Activation:
        row_counts = [1, 2, 3, 4, 5, 7, 29] if activation == Activation.NONE else [1, 29]  # each has its own tile
        for rows in row_counts:
            name = f"linear, {activation.name}, {rows} rows"
            yield Case(name, partial(_linear, activation, rows), kernels.product_precision)

    if int8:
        yield Case("int8 lookup", _int8_embedding, activation_precision)
        sizes = [(rows, 172, 600) for rows in (1, 2, 29, 70)]
        if kernels.name == "triton":  # each of its tiles, and a second band of the largest
            sizes += [(rows, outputs, 304) for rows in (1, 29) for outputs in (176, 17_008)] + [(1100, 4000, 304)]
        precision = max(_INT8_PRECISION, activation_precision)
        for size in sizes:
            yield Case(f"int8 product, {size}", partial(_int8_linear, *size), precision)

    has_own_fusion = type(kernels).fuse is not Kernels.fuse
    for shape in shapes:
        if not shape.causal:
            yield Case(f"a tower's rotary and attention, {shape}", partial(_patch_attention, shape), cache_precision)
            continue
        for length, steps in _ATTENTION_STEPS.items():
            name = f"rotary, cache write and {length} attention, {shape}"
            yield Case(name, partial(_attention, shape, steps), cache_precision)
        if has_own_fusion:
            name = f"fused {'int8 ' if int8 else ''}products and attention, {shape}"
            precision = max(_INT8_PRECISION, cache_precision) if int8 else cache_precision
            yield Case(name, partial(_fused, shape, int8), precision)


def _norm(width: int, has_bias: bool, kernels: Kernels, inputs: _Inputs) -> Tensor:
    norm = inputs.norm(width, has_bias)
    return kernels.normalize(inputs.floats(5, width), norm)


def _gated_activation(kernels: Kernels, inputs: _Inputs) -> Tensor:
    return kernels.activate(inputs.floats(3, 2 * 1040), Activation.GATED_SILU)


def _embedding(kernels: Kernels, inputs: _Inputs) -> Tensor:
    table = kernels.pack(inputs.floats(70, 25))
    return kernels.embedding(table, inputs.integers(torch.arange(70).flip(0)))


def _int8_embedding(kernels: Kernels, inputs: _Inputs) -> Tensor:
    weight = inputs.int8_weight(70, 25)
    table = kernels.pack(weight.codes, scale=weight.scale)
    return kernels.embedding(table, inputs.integers(torch.arange(70).flip(0)))


def _cutoff(width: int, kernels: Kernels, inputs: _Inputs) -> Tensor:
    scores = inputs.floats(4, width).float()
    targets = torch.tensor([0.5, 40.0, 8200.0, 9000.0], device=kernels.device)
    uneven = inputs.integers(torch.randint(3, scores.shape, generator=inputs.generator)).float()  # whose sums are exact
    cutoffs = [kernels.cutoff(scores, weights, targets) for weights in (torch.ones_like(scores), uneven)]
    return torch.cat([scores >= cutoff[:, None] for cutoff in cutoffs]).float()


def _penalize(kernels: Kernels, inputs: _Inputs) -> Tensor:
    logits = inputs.floats(4, 2100).float()
    tallies = inputs.integers(torch.randint(4, (5, 2100), generator=inputs.generator)).short()
    penalties = torch.tensor([[1.3, 0.0, 0.0], [1.0, 0.5, -0.25], [0.8, -0.1, 2.0]], device=kernels.device)
    kernels.penalize(logits, tallies, inputs.integers([[0, 4], [1, 0], [3, 2]]), penalties)
    return logits


def _mask_logits(kernels: Kernels, inputs: _Inputs) -> Tensor:
    logits = inputs.floats(4, 2100).float()
    allowed = inputs.integers(torch.randint(256, (2, 264), generator=inputs.generator)).byte()
    kernels.mask_logits(logits, inputs.integers([1, 3]), allowed)
    return logits.nan_to_num(neginf=-10)


def _linear(activation: Activation, rows: int, kernels: Kernels, inputs: _Inputs) -> Tensor:
    is_scaled = activation in (Activation.NONE, Activation.GATED_SILU) and rows > 1
    scale = inputs.floats(172) if is_scaled else None
    layer = kernels.pack(inputs.floats(172, 75, scale=0.1), inputs.floats(172), activation, scale)
    norm = inputs.norm(75, has_bias=activation != Activation.GATED_SILU)
    return kernels.linear(inputs.floats(rows, 75), layer, norm, residual=inputs.floats(rows, layer.outputs))


def _int8_linear(rows: int, outputs: int, depth: int, kernels: Kernels, inputs: _Inputs) -> Tensor:
    weight = inputs.int8_weight(outputs, depth, scale=0.1)
    layer = kernels.pack(weight.codes, inputs.floats(outputs), Activation.GATED_SILU, weight.scale)
    return kernels.linear(inputs.floats(rows, depth), layer, inputs.norm(depth))


def _attention(shape: AttentionShape, steps: list[list[int]], kernels: Kernels, inputs: _Inputs) -> Tensor:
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
        rotation = inputs.rotation(len(qkv), shape.head_dim)
        kernels.rotate_and_cache(qkv, rotation, cache, slot_mapping, inputs.qk_norm(shape))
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


def _patch_attention(shape: AttentionShape, kernels: Kernels, inputs: _Inputs) -> Tensor:
    """Run a block over frames with no rotary positions, and then one over windows with them, pausing in both."""
    frames = PatchSequences(_FRAMES)
    windows = PatchSequences(_WINDOWS)
    attention = kernels.new_patch_attention([frames, windows], shape.heads, shape.head_dim, shape.page_size)
    ranges = [slice(start, stop) for start, stop in pairwise(_PAUSES)]
    outputs = []
    for sequences in frames, windows:
        qkv = inputs.floats(_PAUSES[-1], shape.qkv_width)
        for rows in ranges:
            rotation = inputs.rotation(len(qkv[rows]), shape.head_dim) if sequences is windows else None
            attention.store(qkv[rows], rotation, sequences, rows)
        outputs += [attention.attend(qkv, sequences, rows) for rows in ranges]
    return torch.cat(outputs)


def _fused(shape: AttentionShape, int8: bool, kernels: Kernels, inputs: _Inputs) -> Tensor:
    """Run a prompt of five tokens through a chain that has every operation that a backend can fuse."""

    def pack(outputs: int, depth: int, activation: Activation = Activation.NONE) -> Linear:
        weight = inputs.floats(outputs, depth, scale=0.5 / depth**0.5)
        if not int8:
            return kernels.pack(weight, None, activation)
        codes, scale = quantize_int8(weight, inputs.dtype)
        return kernels.pack(codes, None, activation, scale)

    width = 48
    norm = inputs.norm(width)
    qk_norm = inputs.qk_norm(shape)
    to_qkv = pack(shape.qkv_width, width)
    gated = pack(160, shape.heads * shape.head_dim, Activation.GATED_SILU)
    to_residual = pack(width, gated.outputs)
    cache = kernels.new_cache(1, shape.page_size, shape.kv_heads, shape.head_dim, inputs.dtype)

    def chain(kernels: Kernels, x: Tensor, context: ForwardContext) -> Tensor:
        for _ in range(2):
            qkv = kernels.linear(x, to_qkv, norm)
            kernels.rotate_and_cache(qkv, context.rotation, cache, context.slot_mapping, qk_norm)
            y = kernels.linear(kernels.attend(qkv, cache, context.attention), gated)
            x = kernels.linear(y, to_residual, residual=x)
        return x

    indexes = inputs.integers(torch.arange(5))
    half = shape.head_dim // 2
    rotation = Rotation(indexes.repeat(3, 1), torch.ones(half, device=kernels.device), inputs.integers([0] * half))
    metadata = AttentionMetadata(inputs.integers([0, 5]), inputs.integers([5]), inputs.integers([[0]]), 5, causal=True)
    x = inputs.floats(5, width, scale=0.1)  # small, so that what is added to it counts
    return kernels.fuse(chain, width)(x, ForwardContext(rotation, indexes, metadata))
