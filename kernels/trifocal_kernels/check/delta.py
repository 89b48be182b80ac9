"""The cases of a gated DeltaNet, and of the gate on the attention layers beside it."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from trifocal_kernels.check.case import Case, Inputs, has_own_fusion
from trifocal_kernels.operands import NO_STATE, DeltaRule, DeltaShape, ForwardContext, Norm, StateMetadata
from trifocal_kernels.reference import Kernels

_STATES = 10
_DRAFTED_TOKENS = 8


class _Sequence(NamedTuple):
    tokens: int
    source: int
    destination: int
    drafts: int = 0
    snapshots: tuple[tuple[int, int], ...] = ()  # a token of the sequence, and where the state after it goes


class _Step(NamedTuple):
    running: list[_Sequence]
    prompts: list[_Sequence]
    copies: tuple[tuple[int, int], ...] = ()  # made before it, in order: a source and a destination


# A state's layout is the backend's own, so each that is stored is judged by a later step that goes on from it.
_STEPS = [
    _Step([], [_Sequence(70, NO_STATE, 0, snapshots=((1, 3), (40, 4))), _Sequence(2, NO_STATE, 1)]),
    _Step(
        [_Sequence(1, 1, 1, snapshots=((0, 5),)), _Sequence(6, 0, 0, drafts=5, snapshots=((2, 6),))],
        [_Sequence(9, 3, 3), _Sequence(1, NO_STATE, 2)],
    ),
    _Step(
        [
            *(_Sequence(1, state, state) for state in (0, 1, 2, 4, 5)),
            _Sequence(2, 3, 3, drafts=1),
            _Sequence(3, 6, 7, drafts=2),
            _Sequence(1, NO_STATE, NO_STATE),  # a graph's padding
            _Sequence(0, NO_STATE, NO_STATE),
        ],
        [],
    ),
    _Step([_Sequence(1, 7, 7), _Sequence(2, 3, 3), _Sequence(1, 9, 9)], [], copies=((0, 8), (8, 9))),
]
# A GPU computes prompts in chunks of 16 to 64 tokens, and loads some ahead. These snapshots end a chunk, begin one, and
# end a prompt.
_CHUNKED_STEPS = [
    _Step([], [_Sequence(3, NO_STATE, 0), _Sequence(1, NO_STATE, 1)]),
    _Step(
        [_Sequence(1, NO_STATE, 7)],
        [
            _Sequence(270, 0, 0, snapshots=((0, 2), (191, 3), (192, 4), (269, 5))),
            _Sequence(0, NO_STATE, 1),
            _Sequence(64, NO_STATE, 6),
        ],
    ),
    _Step([_Sequence(1, state, state) for state in range(7)], []),
]


def delta_cases(kernels: Kernels, shape: DeltaShape) -> Iterator[Case]:
    precision = torch.finfo(kernels.activation_dtype).eps
    yield Case("sigmoid gate", _sigmoid_gate, precision)
    yield Case(f"gated delta rule, {shape}", partial(_gated_delta, shape, _STEPS), precision)
    if kernels.name == "triton":
        yield Case(f"gated delta rule in chunks, {shape}", partial(_gated_delta, shape, _CHUNKED_STEPS), precision)
    if has_own_fusion(kernels):
        precision = torch.finfo(kernels.dtype).eps
        yield Case(f"fused delta rule, {shape}", partial(_fused, shape), precision)


def random_rule(shape: DeltaShape, inputs: Inputs) -> DeltaRule:
    """Return weights with which some heads remember for a hundred tokens, and others forget at once.

    The norm's epsilon is about the square of a forgetful head's usual read. With a smaller one, a query that happens to
    be at right angles to its key would magnify their rounding, and a wrong scale of the queries would hardly show.
    """
    return DeltaRule(
        shape,
        convolution=inputs.floats(shape.taps, shape.channels, scale=0.5).float(),
        decay_rates=torch.logspace(-2, 1.2, shape.value_heads, device=inputs.kernels.device),
        step_biases=inputs.floats(shape.value_heads).float(),
        norm=Norm(inputs.floats(shape.value_dim).float(), None, epsilon=shape.key_dim**-2),
    )


def _sigmoid_gate(kernels: Kernels, inputs: Inputs) -> Tensor:
    x = inputs.floats(3, 1040)
    kernels.sigmoid_gate(x, inputs.floats(3, 1040, scale=3))
    return x


def _gated_delta(shape: DeltaShape, steps: list[_Step], kernels: Kernels, inputs: Inputs) -> Tensor:
    rule = random_rule(shape, inputs)
    cache = kernels.new_state_cache(_STATES, shape, _DRAFTED_TOKENS)
    cache.matrices.fill_(torch.nan)  # so that it shows if a state is read which was never written
    cache.history.fill_(torch.nan)
    outputs = []
    for step in steps:
        if step.copies:
            sources, destinations = zip(*step.copies, strict=True)
            kernels.copy_states([cache], list(sources), list(destinations))
        sequences = step.running + step.prompts
        x = inputs.floats(sum(sequence.tokens for sequence in sequences), shape.input_width)
        outputs.append(kernels.gated_delta(x, rule, cache, _metadata(step, inputs)).flatten())
        drafts = sum(sequence.drafts for sequence in sequences)
        outputs.append(cache.draft_inputs[:drafts].flatten().clone())
    return torch.cat(outputs)


def _metadata(step: _Step, inputs: Inputs) -> StateMetadata:
    sequences = step.running + step.prompts
    snapshot_mapping = []
    for sequence in sequences:
        snapshots = dict(sequence.snapshots)
        snapshot_mapping += [snapshots.get(token, NO_STATE) for token in range(sequence.tokens)]
    return StateMetadata(
        query_starts=inputs.integers([0, *accumulate(sequence.tokens for sequence in sequences)]),
        sources=inputs.integers([sequence.source for sequence in sequences]),
        destinations=inputs.integers([sequence.destination for sequence in sequences]),
        draft_starts=inputs.integers([0, *accumulate(sequence.drafts for sequence in sequences)]),
        snapshot_mapping=inputs.integers(snapshot_mapping),
        running_count=len(step.running),
    )


def _fused(shape: DeltaShape, kernels: Kernels, inputs: Inputs) -> Tensor:
    width = 48
    norm = inputs.norm(width)
    rule = random_rule(shape, inputs)
    to_inputs = inputs.linear(shape.input_width, width)
    to_gate = inputs.linear(shape.output_width, width)
    to_residual = inputs.linear(width, shape.output_width)
    cache = kernels.new_state_cache(1, shape, _DRAFTED_TOKENS)

    def chain(kernels: Kernels, x: Tensor, context: ForwardContext) -> Tensor:
        assert context.states is not None
        gate = kernels.linear(x, to_gate, norm)
        mixed = kernels.gated_delta(kernels.linear(x, to_inputs, norm), rule, cache, context.states)
        kernels.sigmoid_gate(mixed, gate)
        return kernels.linear(mixed, to_residual, residual=x)

    return kernels.fuse(chain, width)(inputs.floats(5, width, scale=0.1), inputs.context())
