"""Times single kernels: of recurrent layers and experts, which the benchmark's model lacks, and of each format."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from bench.limits import fastest
from trifocal_kernels.check.case import Inputs
from trifocal_kernels.check.delta import random_rule
from trifocal_kernels.operands import NO_STATE, Activation, DeltaShape, Experts, StateMetadata
from trifocal_kernels.quantization import QuantizedWeight, Weight
from trifocal_kernels.reference import Kernels
from trifocal_kernels.select import tuned_kernels


class Layer(NamedTuple):
    delta: DeltaShape
    hidden: int
    expert_width: int
    experts: int
    active: int


QWEN3_5_35B = Layer(DeltaShape(16, 32, 128, 128, taps=4), hidden=2048, expert_width=512, experts=256, active=8)
TOY_LAYER = Layer(DeltaShape(2, 4, 32, 32, taps=4), hidden=64, expert_width=32, experts=8, active=2)
# Outputs and inputs: Qwen3-VL-8B's widest product, and its deepest, whose few tiles leave a card empty unless split.
PRODUCTS = [(24576, 4096), (4096, 12288)]
TOY_PRODUCTS = [(128, 256)]
FORMATS = "bfloat16", "int4", "fp8"
_GROUP_SIZE = 128  # as in most checkpoints


class Timing(NamedTuple):
    """A kernel's time, and the least work that it has to do."""

    name: str
    seconds: float
    bytes_moved: int
    flops: int


def time_kernels(device: str, row_counts: tuple[int, ...], prompt_tokens: int) -> Iterator[Timing]:
    layer = QWEN3_5_35B if device == "cuda" else TOY_LAYER
    inputs = Inputs(tuned_kernels(torch.device(device), torch.bfloat16), torch.bfloat16)
    for rows in row_counts:
        yield _time_delta(f"DeltaNet, {rows} decoding", inputs, layer.delta, rows, tokens_each=1)
    yield _time_delta(f"DeltaNet, a prompt of {prompt_tokens}", inputs, layer.delta, 1, prompt_tokens)
    for format in FORMATS:
        yield from _time_experts(inputs, layer, format, (*row_counts, prompt_tokens))
        for outputs, depth in PRODUCTS if device == "cuda" else TOY_PRODUCTS:
            yield from _time_product(inputs, outputs, depth, format, (*row_counts, prompt_tokens))


def _random_weight(kernels: Kernels, format: str, *shape: int) -> Weight:
    """Draw it on the device, since a stack is gigabytes."""
    *rows, depth = shape
    if format == "bfloat16":
        return torch.randn(shape, dtype=kernels.dtype, device=kernels.device) / depth**0.5
    scales = torch.full((*rows, -(-depth // _GROUP_SIZE)), depth**-0.5, dtype=kernels.dtype, device=kernels.device)
    if format == "fp8":
        codes = torch.randn(shape, dtype=kernels.dtype, device=kernels.device).to(torch.float8_e4m3fn)
        return QuantizedWeight(codes, scales, None, _GROUP_SIZE, depth)
    codes = torch.randint(256, (*rows, depth // 2), dtype=torch.uint8, device=kernels.device)
    return QuantizedWeight(codes, scales / 4, torch.full_like(scales, 8, dtype=torch.int8), _GROUP_SIZE, depth)


def _time_product(
    inputs: Inputs, outputs: int, depth: int, format: str, row_counts: tuple[int, ...]
) -> Iterator[Timing]:
    weight = _random_weight(inputs.kernels, format, outputs, depth)
    layer = inputs.kernels.pack(weight)
    for rows in row_counts:
        x = torch.randn(rows, depth, dtype=inputs.kernels.activation_dtype, device=inputs.kernels.device)
        seconds = _seconds(partial(inputs.kernels.linear, x, layer), x.is_cuda)
        name = f"Product, {outputs}x{depth} in {format}, {rows} rows"
        yield Timing(name, seconds, weight.nbytes, flops=rows * layer.flops_per_row)


def _time_delta(name: str, inputs: Inputs, shape: DeltaShape, rows: int, tokens_each: int) -> Timing:
    tokens = rows * tokens_each
    cache = inputs.kernels.new_state_cache(rows, shape, drafted_tokens=1)
    cache.matrices.zero_()
    cache.history.zero_()
    states = inputs.integers(torch.arange(rows))
    metadata = StateMetadata(
        query_starts=inputs.integers(tokens_each * torch.arange(rows + 1)),
        sources=states,
        destinations=states,
        draft_starts=inputs.integers([0] * (rows + 1)),
        snapshot_mapping=inputs.integers([NO_STATE] * tokens),
        running_count=rows if tokens_each == 1 else 0,
    )
    x = inputs.floats(tokens, shape.input_width)
    seconds = _seconds(partial(inputs.kernels.gated_delta, x, random_rule(shape, inputs), cache, metadata), x.is_cuda)
    moved = 2 * (cache.matrices.nbytes + cache.history.nbytes) + x.nbytes + tokens * shape.output_width * x.itemsize
    return Timing(name, seconds, moved, flops=6 * tokens * shape.output_width * shape.key_dim)


def _time_experts(inputs: Inputs, layer: Layer, format: str, row_counts: tuple[int, ...]) -> Iterator[Timing]:
    kernels = inputs.kernels
    first = _random_weight(kernels, format, layer.experts, 2 * layer.expert_width, layer.hidden)
    second = _random_weight(kernels, format, layer.experts, layer.hidden, layer.expert_width)
    gate_up = kernels.pack_stack(first, Activation.GATED_SILU)
    down = kernels.pack_stack(second)
    experts = Experts(gate_up, down, layer.experts, layer.active)
    weights_of_one = gate_up.weight_count + down.weight_count
    for rows in row_counts:
        x = inputs.floats(rows, layer.hidden)
        logits = inputs.floats(rows, layer.experts)
        chosen = len(logits.topk(layer.active).indices.unique())
        seconds = _seconds(partial(kernels.mix_experts, x, logits, experts), x.is_cuda)
        read = chosen * (first.nbytes + second.nbytes) // layer.experts
        yield Timing(f"Experts in {format}, {rows} rows", seconds, read, flops=2 * rows * layer.active * weights_of_one)


def _seconds(work: Callable[[], object], is_gpu: bool) -> float:
    """A GPU replays a graph, or Python's launches would be timed. Triton's timer empties its L2 cache each time."""
    work()
    if not is_gpu:
        return fastest(work)
    from triton.testing import do_bench

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return do_bench(graph.replay, return_mode="median") / 1e3
