"""Compares a backend with the float32 reference on seeded inputs. Run at every start, and by the tests."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from trifocal_kernels.operands import (
    Activation,
    AttentionMetadata,
    HeadNorm,
    Layer,
    Linear,
    Norm,
    Places,
    Rotation,
    quantized,
)
from trifocal_kernels.reference import Kernels


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    causal: bool  # a decoder, whose cache has the weights' dtype; otherwise a vision tower
    is_normed: bool = False  # each query and key head


@dataclass(frozen=True)
class Comparison:
    kernel: str
    error: float  # the largest difference, as a share of the largest expected value
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


class _Inputs:
    """The same values for every backend: those that `dtype` can hold exactly."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self.kernels, self.dtype = kernels, dtype
        self.generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = (torch.randn(shape, generator=self.generator) * scale).to(self.dtype)
        return values.to(self.kernels.device, self.kernels.activation_dtype)

    def integers(self, values: list | Tensor) -> Tensor:
        return torch.as_tensor(values).to(self.kernels.device, torch.int32)


def _linear(activation: Activation, rows: int, kernels: Kernels, inputs: _Inputs) -> Tensor:
    scale = inputs.floats(172) if activation in (Activation.NONE, Activation.GATED_SILU) and rows > 1 else None
    layer = kernels.pack(inputs.floats(172, 75, scale=0.1), inputs.floats(172), activation, scale)
    norm = Norm(inputs.floats(75), None if activation == Activation.GATED_SILU else inputs.floats(75), 1e-6)
    return kernels.linear(inputs.floats(rows, 75), layer, norm, inputs.floats(rows, layer.outputs))


def _int8_linear(rows: int, outputs: int, depth: int, kernels: Kernels, inputs: _Inputs) -> Tensor:
    weight, scale = quantized(inputs.floats(outputs, depth, scale=0.1).cpu(), inputs.dtype)
    layer = kernels.pack(weight, inputs.floats(outputs), Activation.GATED_SILU, scale)
    return kernels.linear(inputs.floats(rows, depth), layer, Norm(inputs.floats(depth), None, 1e-6))


def _int8_lookup(kernels: Kernels, inputs: _Inputs) -> Tensor:
    weight, scale = quantized(inputs.floats(70, 25).cpu(), inputs.dtype)
    return kernels.lookup(kernels.pack(weight, scale=scale), inputs.integers(torch.arange(70).flip(0)))


def _norm(has_bias: bool, kernels: Kernels, inputs: _Inputs) -> Tensor:
    norm = Norm(inputs.floats(2100), inputs.floats(2100) if has_bias else None, 1e-6)
    return kernels.normalize(inputs.floats(5, 2100), norm)


def _lookup(kernels: Kernels, inputs: _Inputs) -> Tensor:
    return kernels.lookup(kernels.pack(inputs.floats(70, 25)), inputs.integers(torch.arange(70).flip(0)))


def _attention(shape: AttentionShape, chunks: list[list[int]], kernels: Kernels, inputs: _Inputs) -> Tensor:
    """Feed sequences their tokens chunk by chunk, through pages in shuffled order."""
    count, half = len(chunks[0]), shape.head_dim // 2
    width = -(-max(map(sum, zip(*chunks, strict=True))) // shape.page_size)
    dtype = inputs.dtype if shape.causal else kernels.activation_dtype
    cache = kernels.new_cache(count * width, shape.page_size, shape.kv_heads, shape.head_dim, dtype)
    table = torch.randperm(count * width, generator=inputs.generator).view(count, width)
    all_slots = (table[:, :, None] * shape.page_size + torch.arange(shape.page_size)).flatten(1)
    frequencies = (50.0 ** -(torch.arange(half) / half)).to(kernels.device)
    lengths = [0] * count
    outputs: list[Tensor] = []
    for sizes in chunks:
        slots = torch.cat([row[n : n + size] for row, n, size in zip(all_slots, lengths, sizes, strict=True)])
        lengths = [length + size for length, size in zip(lengths, sizes, strict=True)]
        qkv = inputs.floats(sum(sizes), (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
        positions = inputs.integers(torch.randint(5000, (3, sum(sizes)), generator=inputs.generator))
        rotation = Rotation(positions, frequencies, inputs.integers(torch.arange(half) % 3))
        norm = HeadNorm(1 + inputs.floats(2, shape.head_dim, scale=0.2), 1e-6) if shape.is_normed else None
        kernels.rotate_and_cache(
            qkv, rotation if shape.causal or outputs else None, cache, inputs.integers(slots), norm
        )
        starts, counts, pages = map(inputs.integers, ([0, *accumulate(sizes)], lengths, table.tolist()))
        outputs.append(kernels.attend(qkv, cache, AttentionMetadata(starts, counts, pages, max(sizes), shape.causal)))
    return torch.cat(outputs)


def _cutoff(kernels: Kernels, inputs: _Inputs) -> Tensor:
    scores = inputs.floats(4, 8300).float()
    targets = torch.tensor([0.5, 40.0, 8200.0, 9000.0], device=kernels.device)
    uneven = inputs.integers(torch.randint(3, scores.shape, generator=inputs.generator)).float()  # whose sums are exact
    cutoffs = [kernels.cutoff(scores, weights, targets) for weights in (torch.ones_like(scores), uneven)]
    return torch.cat([scores >= cutoff[:, None] for cutoff in cutoffs]).float()


def _layers(shape: AttentionShape, int8: bool, kernels: Kernels, inputs: _Inputs) -> Tensor:
    """A prompt of five tokens, through the second and third of three layers."""

    def linear(outputs: int, depth: int, activation: Activation = Activation.NONE) -> Linear:
        weight = inputs.floats(outputs, depth, scale=0.5 / depth**0.5)
        weight, scale = quantized(weight, inputs.dtype) if int8 else (weight, None)
        return kernels.pack(weight, None, activation, scale)

    tokens, hidden, half = inputs.integers(torch.arange(5)), 48, shape.head_dim // 2
    layers = [
        Layer(
            Norm(inputs.floats(hidden), None, 1e-6),
            linear((shape.heads + 2 * shape.kv_heads) * shape.head_dim, hidden),
            HeadNorm(1 + inputs.floats(2, shape.head_dim, scale=0.2), 1e-6) if shape.is_normed else None,
            linear(hidden, shape.heads * shape.head_dim),
            Norm(inputs.floats(hidden), None, 1e-6),
            linear(160, hidden, Activation.GATED_SILU),
            linear(hidden, 80),
        )
        for _ in range(3)
    ]
    rotation = Rotation(tokens.repeat(3, 1), torch.ones(half, device=kernels.device), inputs.integers([0] * half))
    starts, counts, pages = inputs.integers([0, 5]), inputs.integers([5]), inputs.integers([[0]])
    caches = [kernels.new_cache(1, shape.page_size, shape.kv_heads, shape.head_dim, inputs.dtype) for _ in layers]
    places = Places(rotation, tokens, AttentionMetadata(starts, counts, pages, 5, True))
    return kernels.run_layers(inputs.floats(5, hidden), kernels.stack(layers, caches), slice(1, 3), places)


def compare_with_reference(kernels: Kernels, shapes: list[AttentionShape], int8: bool = True) -> Iterator[Comparison]:
    cases: dict[str, Callable[[Kernels, _Inputs], Tensor]] = {
        "RMSNorm": partial(_norm, False),
        "LayerNorm": partial(_norm, True),
        "lookup": _lookup,
        "cutoff": _cutoff,
    }
    for activation in Activation:
        for rows in (1, 2, 3, 4, 5, 7, 29) if activation == Activation.NONE else (1, 29):  # each count has its own tile
            cases[f"linear, {activation.name}, {rows} rows"] = partial(_linear, activation, rows)
    if int8:
        cases["int8 lookup"] = _int8_lookup
        sizes = [(rows, 172, 600) for rows in (1, 2, 29, 70)]
        sizes += [(rows, 17_000, 300) for rows in (1, 29) if kernels.device.type == "cuda"]  # which takes wider blocks
        cases |= {f"int8 product, {size}": partial(_int8_linear, *size) for size in sizes}
    for shape in shapes:
        # Each ends with a decode step: one whose keys a GPU splits, and one too short for that.
        for length, chunks in ("long", [[197, 1, 19], [7, 33, 1], [1, 1, 1]]), ("short", [[5, 2], [1, 1]]):
            cases[f"rotary, cache write and {length} attention, {shape}"] = partial(_attention, shape, chunks)
        if shape.causal and type(kernels).run_layers is not Kernels.run_layers:
            cases[f"whole {'int8 ' * int8}layers with their attention, {shape}"] = partial(_layers, shape, int8)

    reference = Kernels(kernels.device, torch.float32)
    for name, case in cases.items():
        actual = case(kernels, _Inputs(kernels, kernels.dtype)).float()
        expected = case(reference, _Inputs(reference, kernels.dtype))
        error = (actual - expected).abs().max() / expected.abs().max()
        yield Comparison(name, error.item(), max(2e-5, 3 * _rounding(name, kernels)))


def _rounding(case: str, kernels: Kernels) -> float:
    """The coarsest step that the backend rounds to on the way."""
    if case.startswith("int8 product"):  # a CPU's activations are int16 there
        return max(2**-14, torch.finfo(kernels.activation_dtype).eps)
    if case.startswith("whole int8"):
        return max(2**-14, torch.finfo(kernels.dtype).eps)
    if case.startswith(("linear", "lookup")):
        return kernels.product_step
    return torch.finfo(kernels.dtype if "attention" in case else kernels.activation_dtype).eps
