"""Nothing compiles while serving."""

from functools import partial

import pytest
import triton

from tests.support.late_compiles import find_late_compiles
from tests.support.quantized_twins import write_quantized
from tests.support.quantizers import block_fp8
from tests.support.random_adapters import write_random_adapter
from trifocal_kernels.gpu import attention
from trifocal_kernels.gpu.experts import ExpertProducts
from trifocal_kernels.gpu.quantized import QuantizedProducts


def kernel_names(launches):
    return {launch.kernel.__name__ for launch in launches}


# Each compile takes about a second of the first start, so their number has a limit too.
@pytest.mark.parametrize(
    ("family", "quantize", "most_compiles"),
    [
        ("qwen2_5", "int8", 50),
        ("qwen3_5_moe", None, 50),
        pytest.param("qwen3_5_moe", "int4", 85, marks=pytest.mark.slow),
        pytest.param("qwen3", None, 50, marks=pytest.mark.slow),
        pytest.param("internvl", None, 50, marks=pytest.mark.slow),
        pytest.param("idefics", "int8", 50, marks=pytest.mark.slow),
    ],
)
def test_traffic_needs_only_what_the_warm_up_compiled(family, quantize, most_compiles, request, monkeypatch):
    warm, late = find_late_compiles(request.getfixturevalue(family), monkeypatch, quantize)
    assert late == []
    assert len(warm) <= most_compiles


@pytest.mark.slow
def test_adapters_over_a_quantized_checkpoint_need_only_what_the_warm_up_compiled(tmp_path, monkeypatch):
    base = tmp_path / "base"
    base.mkdir()
    write_quantized(base, "qwen3_moe", partial(block_fp8.quantize, block=(32, 32)))
    modules = {f"rank {rank}": write_random_adapter(tmp_path / str(rank), base / "oracle", rank) for rank in (3, 24)}
    warm, late = find_late_compiles(base, monkeypatch, lora_modules=modules)
    assert late == []
    assert kernel_names(warm) >= {"multiply_quantized", "shrink", "expand"}
    assert len(warm) <= 60


@pytest.mark.slow
def test_planted_late_compiles_are_found(qwen3_moe, monkeypatch):
    monkeypatch.setattr(QuantizedProducts, "compile", lambda self, layer: None)
    monkeypatch.setattr(ExpertProducts, "compile", lambda self, stack: None)
    monkeypatch.setattr(attention, "attend", triton.jit(attention.attend.fn))  # with no `do_not_specialize`
    _, late = find_late_compiles(qwen3_moe, monkeypatch, "int8")
    assert kernel_names(late) == {"multiply_quantized", "multiply_experts", "attend"}
