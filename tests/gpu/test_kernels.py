"""Each kernel beside the reference, at real models' head sizes."""

import pytest
import torch

from trifocal_kernels.check import AttentionShape, compare_with_reference
from trifocal_kernels.select import tuned_kernels

SHAPES = [
    AttentionShape(9, 3, 64, 32, causal=True),  # SmolVLM-256M
    AttentionShape(12, 12, 64, 128, causal=False),
    AttentionShape(12, 2, 128, 32, causal=True),  # Qwen2-VL-2B
    AttentionShape(28, 4, 128, 32, causal=True),  # Qwen2-VL-7B
    AttentionShape(16, 16, 80, 128, causal=False),
    AttentionShape(32, 8, 128, 32, causal=True, is_normed=True),  # Qwen3-VL-4B
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_kernels_match_the_reference(device, dtype):
    results = list(compare_with_reference(tuned_kernels(torch.device(device), dtype), SHAPES))
    assert [result for result in results if not result.passed] == []
