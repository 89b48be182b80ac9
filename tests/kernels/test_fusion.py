"""A recorded run of operations gives the very bits that its operations give one by one."""

import gc
from functools import partial

import pytest
import torch

from trifocal_kernels.cpu.backend import CpuKernels
from trifocal_kernels.cpu.recorder import RecordingError
from trifocal_kernels.operands import Activation, AttentionMetadata, ForwardContext, Norm, QkNorm, Rotation
from trifocal_kernels.quantization import quantize_int8

WIDTH, HEAD_DIM, PAGE_SIZE, PAGES = 50, 24, 32, 3  # PAGES for each sequence


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(torch.device("cpu"), torch.bfloat16)


class Parts:
    """Makes seeded parts of a model. Each is a function of (kernels, x, context)."""

    def __init__(self, kernels, int8=False):
        torch.manual_seed(0)
        self.kernels, self.int8, self.caches = kernels, int8, []

    def linear(self, outputs, inputs, activation=Activation.NONE):
        weight, scale = torch.randn(outputs, inputs) / inputs**0.5, None
        if self.int8:
            weight, scale = quantize_int8(weight, self.kernels.dtype)
        return self.kernels.pack(weight, torch.randn(outputs), activation, scale)

    def attention(self, heads, kv_heads, is_rotated=True, has_qk_norm=False):
        norm = Norm(torch.randn(WIDTH), None, 1e-6)
        to_qkv, output = self.linear((heads + 2 * kv_heads) * HEAD_DIM, WIDTH), self.linear(WIDTH, heads * HEAD_DIM)
        qk_norm = QkNorm(torch.randn(2, HEAD_DIM), 0.1) if has_qk_norm else None
        cache = self.kernels.new_cache(2 * PAGES, PAGE_SIZE, kv_heads, HEAD_DIM, self.kernels.dtype)
        self.caches += [cache.keys.zero_(), cache.values.zero_()]

        def forward(kernels, x, context):
            qkv = kernels.linear(x, to_qkv, norm)
            rotation = context.rotation if is_rotated else None
            kernels.rotate_and_cache(qkv, rotation, cache, context.slot_mapping, qk_norm)
            return kernels.linear(kernels.attend(qkv, cache, context.attention), output, residual=x)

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


def steps():
    """Two sequences go through prefill, a mixed step and a decode step."""
    generator, half, lengths = torch.Generator().manual_seed(1), HEAD_DIM // 2, torch.tensor([0, 0])
    page_table = torch.arange(2 * PAGES).view(2, PAGES).int()
    for counts in torch.tensor([[37, 5], [1, 60], [1, 1]]):
        firsts = lengths + page_table[:, 0] * PAGE_SIZE
        slots = torch.cat([first + torch.arange(count) for first, count in zip(firsts, counts, strict=True)]).int()
        lengths = lengths + counts
        positions = torch.randint(500, (3, len(slots)), generator=generator).int()
        rotation = Rotation(positions, torch.rand(half, generator=generator), torch.arange(half).int() % 3)
        starts = torch.tensor([0, counts[0], counts.sum()]).int()
        metadata = AttentionMetadata(starts, lengths.int(), page_table, int(counts.max()), causal=True)
        yield torch.randn(len(slots), WIDTH, generator=generator), ForwardContext(rotation, slots, metadata)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("model", [equal_layers, unequal_layers])
def test_a_recorded_run_equals_its_operations(kernels, model, int8):
    plain_parts = Parts(kernels, int8)
    plain = partial(model(plain_parts), kernels)
    fused_parts = Parts(kernels, int8)
    fused = kernels.fuse(model(fused_parts), WIDTH)
    gc.collect()  # only the program is left to keep the weights alive
    for x, context in steps():
        expected = plain(x.clone(), context)
        assert expected.isfinite().all() and not torch.equal(expected, x)
        assert torch.equal(fused(x, context), expected)
    assert all(map(torch.equal, fused_parts.caches, plain_parts.caches))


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
    refused = {
        "Kernels.activate cannot be recorded": lambda k, y, _: k.activate(y, Activation.GELU),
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
