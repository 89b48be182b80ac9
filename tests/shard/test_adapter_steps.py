"""What adapters add to a shard's steps and to its profile run. The answers are in tests/end_to_end."""

from unittest.mock import patch

import pytest
import torch

from tests.support.adapters import adapted, add_adapter
from tests.support.live_bytes import LiveBytes
from tests.support.oracle import Oracle
from trifocal_kernels.reference import Kernels
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import ModelConfig
from trifocal_models.ranks import ONE_RANK
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.core import EngineCore
from trifocal_shard.execution.model_runner import ModelRunner
from trifocal_shard.startup.peak_memory import Load, measure_peak
from trifocal_shard.startup.profile_run import made_up_request, prefill_call, scratch_config

PAGES = 8


def load(folder, **lora_modules):
    return ModelConfig(Checkpoint(folder, lora_modules=lora_modules)).load(Kernels(torch.device("cpu"), torch.float32))


@pytest.mark.parametrize("has_graphs", [False, True])
def test_only_steps_with_a_row_that_needs_them_run_the_adapters(qwen, has_graphs):
    model = load(qwen, **adapted(qwen).folders)
    runner = ModelRunner(model.decoder, PAGES)
    if has_graphs:
        runner.capture_graphs(1)
    core = EngineCore(runner, DataParallelEncoder(model.tower, ONE_RANK), PAGES, scratch_config(8))
    asked = [(4, None), (2, 1), (3, 2)]  # the tokens of each answer, and its adapter. The last changes only the tower.
    requests = [made_up_request(number, 2, pb.Sampling(), *each) for number, each in enumerate(asked)]
    with patch.object(model.decoder, "forward", wraps=model.decoder.forward) as forward:
        list(core.prefill(prefill_call(requests, 1)))
        list(core.decode(pb.DecodeCall(batch_id=1, steps=9)))
    steps = [call.args[0].adapters for call in forward.call_args_list]
    padding = [-1] * has_graphs
    assert [step.tolist() for step in steps[:2]] == [[-1, -1, 1, 1, 2, 2], [-1, 1, 2, *padding]]
    assert steps[2:] == [None, None]


@pytest.mark.parametrize("layer", ["language_model.layers.2.mlp.down_proj", "visual.blocks.0.attn.proj"])
def test_the_profile_run_counts_an_adapter_on_a_layer_that_it_would_leave_out(layer, twins, tmp_path, monkeypatch):
    """At this rank, what the adapter takes of a step is more than all else."""
    folder = twins.write_qwen2_vl(tmp_path, num_hidden_layers=4)
    adapter = add_adapter(Oracle(folder), tmp_path / "adapter", lambda name: name.endswith(layer), r=8192)
    rows = 64  # of tokens, and of patches
    busiest = Load(2, rows, [(1, 112, 112, 3)], max_request_tokens=128, image_room_tokens=16, logits_rows=2)
    models = [load(folder), load(folder, wide=adapter)]
    with torch.inference_mode(), LiveBytes("cpu") as live:
        live.stand_in_for_a_gpu(monkeypatch, 1 << 30)
        plain, with_adapter = (measure_peak(model, busiest) for model in models)
    assert with_adapter - plain > rows * 8192 * 4 / 2
