"""Nothing compiles while serving."""

import pytest
import triton

from tests.support.late_compiles import find_late_compiles
from trifocal_kernels.gpu import attention
from trifocal_kernels.gpu.experts import ExpertProducts
from trifocal_kernels.gpu.int8 import Int8Products


def kernel_names(launches):
    return {launch.kernel.__name__ for launch in launches}


@pytest.mark.parametrize(
    ("family", "int8"),
    [
        ("qwen2_5", True),
        ("qwen3_5_moe", False),
        pytest.param("qwen3_5_moe", True, marks=pytest.mark.slow),
        pytest.param("qwen3", False, marks=pytest.mark.slow),
        pytest.param("internvl", False, marks=pytest.mark.slow),
        pytest.param("idefics", True, marks=pytest.mark.slow),
    ],
)
def test_traffic_needs_only_what_the_warm_up_compiled(family, int8, request, monkeypatch):
    warm, late = find_late_compiles(request.getfixturevalue(family), monkeypatch, int8)
    assert late == []
    # Each takes about a second of the first start. With experts, int8 has many more kinds of layer.
    assert len(warm) <= (75 if int8 and "moe" in family else 50)


@pytest.mark.slow
def test_planted_late_compiles_are_found(qwen3_moe, monkeypatch):
    monkeypatch.setattr(Int8Products, "compile", lambda self, layer: None)
    monkeypatch.setattr(ExpertProducts, "compile", lambda self, stack: None)
    monkeypatch.setattr(attention, "attend", triton.jit(attention.attend.fn))  # with no `do_not_specialize`
    _, late = find_late_compiles(qwen3_moe, monkeypatch, int8=True)
    assert kernel_names(late) == {"multiply_int8", "multiply_experts", "attend"}
