"""The CPU's gated delta rule is right at any size, and a sequence's bits depend on nothing but its tokens."""

from dataclasses import dataclass, field
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trifocal_kernels.check.case import Inputs
from trifocal_kernels.check.delta import random_rule
from trifocal_kernels.cpu.backend import CpuKernels
from trifocal_kernels.operands import NO_STATE, DeltaShape, StateMetadata
from trifocal_kernels.reference import Kernels

CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, torch.float32)
SHAPE = DeltaShape(key_heads=2, value_heads=4, key_dim=24, value_dim=40, taps=4)


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(CPU, torch.float32)


@dataclass
class Chunk:
    x: torch.Tensor
    source: int = NO_STATE
    destination: int = NO_STATE
    drafts: int = 0
    snapshots: dict = field(default_factory=dict)  # from a token to a state


class Layer:
    """A seeded rule, with states that hold NaN until they are written."""

    def __init__(self, kernels, shape=SHAPE):
        self.kernels = kernels
        self.rule = random_rule(shape, Inputs(kernels, torch.float32))
        self.cache = kernels.new_state_cache(6, shape, drafted_tokens=80)
        self.cache.matrices.fill_(torch.nan)
        self.cache.history.fill_(torch.nan)

    def step(self, *chunks):
        lengths = [len(chunk.x) for chunk in chunks]
        columns = [
            [0, *accumulate(lengths)],
            [chunk.source for chunk in chunks],
            [chunk.destination for chunk in chunks],
            [0, *accumulate(chunk.drafts for chunk in chunks)],
            [chunk.snapshots.get(token, NO_STATE) for chunk in chunks for token in range(len(chunk.x))],
        ]
        metadata = StateMetadata(*(torch.tensor(column, dtype=torch.int32) for column in columns), len(chunks))
        x = torch.cat([chunk.x for chunk in chunks])
        return self.kernels.gated_delta(x, self.rule, self.cache, metadata).split(lengths)

    def alone(self, *args, **options):
        return self.step(Chunk(*args, **options))[0]


def tokens(count, shape=SHAPE, seed=0):
    return torch.randn(count, shape.input_width, generator=torch.Generator().manual_seed(seed))


@settings(max_examples=20, deadline=None, derandomize=True, database=None)  # also run outside pytest
@given(st.integers(1, 3), st.integers(1, 3), st.integers(2, 70), st.integers(2, 140), st.integers(1, 5))
def test_delta_rule_of_any_shape_is_right_in_any_chunks(kernels, key_heads, group, key_dim, value_dim, taps):
    shape = DeltaShape(key_heads, group * key_heads, key_dim, value_dim, taps)
    x = tokens(70, shape)
    layer = Layer(kernels, shape)
    whole = layer.alone(x)
    torch.testing.assert_close(whole, Layer(REFERENCE, shape).alone(x), atol=1e-4, rtol=1e-4)
    first, *others = x.split([1, 2, 66, 1])
    parts = [layer.alone(first, NO_STATE, 0), *(layer.alone(part, 0, 0) for part in others)]
    assert torch.equal(torch.cat(parts), whole)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 140), min_size=1, max_size=5), st.integers(1, 5))
def test_a_sequence_ignores_its_chunks_its_neighbours_and_the_threads(kernels, sizes, threads):
    x = tokens(sum(sizes))
    expected = Layer(kernels).alone(x)
    crowded = CpuKernels(CPU, torch.float32)
    crowded.threads = threads
    layer = Layer(crowded)
    outputs = []
    source = NO_STATE
    for index, part in enumerate(x.split(sizes)):
        destination = index // 2  # every other step moves to a new state
        neighbour = Chunk(tokens(3, seed=1) * torch.nan, NO_STATE, 5, drafts=1)
        empty = Chunk(x[:0])
        outputs.append(layer.step(neighbour, empty, Chunk(part, source, destination), Chunk(tokens(67, seed=2)))[2])
        source = destination
    assert torch.equal(torch.cat(outputs), expected)


@pytest.mark.parametrize(("certain", "drafts", "kept"), [(1, 5, 2), (1, 1, 1), (2, 4, 0), (64, 3, 3), (60, 70, 66)])
def test_drafts_get_their_outputs_and_can_be_redone(kernels, certain, drafts, kept):
    x = tokens(150)
    layer = Layer(kernels)
    expected = layer.alone(x)
    layer.alone(x[:7], NO_STATE, 0)
    stop = 7 + certain + drafts
    _, drafted = layer.step(Chunk(tokens(3, seed=1), drafts=2), Chunk(x[7:stop], 0, 0, drafts))
    assert torch.equal(drafted, expected[7:stop])
    layer.alone(layer.cache.draft_inputs[2 : 2 + kept].clone(), 0, 0)
    done = 7 + certain + kept
    assert torch.equal(layer.alone(x[done:], 0), expected[done:])


@pytest.mark.parametrize("token", [0, 1, 63, 64, 68, 69])
def test_a_snapshot_and_its_copy_go_on_as_the_sequence_does(kernels, token):
    """The last two tokens are drafts, and the sequence overwrites the state that it began with."""
    x = tokens(90)
    layer = Layer(kernels)
    expected = layer.alone(x)
    layer.alone(x[:5], NO_STATE, 0)
    assert torch.equal(layer.alone(x[5:75], 0, 0, drafts=2, snapshots={token: 1}), expected[5:75])
    kernels.copy_states([layer.cache], [1], [2])
    done = 5 + token + 1
    for state in 1, 1, 2:  # a state that is only read stays as it is
        assert torch.equal(layer.alone(x[done:], state), expected[done:])


def test_gates_far_from_zero(kernels):
    x = tokens(40)
    x[:, SHAPE.channels :] *= 200
    expected = Layer(REFERENCE).alone(x)
    assert expected.isfinite().all()
    torch.testing.assert_close(Layer(kernels).alone(x), expected, atol=1e-5 * expected.abs().max(), rtol=0)


@pytest.mark.parametrize(("width", "gate_width"), [(27, 27), (27, 1), (1, 1), (64, 64)])
def test_sigmoid_gate(kernels, width, gate_width):
    torch.manual_seed(0)
    x = torch.randn(9, width)
    gate = torch.randn(9, gate_width) * torch.logspace(-2, 4, 9)[:, None]
    expected = x * gate.sigmoid()
    kernels.sigmoid_gate(x, gate)
    torch.testing.assert_close(x, expected, atol=1e-6, rtol=1e-6)
