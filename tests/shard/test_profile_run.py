import pytest
import torch

from trifocal_kernels.reference import Kernels
from trifocal_kernels.select import tuned_kernels
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import ModelConfig
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.execution.model_runner import LOGITS_ROWS
from trifocal_shard.startup.cache_size import GpuMemory, count_pages
from trifocal_shard.startup.config import ShardConfig, StartError

GIB = 1 << 30


def test_a_gpus_cache_gets_what_the_largest_step_leaves(qwen, monkeypatch):
    """The step really runs, on the CPU. Only the GPU's answers about its memory are made up."""
    model = ModelConfig(Checkpoint(qwen)).load(kernels := tuned_kernels(torch.device("cpu"), torch.bfloat16))
    shapes, linear = set(), kernels.linear

    def noting(x, layer, *args, **keywords):
        shapes.add((len(x), id(layer)))
        return linear(x, layer, *args, **keywords)

    monkeypatch.setattr(kernels, "linear", noting)
    monkeypatch.setattr(type(kernels), "fuse", Kernels.fuse)  # operation by operation, as on a GPU
    memory = {"mem_get_info": (7 * GIB, 10 * GIB), "max_memory_reserved": 5 * GIB, "memory_reserved": 3 * GIB}
    for name, answer in (memory | {"reset_peak_memory_stats": None}).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)

    def pages(fraction, **more):
        call = pb.WarmupCall(
            max_batch_prefill_tokens=300, largest_image_shape=[5, 140, 224, 3], cuda_memory_fraction=fraction, **more
        )
        return count_pages(model, call, 4096, ShardConfig(Checkpoint(qwen), "cuda", "auto"))

    page_bytes = 32 * (model.decoder.cache_bytes_per_token + 96 * 4)
    assert pages(1.0) == int(4.5 * GIB) // page_bytes
    assert pages(0.75) == 2 * GIB // page_bytes
    with pytest.raises(StartError, match="does not fit in memory"):
        pages(0.5)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (7 * GIB, 20 * GIB))  # another program holds 10 GiB
    assert pages(0.375, fraction_is_per_instance=True) == 2 * GIB // page_bytes
    largest = (
        (300, model.decoder.layers[0].mlp.gate_up),
        (LOGITS_ROWS, model.decoder.head),
        (800, model.tower.blocks[0].up),
    )
    assert {(rows, id(layer)) for rows, layer in largest} <= shapes


@pytest.mark.parametrize(
    ("others", "fraction", "of_device", "of_instance"),
    [(0, 0.5, 30, 30), (8, 0.5, 22, 30), (40, 0.5, -10, 30), (60, 0.5, -30, 10), (8, 1.0, 62, 62)],
)
def test_other_programs_count_against_a_devices_share_and_not_an_instances(others, fraction, of_device, of_instance):
    memory = GpuMemory(total=80, free=70 - others, own=10)
    assert memory.left_within(fraction, is_per_instance=False) == of_device
    assert memory.left_within(fraction, is_per_instance=True) == of_instance
