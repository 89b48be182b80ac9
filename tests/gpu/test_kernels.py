"""Each kernel beside the reference, at real models' head sizes."""

import traceback

import pytest
import torch

from trifocal_kernels.check import AttentionShape, cases, compare
from trifocal_kernels.select import tuned_kernels

SHAPES = [
    AttentionShape(9, 3, 64, 32, causal=True),  # SmolVLM-256M
    AttentionShape(12, 12, 64, 128, causal=False),
    AttentionShape(12, 2, 128, 32, causal=True),  # Qwen2-VL-2B
    AttentionShape(28, 4, 128, 32, causal=True),  # Qwen2-VL-7B
    AttentionShape(16, 16, 80, 128, causal=False),
    AttentionShape(32, 8, 128, 32, causal=True, is_normed=True),  # Qwen3-VL-4B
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
