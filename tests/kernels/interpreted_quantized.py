"""The checks of quantised weights and adapters that `test_triton.py` runs under Triton's interpreter."""

from dataclasses import replace
from itertools import cycle
from unittest.mock import patch

import torch

from tests.support.interpreted_bfloat16 import bfloat16_as_on_a_gpu
from tests.support.replay import capture
from trifocal_kernels.check.case import Inputs
from trifocal_kernels.gpu import experts, lora, quantized, weights
from trifocal_kernels.gpu.backend import TritonKernels
from trifocal_kernels.gpu.card import Card
from trifocal_kernels.operands import NO_ADAPTER, Activation, Experts, LoraFactors
from trifocal_kernels.quantization import QuantizedWeight, WeightFormat, pack_nibbles
from trifocal_kernels.reference import Kernels

CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, torch.float32)
SMALL_CARD = Card(capability=90, multiprocessors=8)
KINDS = [
    {"format": WeightFormat.INT4, "group_size": 128},
    {"format": WeightFormat.FP8, "group_size": 48, "has_order": True},
    {"format": WeightFormat.GROUPED_INT8, "group_size": 384},
    {"format": WeightFormat.INT4, "group_size": 16, "has_order": True},
    {"format": WeightFormat.GROUPED_INT8, "group_size": 96, "has_zeros": False},
    {"format": WeightFormat.INT4, "group_size": 1061},
    {"format": WeightFormat.FP8, "group_size": 1061},
]


def without_compiling(check):
    """Packing launches every tile, which here only takes time."""

    def run(*arguments):
        with (
            patch.object(quantized.QuantizedProducts, "compile"),
            patch.object(experts.ExpertProducts, "compile"),
            bfloat16_as_on_a_gpu(),
        ):
            check(*arguments)

    return run


def assert_close(actual, expected):
    tolerance = max(2e-6, 2 * torch.finfo(actual.dtype).eps)
    torch.testing.assert_close(actual.float(), expected, atol=tolerance * expected.abs().max().item(), rtol=0)


@without_compiling
def check_every_code():
    """With scales that are powers of two, every code less every zero is widened exactly, in every place of a word."""
    every_byte = (torch.arange(256)[None, :] + 37 * torch.arange(19)[:, None]).byte()
    scales = 2.0 ** -(torch.arange(19 * 16).view(19, 16) % 5)
    zeros = torch.arange(19 * 16).view(19, 16).char()
    finite = torch.where(every_byte & 127 == 127, 0, every_byte).view(torch.float8_e4m3fn)
    given = [
        QuantizedWeight(every_byte.char(), scales[:, :1], None, 256, 256),
        QuantizedWeight(every_byte.char(), scales, zeros, 16, 256),
        QuantizedWeight(pack_nibbles(every_byte % 16), scales, zeros % 17, 16, 256),  # GPTQ can store a zero of 16
        QuantizedWeight(finite, scales, None, 16, 256),
        QuantizedWeight(finite, scales[:, :1], None, 256, 256),
    ]
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        kernels = TritonKernels(CPU, dtype)
        for weight in given:
            with patch.object(weights, "_CODES_AT_ONCE", 1):
                packed = kernels.pack(weight).weight
            assert torch.equal(quantized._widen(packed, 0, dtype).float(), weight.widened()), (dtype, weight.format)
        ids = torch.tensor([18, 0, 7, 8, 7], dtype=torch.int32)
        assert torch.equal(kernels.embedding(kernels.pack(given[0]), ids).float(), given[0].widened()[ids])


@without_compiling
def check_product_tiles():
    """Run each tile with ragged edges, over two bands and in splits; and widened weights in several pieces."""
    kinds = cycle(KINDS)
    scale_dtypes = cycle([torch.float32, torch.float16, torch.bfloat16])
    for dtype in torch.bfloat16, torch.float32:
        kernels = TritonKernels(CPU, dtype, SMALL_CARD)
        products = kernels._quantized
        inputs = Inputs(kernels, dtype)
        for tile in products._tiles:
            for rows, depth in (3 * tile.rows - 1, 301), (min(tile.rows, 3), 1061):
                weight = inputs.quantized(tile.outputs + 11, depth, **next(kinds), scale=depth**-0.5)
                weight = replace(weight, scales=weight.scales.to(next(scale_dtypes)))
                bias = inputs.floats(weight.shape[0]) if depth > 1000 else None
                x = inputs.floats(rows, depth)
                layer = kernels.pack(weight, bias)
                with (
                    patch.object(products, "_choose", return_value=tile),
                    patch.multiple(quantized, _BAND_TILES=2, _WIDENED_OUTPUTS=32),
                ):
                    actual = kernels.multiply(x, layer)
                assert_close(actual, REFERENCE.multiply(x.float(), REFERENCE.pack(weight, bias)))
                assert not products._finished.any()


@without_compiling
def check_the_range_of_float16():
    """Sums of the codes would overflow it, and the scales would be 0. On a T4, many rows go to cuBLAS."""
    for card, rows, size in (SMALL_CARD, 2, 1e-7), (Card(75, 8), 1, 1e-7), (Card(75, 8), 33, 1e-3):
        kernels = TritonKernels(CPU, torch.float16, card)
        inputs = Inputs(kernels, torch.float32)
        x = torch.full((rows, 256), 30_000, dtype=torch.float16)
        for format in WeightFormat:
            weight = inputs.weight(8, 256, format=format)
            weight = replace(weight, scales=weight.scales * size)
            assert_close(kernels.multiply(x, kernels.pack(weight)), x.float() @ weight.widened().T)


@without_compiling
def check_expert_tiles():
    """Run each tile over ragged edges, with a list that is longer than the smallest and another that is empty."""
    count, hidden, width = 4, 139, 27
    kinds = cycle([*KINDS, None])
    for dtype in torch.float16, torch.float32:
        kernels = TritonKernels(CPU, dtype)
        inputs = Inputs(kernels, dtype)

        def stack(outputs, depth, inputs=inputs):
            kind = next(kinds)
            if kind is None:
                values = inputs.floats(count, outputs, depth, scale=depth**-0.5)
                values[1] = torch.nan  # which must not be read
                return values
            weight = inputs.quantized(count, outputs, depth, **kind, scale=depth**-0.5)
            weight.scales[1] = torch.nan
            return weight

        for tile in kernels._experts._tiles:
            rows = min(18, tile.rows + 1)
            gate_up, down = stack(2 * width, hidden), stack(hidden, width)
            x = inputs.floats(rows, hidden)
            logits = inputs.floats(rows, count)
            logits[:, 1] = -9
            logits[:, 2] = 2
            results = []
            for backend in kernels, REFERENCE:
                layer = Experts(backend.pack_stack(gate_up, Activation.GATED_SILU), backend.pack_stack(down), count, 2)
                with patch.object(kernels._experts, "_choose", return_value=tile):
                    results.append(backend.mix_experts(x.to(backend.dtype), logits, layer))
            assert_close(*results)


def random_adapters(inputs, depth, runs_of_each):
    def factors(rank, start, stop):
        down = inputs.floats(rank, depth, scale=depth**-0.5)
        return LoraFactors(down, inputs.floats(stop - start, rank), rank**-0.5, start)

    return [[factors(*run) for run in runs] for runs in runs_of_each]


@without_compiling
def check_adapters():
    """Replay each tile with other adapters than it was recorded with. What no adapter changes keeps its bits."""
    depth, outputs = 300, 152
    unaligned = [[(3, 1, 133), (18, 140, 151)], [], [(70, 5, 9)], [(4, 0, 152)]]
    aligned = [[(8, 0, 136), (8, 144, 152)], [], [(16, 8, 16)], [(4, 0, 152)]]
    mixed = [2, NO_ADAPTER, 0, 1, 2] + [0] * 29 + [2, NO_ADAPTER]
    # On the smallest card a program takes all of its tile's adapters, and all the inputs.
    for dtype, multiprocessors, runs, tile_number in (
        (torch.bfloat16, 40, aligned, 0),
        (torch.float16, 1, unaligned, 1),
        (torch.float32, 1, unaligned, 0),
    ):
        kernels = TritonKernels(CPU, dtype, Card(90, multiprocessors))
        inputs = Inputs(kernels, dtype)
        adapters = random_adapters(inputs, depth, runs)
        absent = adapters[3][0]
        absent.down.fill_(torch.nan)
        absent.up.fill_(torch.nan)
        packed = kernels.pack_lora(adapters, depth, outputs)
        x = inputs.floats(len(mixed), depth)
        x[1] = torch.nan
        before = inputs.floats(len(mixed), outputs, scale=0.1)
        before[:, 137] = -0.0
        y = before.clone()
        numbers = inputs.integers([NO_ADAPTER] * len(mixed))
        with patch.object(lora, "_MAX_DECODE_ROWS", 0 if tile_number else 256):
            replay = capture(lambda kernels=kernels, given=(y, x, packed, numbers): kernels.add_lora(*given))
        numbers.copy_(torch.tensor(mixed))
        replay()

        expected = before.to(torch.float32, copy=True)
        REFERENCE.add_lora(expected, x.float(), REFERENCE.pack_lora(adapters, depth, outputs), numbers)
        assert_close(y, expected)
        is_kept = expected == before
        assert is_kept[:, 137].all() and not is_kept.all()
        assert torch.equal(y[is_kept].view(torch.uint8), before[is_kept].view(torch.uint8))

    untouched = kernels.pack_lora([[], []], depth, outputs)
    y = before.clone()
    kernels.add_lora(y, x, untouched, numbers.clamp(max=1))
    assert torch.equal(y, before)
