"""The host's side of attention on a GPU: what it launches and allocates, and the tower's use of torch's kernels."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from tests.support.launches import META
from tests.support.varlen_attention import varlen_attention_on_the_cpu
from trifocal_kernels.gpu.attention_plan import Run
from trifocal_kernels.gpu.backend import TritonKernels
from trifocal_kernels.gpu.card import H100, Card
from trifocal_kernels.operands import AttentionMetadata
from trifocal_kernels.patch_attention import PatchSequences
from trifocal_kernels.reference import Kernels
from trifocal_models.layers.decoder import ForwardBatch
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import ModelConfig

CPU = torch.device("cpu")
T4 = Card(capability=75, multiprocessors=40)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=20), st.integers(1, 8))
def test_the_host_never_counts_too_few_tiles_and_at_most_one_too_many_a_chunk(query_counts, group):
    run = Run(range(len(query_counts)), sum(query_counts), max(query_counts), group, 128, 512)
    tiles = sum(-(-count * group // 128) for count in query_counts)
    assert tiles <= run.max_tiles < tiles + len(query_counts)


def test_a_forward_pass_plans_once_and_the_next_on_the_same_buffers_plans_again(qwen, monkeypatch):
    """A graph's inputs are static, and it is captured in the second pass."""
    launched = []
    monkeypatch.setattr(JITFunction, "run", lambda kernel, *args, **keywords: launched.append(kernel.__name__))

    def integers(*shape):
        return torch.empty(shape, dtype=torch.int32, device=META)

    decoder = ModelConfig(Checkpoint(qwen)).load(TritonKernels(META, torch.bfloat16)).decoder
    metadata = AttentionMetadata(integers(9), integers(8), integers(8, 100), max_queries=1, causal=True, decode_count=8)
    batch = ForwardBatch(integers(8), integers(3, 8), integers(8), metadata, integers(0), None)
    cache = decoder.new_cache(9, 32)
    for _ in range(2):
        launched.clear()
        decoder.forward(batch, cache)
        assert launched.count("plan_attention") == 1 < launched.count("attend") == len(decoder.layers)


def attend_in_ranges(kernels, qkv, lengths, pauses, heads):
    sequences = PatchSequences(lengths)
    attention = kernels.new_patch_attention([sequences], heads, qkv.shape[1] // (3 * heads), 128)
    ranges = [slice(start, stop) for start, stop in pairwise([0, *pauses, len(qkv)])]
    for rows in ranges:
        attention.store(qkv[rows], None, sequences, rows)
    return torch.cat([attention.attend(qkv, sequences, rows) for rows in ranges])


@pytest.mark.parametrize("pauses", [[], [64], [1, 63, 65, 150, 176]], ids=str)
@pytest.mark.parametrize("head_dim", [72, 20])
@pytest.mark.parametrize(
    ("card", "dtype", "operator"),
    [
        (H100, torch.float16, "flash"),
        (H100, torch.float32, "memory-efficient"),
        (T4, torch.float16, "memory-efficient"),
    ],
)
def test_the_towers_ranges_take_one_launch_each_and_see_only_their_sequences(card, dtype, operator, head_dim, pauses):
    lengths = [64, 1, 100, 4, 8]
    qkv = torch.randn(sum(lengths), 3 * 2 * head_dim, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = attend_in_ranges(Kernels(CPU, torch.float32), qkv.float(), lengths, [], heads=2)
    with varlen_attention_on_the_cpu() as calls:
        actual = attend_in_ranges(TritonKernels(CPU, dtype, card), qkv, lengths, pauses, heads=2)
    assert calls == [operator] * (len(pauses) + 1)
    torch.testing.assert_close(actual.float(), expected, atol=max(1e-5, torch.finfo(dtype).eps), rtol=0)


@pytest.mark.parametrize(("card", "dtype"), [(H100, torch.bfloat16), (H100, torch.float32), (T4, torch.float16)])
def test_the_tower_of_a_large_photo_allocates_little_but_its_result(card, dtype):
    patches, heads, head_dim = 48_000, 16, 72
    qkv = torch.empty(patches, 3 * heads * head_dim, dtype=dtype, device=META)
    sequences = PatchSequences([patches])
    attention = TritonKernels(META, dtype, card).new_patch_attention([sequences], heads, head_dim, 128)
    allocated = []

    class NoteAllocations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if not operation.is_view:
                allocated.extend(leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            return result

    with NoteAllocations():
        out = attention.attend(qkv, sequences, slice(100, 18_100))
    assert out.shape == (18_000, heads * head_dim)
    assert out.nbytes <= sum(allocated) < 1.05 * out.nbytes
