"""Times the kernels of recurrent layers and of experts alone, since the benchmark's model has neither."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from bench.limits import fastest
from trifocal_kernels.check.case import Inputs
from trifocal_kernels.check.delta import random_rule
from trifocal_kernels.operands import NO_STATE, Activation, DeltaShape, Experts, StateMetadata
from trifocal_kernels.select import tuned_kernels


class Layer(NamedTuple):
    delta: DeltaShape
    hidden: int
    expert_width: int
    experts: int
    active: int


QWEN3_5_35B = Layer(DeltaShape(16, 32, 128, 128, taps=4), hidden=2048, expert_width=512, experts=256, active=8)
TOY_LAYER = Layer(DeltaShape(2, 4, 32, 32, taps=4), hidden=64, expert_width=32, experts=8, active=2)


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
    yield from _time_experts(inputs, layer, (*row_counts, prompt_tokens))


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


def _time_experts(inputs: Inputs, layer: Layer, row_counts: tuple[int, ...]) -> Iterator[Timing]:
    kernels = inputs.kernels

    def weights(outputs: int, depth: int) -> torch.Tensor:  # drawn on the device, since they are gigabytes
        return torch.randn(layer.experts, outputs, depth, dtype=kernels.dtype, device=kernels.device) / depth**0.5

    gate_up = kernels.pack_stack(weights(2 * layer.expert_width, layer.hidden), Activation.GATED_SILU)
    down = kernels.pack_stack(weights(layer.hidden, layer.expert_width))
    experts = Experts(gate_up, down, layer.experts, layer.active)
    weights_of_one = gate_up.weight_count + down.weight_count
    for rows in row_counts:
        x = inputs.floats(rows, layer.hidden)
        logits = inputs.floats(rows, layer.experts)
        chosen = len(logits.topk(layer.active).indices.unique())
        seconds = _seconds(partial(kernels.mix_experts, x, logits, experts), x.is_cuda)
        read = chosen * weights_of_one * kernels.dtype.itemsize
        yield Timing(f"Experts, {rows} rows", seconds, read, flops=2 * rows * layer.active * weights_of_one)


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
