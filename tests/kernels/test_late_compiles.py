"""Nothing compiles while serving."""

import pytest
import triton

from tests.support.late_compiles import find_late_compiles
from trifocal_kernels.gpu import attention
from trifocal_kernels.gpu.int8 import Int8Products


def kernel_names(launches):
    return {launch.kernel.__name__ for launch in launches}


@pytest.mark.parametrize(
    ("family", "int8"),
    [
        ("qwen2_5", True),
        pytest.param("qwen3", False, marks=pytest.mark.slow),
        pytest.param("internvl", False, marks=pytest.mark.slow),
        pytest.param("idefics", True, marks=pytest.mark.slow),
    ],
)
def test_traffic_needs_only_what_the_warm_up_compiled(family, int8, request, monkeypatch):
    warm, late = find_late_compiles(request.getfixturevalue(family), monkeypatch, int8)
    assert late == []
    assert len(warm) <= 50  # each takes about a second of the first start


@pytest.mark.slow
def test_planted_late_compiles_are_found(qwen, monkeypatch):
    monkeypatch.setattr(Int8Products, "compile", lambda self, layer: None)
    monkeypatch.setattr(attention, "attend", triton.jit(attention.attend.fn))  # with no `do_not_specialize`
    _, late = find_late_compiles(qwen, monkeypatch, int8=True)
    assert kernel_names(late) == {"multiply_int8", "attend"}
