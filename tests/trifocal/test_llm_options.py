"""What `LLM`'s arguments tell the shard."""

from unittest.mock import Mock, patch

import pytest

from trifocal import LLM
from trifocal.offline import llm
from trifocal.runtime.supervisor import warmup_call


def warmup_call_of(**arguments):
    with patch.object(llm, "BackgroundEngine") as engine:
        LLM(disable_grammar_support=True, speculate=0, **arguments).close()
    return warmup_call(engine.call_args.args[0], Mock(), on_cpu=True)


@pytest.mark.parametrize(
    ("name", "is_per_instance"), [("gpu_memory_utilization", True), ("cuda_memory_fraction", False)]
)
def test_vllms_share_of_a_gpu_is_one_instances_and_tgis_is_everybodys(name, is_per_instance):
    call = warmup_call_of(**{name: 0.4})
    assert (call.cuda_memory_fraction, call.fraction_is_per_instance) == (0.4, is_per_instance)


def test_two_names_of_one_option_must_not_disagree():
    with pytest.raises(ValueError, match="`gpu_memory_utilization` and `cuda_memory_fraction`"):
        warmup_call_of(gpu_memory_utilization=0.4, cuda_memory_fraction=0.9)
