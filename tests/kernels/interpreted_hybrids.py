"""The checks of recurrent layers and experts that `test_triton.py` runs under Triton's interpreter."""

import random
from itertools import accumulate
from unittest.mock import patch

import torch
import triton.language as tl

from tests.support.interpreted_bfloat16 import bfloat16_as_on_a_gpu
from trifocal_kernels.check import AttentionShape, DeltaShape, ExpertsShape, compare
from trifocal_kernels.check.attention import attention_cases
from trifocal_kernels.check.case import Inputs
from trifocal_kernels.check.delta import delta_cases, random_rule
from trifocal_kernels.check.experts import expert_cases, random_experts
from trifocal_kernels.gpu import delta_inputs, experts
from trifocal_kernels.gpu.backend import TritonKernels
from trifocal_kernels.gpu.card import Card
from trifocal_kernels.operands import NO_STATE, StateMetadata
from trifocal_kernels.reference import Kernels

CPU = torch.device("cpu")


def check_the_start_up_cases():
    """With Hopper's tiles, in the dtype in which they will mostly run."""
    kernels = TritonKernels(CPU, torch.bfloat16, Card(capability=90, multiprocessors=4))
    partial_rotary = AttentionShape(2, 1, 136, 32, causal=True, is_normed=True, rotary_dim=34)
    chosen = [
        *delta_cases(kernels, DeltaShape(1, 2, 24, 40, taps=4)),
        *expert_cases(kernels, ExpertsShape(count=3, active=2)),
        *(case for case in attention_cases(kernels, partial_rotary) if "short" in case.name),
    ]
    with bfloat16_as_on_a_gpu():
        results = [compare(kernels, case) for case in chosen]
    assert all(result.passed for result in results), results


def random_step(choose, running_count, prompts, states):
    """Return a step whose sequences go on from nothing, from their own state, or from state 0, which they share."""
    lengths = [choose([0, 1, 2, 4]) for _ in range(running_count)]
    drafts = [choose(range(length or 1)) for length in lengths] + [0] * len(prompts)
    lengths += prompts
    free = list(range(1, states))
    destinations = [free.pop() for _ in lengths]
    sources = [choose([own, own, 0, NO_STATE]) for own in destinations]
    snapshot_mapping = [NO_STATE] * sum(lengths)
    for state in free[1:]:  # so that one state is left as it was
        snapshot_mapping[choose(range(sum(lengths)))] = state
    arrays = [0, *accumulate(lengths)], sources, destinations, [0, *accumulate(drafts)], snapshot_mapping
    return StateMetadata(*(torch.tensor(array, dtype=torch.int32) for array in arrays), running_count)


def check_random_steps(dtype_name, tolerance):
    """Compare every state, and each token's output, with the reference. The tiles are those of cards before Hopper."""
    shape = DeltaShape(2, 4, 8, 12, taps=3)
    states = 14
    kernels = TritonKernels(CPU, getattr(torch, dtype_name), Card(capability=89, multiprocessors=20))
    reference = Kernels(CPU, torch.float32)
    inputs = Inputs(kernels, kernels.dtype)
    rule = random_rule(shape, inputs)
    choose = random.Random(0).choice
    for running_count, prompts in (4, [1, 0, 33]), (0, [17, 50]):
        metadata = random_step(choose, running_count, prompts, states)
        x = inputs.floats(len(metadata.snapshot_mapping), shape.input_width)
        x[-20:] = x[-1]  # equal keys, as in a blank image, make the triangular system hardest to solve
        results = []
        for backend, values in (kernels, x), (reference, x.float()):
            cache = backend.new_state_cache(states, shape, drafted_tokens=12)
            torch.manual_seed(0)
            cache.matrices.normal_(std=0.2)
            cache.history.normal_()
            cache.draft_inputs.zero_()
            with patch.object(delta_inputs, "_SEARCHED_TOKENS", tl.constexpr(8)):
                out = backend.gated_delta(values, rule, cache, metadata)
            results.append([out.float(), cache.matrices, cache.history, cache.draft_inputs.float()])
        for actual, expected, allowed in zip(*results, [tolerance, tolerance, 0, 0], strict=True):
            torch.testing.assert_close(actual, expected, atol=allowed * expected.abs().max().item(), rtol=0)


def check_logits_that_are_not_finite():
    """Every row still gets as many different experts that exist, and its neighbours are not harmed."""
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor([[nan] * 5, [0, nan, 1, 2, nan], [-inf] * 5, [-inf, -inf, -inf, 1, -inf], [0.0] * 5])
    results = []
    made = []

    def empty_lists(*arguments, usual=experts._empty_lists):
        made.append(usual(*arguments))
        return made[-1]

    for backend in TritonKernels(CPU, torch.float32), Kernels(CPU, torch.float32):
        inputs = Inputs(backend, torch.float32)
        layer = random_experts(ExpertsShape(count=5, active=3), inputs, hidden=16, width=16)
        with patch.object(experts, "_empty_lists", empty_lists):
            results.append(backend.mix_experts(inputs.floats(5, 16), logits, layer))
    torch.testing.assert_close(*results, equal_nan=True)
    assert results[0][3:].isfinite().all()
    (lists,) = made
    rows = [(pairs[:length] // 3).tolist() for pairs, length in zip(*lists[:2], strict=True)]
    assert rows == [[0, 2, 3, 4], [0, 1, 2, 3, 4], [0, 2, 4], [1, 3], [1]]
