"""A recorded run of operations gives the very bits that its operations give one by one."""

import gc
from dataclasses import replace
from functools import partial

import pytest
import torch

from trifocal_kernels.check import DeltaShape, ExpertsShape
from trifocal_kernels.check.case import Inputs
from trifocal_kernels.check.delta import random_rule
from trifocal_kernels.check.experts import random_experts
from trifocal_kernels.cpu.backend import CpuKernels
from trifocal_kernels.cpu.recorder import RecordingError
from trifocal_kernels.operands import (
    NO_STATE,
    Activation,
    AttentionMetadata,
    ForwardContext,
    Norm,
    QkNorm,
    Rotation,
    StateMetadata,
)
from trifocal_kernels.quantization import WeightFormat

WIDTH, HEAD_DIM, PAGE_SIZE, PAGES = 50, 24, 32, 3  # PAGES for each sequence


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(torch.device("cpu"), torch.bfloat16)


class Parts:
    """Makes seeded parts of a model. Each is a function of (kernels, x, context)."""

    def __init__(self, kernels, format=None):
        torch.manual_seed(0)
        self.kernels, self.format, self.caches = kernels, format, []
        self.inputs = Inputs(kernels, kernels.dtype)

    def linear(self, outputs, inputs, activation=Activation.NONE):
        is_grouped = self.format not in (None, WeightFormat.INT8)
        draw = partial(self.inputs.quantized, has_order=outputs > inputs) if is_grouped else self.inputs.weight
        weight = draw(outputs, inputs, format=self.format, scale=inputs**-0.5)
        return self.kernels.pack(weight, torch.randn(outputs), activation)

    def attention(self, heads, kv_heads, is_rotated=True, has_qk_norm=False, is_gated=False):
        norm = Norm(torch.randn(WIDTH), None, 1e-6)
        to_qkv, output = self.linear((heads + 2 * kv_heads) * HEAD_DIM, WIDTH), self.linear(WIDTH, heads * HEAD_DIM)
        qk_norm = QkNorm(torch.randn(2, HEAD_DIM), 0.1) if has_qk_norm else None
        to_gate = self.linear(heads * HEAD_DIM, WIDTH) if is_gated else None
        cache = self.kernels.new_cache(2 * PAGES, PAGE_SIZE, kv_heads, HEAD_DIM, self.kernels.dtype)
        self.caches += [cache.keys.zero_(), cache.values.zero_()]

        def forward(kernels, x, context):
            qkv = kernels.linear(x, to_qkv, norm)
            gate = kernels.linear(x, to_gate, norm) if is_gated else None
            rotation = context.rotation if is_rotated else None
            kernels.rotate_and_cache(qkv, rotation, cache, context.slot_mapping, qk_norm)
            attended = kernels.attend(qkv, cache, context.attention)
            if is_gated:
                kernels.sigmoid_gate(attended, gate)
            return kernels.linear(attended, output, residual=x)

        return forward

    def delta_net(self, shape):
        norm = Norm(torch.randn(WIDTH), None, 1e-6)
        to_inputs, output = self.linear(shape.input_width, WIDTH), self.linear(WIDTH, shape.output_width)
        rule = random_rule(shape, Inputs(self.kernels, self.kernels.dtype))
        cache = self.kernels.new_state_cache(3, shape, drafted_tokens=2)
        self.caches += [cache.matrices.zero_(), cache.history.zero_(), cache.draft_inputs.zero_()]

        def forward(kernels, x, context):
            mixed = kernels.gated_delta(kernels.linear(x, to_inputs, norm), rule, cache, context.states)
            return kernels.linear(mixed, output, residual=x)

        return forward

    def experts(self, shape, width, has_residual=True):
        """With a shared expert, whose gate has one value for a row."""
        norm = Norm(torch.randn(WIDTH), None, 1e-6)
        router, to_gate = self.linear(shape.count, WIDTH), self.linear(1, WIDTH)
        experts = random_experts(replace(shape, format=self.format), self.inputs, WIDTH, width)
        up, down = self.linear(2 * width, WIDTH, Activation.GATED_SILU), self.linear(WIDTH, width)

        def forward(kernels, x, context):
            normed = kernels.normalize(x, norm)
            mixed = kernels.mix_experts(normed, kernels.linear(normed, router), experts, x if has_residual else None)
            shared = kernels.linear(mixed, up)
            kernels.sigmoid_gate(shared, kernels.linear(normed, to_gate))
            return kernels.linear(shared, down, residual=x)

        return forward

    def mlp(self, outputs, activation=Activation.GATED_SILU):
        norm = Norm(torch.randn(WIDTH), torch.randn(WIDTH), 1e-2)
        up = self.linear(outputs, WIDTH, activation)
        down = self.linear(WIDTH, up.outputs)
        return lambda kernels, x, context: kernels.linear(kernels.linear(x, up, norm), down, residual=x)

    def branches(self, *widths):
        """All its buffers are in use at once, and the first for longest."""
        ups, downs = [self.linear(width, WIDTH) for width in widths], [self.linear(WIDTH, width) for width in widths]

        def forward(kernels, x, context):
            results = [kernels.linear(x, up) for up in ups]
            for result, down in reversed(list(zip(results, downs, strict=True))):
                x = kernels.linear(result, down, residual=x)
            return x

        return forward


def chain(*parts):
    def forward(kernels, x, context):
        for part in parts:
            x = part(kernels, x, context)
        return x

    return forward


def equal_layers(parts):
    return chain(*(chain(parts.attention(4, 2), parts.mlp(270)) for _ in range(3)))


def unequal_layers(parts):
    return chain(
        parts.mlp(34),
        parts.attention(2, 2, has_qk_norm=True),
        parts.attention(9, 3, is_rotated=False),
        parts.branches(7, 300, 40),
        parts.mlp(1001, Activation.GELU),
        parts.attention(1, 1),
    )


def hybrid_layers(parts):
    return chain(
        parts.delta_net(DeltaShape(2, 4, 24, 40, taps=4)),
        parts.experts(ExpertsShape(8, 2), 27),
        parts.attention(4, 2, has_qk_norm=True, is_gated=True),
        parts.experts(ExpertsShape(20, 5), 70, has_residual=False),
        parts.delta_net(DeltaShape(1, 3, 9, 7, taps=2)),
        parts.mlp(34),
    )


def mixed_formats(parts):
    first = parts.mlp(34)
    parts.format = WeightFormat.INT8
    second = parts.mlp(34)
    parts.format = WeightFormat.INT4
    return chain(first, second, parts.mlp(34), first)


def experts_of_two_formats(parts):
    return parts.experts(ExpertsShape(8, 2, down_format=WeightFormat.FP8), 27)


def steps(pairs=HEAD_DIM // 2):
    """Two sequences go through prefill, a mixed step and a decode step. The second has drafts and a snapshot."""
    generator, lengths = torch.Generator().manual_seed(1), torch.tensor([0, 0])
    page_table = torch.arange(2 * PAGES).view(2, PAGES).int()
    for counts in torch.tensor([[37, 5], [1, 60], [1, 1]]):
        firsts = lengths + page_table[:, 0] * PAGE_SIZE
        slots = torch.cat([first + torch.arange(count) for first, count in zip(firsts, counts, strict=True)]).int()
        sources = torch.where(lengths > 0, torch.arange(2), NO_STATE).int()
        lengths = lengths + counts
        positions = torch.randint(500, (3, len(slots)), generator=generator).int()
        rotation = Rotation(positions, torch.rand(pairs, generator=generator), torch.arange(pairs).int() % 3)
        starts = torch.tensor([0, counts[0], counts.sum()]).int()
        metadata = AttentionMetadata(starts, lengths.int(), page_table, int(counts.max()), causal=True)
        draft_starts = torch.tensor([0, 0, min(2, counts[1] - 1)]).int()
        snapshot_mapping = torch.tensor([NO_STATE] * (len(slots) - 1) + [2]).int()
        states = StateMetadata(starts, sources, torch.arange(2).int(), draft_starts, snapshot_mapping, 2)
        yield torch.randn(len(slots), WIDTH, generator=generator), ForwardContext(rotation, slots, metadata, states)


@pytest.mark.parametrize(
    ("model", "format"),
    [
        *((model, format) for model in (equal_layers, unequal_layers) for format in (None, WeightFormat.INT8)),
        (mixed_formats, None),
        (hybrid_layers, None),
        (unequal_layers, WeightFormat.FP8),
        pytest.param(hybrid_layers, WeightFormat.INT8, marks=pytest.mark.slow),
        pytest.param(experts_of_two_formats, WeightFormat.INT4, marks=pytest.mark.slow),
    ],
)
def test_a_recorded_run_equals_its_operations(kernels, model, format):
    plain_parts = Parts(kernels, format)
    plain = partial(model(plain_parts), kernels)
    fused_parts = Parts(kernels, format)
    fused = kernels.fuse(model(fused_parts), WIDTH)
    gc.collect()  # only the program is left to keep the weights alive
    for x, context in steps(pairs=3 if model is hybrid_layers else HEAD_DIM // 2):
        expected = plain(x.clone(), context)
        assert expected.isfinite().all() and not torch.equal(expected, x)
        assert torch.equal(fused(x, context), expected)
    assert all(map(torch.equal, fused_parts.caches, plain_parts.caches))


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_a_run_ignores_the_threads_even_if_some_start_after_it_has_ended(kernels, threads):
    """With more threads than cores, a late one meets workspaces that later operations have used."""
    usual = kernels.fuse(hybrid_layers(Parts(kernels)), WIDTH)
    other = replace(kernels.fuse(hybrid_layers(Parts(kernels)), WIDTH), threads=threads)
    for x, context in steps():
        assert torch.equal(other(x.clone(), context), usual(x, context))


def test_recurrent_layers_need_their_metadata(kernels):
    x, context = next(steps())
    with pytest.raises(ValueError, match="`states`"):
        kernels.fuse(hybrid_layers(Parts(kernels)), WIDTH)(x, replace(context, states=None))


def test_layers_share_their_buffers(kernels):
    parts = Parts(kernels)
    one, three = chain(parts.attention(4, 2), parts.mlp(270)), equal_layers(parts)
    qkv_and_attended = (8 + 4) * HEAD_DIM
    assert [kernels.fuse(each, WIDTH).sizes.scratch_width for each in (one, three)] == [qkv_and_attended] * 2


def test_a_run_of_no_layers_changes_nothing(kernels):
    x, context = next(steps())
    assert torch.equal(kernels.fuse(chain(), WIDTH)(x.clone(), context), x)


def test_what_cannot_be_replayed_is_refused(kernels):
    parts = Parts(kernels)
    square, cache = parts.linear(WIDTH, WIDTH), kernels.new_cache(1, PAGE_SIZE, 1, 10, kernels.dtype)
    x, context = next(steps())
    shape = DeltaShape(1, 1, 8, 16, taps=4)
    rule = random_rule(shape, Inputs(kernels, kernels.dtype))
    states = kernels.new_state_cache(1, shape, 0)
    experts = random_experts(ExpertsShape(WIDTH, 1), Inputs(kernels, kernels.dtype), WIDTH, 8)
    refused = {
        "only the state metadata": lambda k, y, _: k.gated_delta(y, rule, states, context.states),
        "width 50, but is given 7": lambda k, y, _: k.sigmoid_gate(y, k.linear(y, parts.linear(7, WIDTH))),
        "width 50, but is given 8": lambda k, y, _: k.mix_experts(y, k.linear(y, parts.linear(8, WIDTH)), experts),
        "Kernels.argmax cannot be recorded": lambda k, y, _: k.argmax(y),
        "in place": lambda k, y, _: k.linear(y, square),
        "only the hidden states": lambda k, y, _: k.linear(x, square, residual=y),
        "width 7, but is given 50": lambda k, y, _: k.linear(y, parts.linear(WIDTH, 7)),
        "only the attention metadata": lambda k, y, _: k.attend(y, cache, context.attention),
        "only the rotation": lambda k, y, own: k.rotate_and_cache(y, context.rotation, cache, own.slot_mapping),
        "only the slot mapping": lambda k, y, _: k.rotate_and_cache(y, None, cache, context.slot_mapping),
        "the dtype float64": lambda k, y, _: k.linear(y, square, Norm(torch.ones(WIDTH).double(), None, 1.0), y),
    }
    for message, forward in refused.items():
        with pytest.raises(RecordingError, match=message):
            kernels.fuse(forward, WIDTH)
    for in_torch in lambda k, y, _: y * 2, lambda k, y, _: y.mul_(2), lambda k, y, _: torch.relu_(y):
        with pytest.raises((TypeError, AttributeError), match="Buffer"):
            kernels.fuse(in_torch, WIDTH)
