"""Each kernel beside the reference, at real models' head sizes."""

import traceback
from itertools import accumulate

import pytest
import torch

from trifocal_kernels.check import AttentionShape, cases, compare
from trifocal_kernels.operands import AttentionMetadata
from trifocal_kernels.reference import Kernels
from trifocal_kernels.select import tuned_kernels

SHAPES = [
    AttentionShape(9, 3, 64, 32, causal=True),  # SmolVLM-256M
    AttentionShape(12, 12, 64, 128, causal=False),
    AttentionShape(12, 2, 128, 32, causal=True),  # Qwen2-VL-2B
    AttentionShape(28, 4, 128, 32, causal=True),  # Qwen2-VL-7B
    AttentionShape(16, 16, 80, 128, causal=False),
    AttentionShape(32, 8, 128, 32, causal=True, is_normed=True),  # Qwen3-VL-4B
    AttentionShape(16, 16, 72, 128, causal=False),  # Qwen3-VL-8B
]


def group_of(case):
    """Groups are separate tests, so that a kernel which breaks the CUDA context spoils only its own."""
    if "attention" in case.name:
        return "attention"
    return "int8" if "int8" in case.name else "other"


@pytest.mark.parametrize("group", ["attention", "other", "int8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_kernels_match_the_reference(device, dtype, group):
    kernels = tuned_kernels(torch.device(device), dtype)
    chosen = [case for case in cases(kernels, SHAPES) if group_of(case) == group]
    failures = []
    for case in chosen:
        print(case.name)  # so that the output of a crash or a hang names it
        try:
            comparison = compare(kernels, case)
        except Exception as error:  # a compiler can fail in any way, and the other cases still tell something
            traceback.print_exc()
            failures.append(f"{case.name} raised {type(error).__name__}")
            continue
        if not comparison.passed:
            failures.append(f"{case.name} is off by {comparison.error:.2g}, more than {comparison.tolerance:.2g}")
    assert chosen and not failures, "\n".join(failures)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_long_rows_in_a_large_mixed_step_match_the_reference(device, dtype):
    """A GPU splits the long row and the short chunk, and plans the rows in two blocks. Each query is judged alone."""
    heads, kv_heads, head_dim, page_size, stored_tokens = 7, 1, 128, 32, 16384
    sequences = [(1, 1 + index) for index in range(299)] + [(1, stored_tokens), (200, 200), (9, 9000)]
    query_counts, key_counts = zip(*sequences, strict=True)
    generator = torch.Generator().manual_seed(0)
    width = (heads + 2 * kv_heads) * head_dim
    stored = torch.randn(stored_tokens, width, generator=generator).to(dtype)
    queries = (3 * torch.randn(sum(query_counts), width, generator=generator)).to(dtype)  # so that a few keys count
    pages = stored_tokens // page_size
    page_table = torch.stack([torch.randperm(pages, generator=generator) for _ in sequences])

    def integers(values):
        return torch.as_tensor(values).to(device, torch.int32)

    def attend(kernels):
        cache = kernels.new_cache(pages, page_size, kv_heads, head_dim, dtype)
        slots = integers(torch.arange(stored_tokens))
        kernels.rotate_and_cache(stored.to(device, kernels.activation_dtype), None, cache, slots)
        starts = integers([0, *accumulate(query_counts)])
        metadata = AttentionMetadata(starts, integers(key_counts), integers(page_table), 200, True, decode_count=300)
        return kernels.attend(queries.to(device, kernels.activation_dtype), cache, metadata).float()

    actual = attend(tuned_kernels(torch.device(device), dtype))
    expected = attend(Kernels(torch.device(device), torch.float32))
    errors = (actual - expected).abs().amax(1) / expected.abs().amax(1)
    assert errors.max() <= 3 * torch.finfo(dtype).eps
