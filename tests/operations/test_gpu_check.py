"""The GPU check: one failure hides no other result, and what the benchmark counts is right."""

import json
import sys

import psutil
import pytest
import torch

from bench.gpu_clients import new_photo, new_text
from bench.gpu_model import QWEN3_VL_8B, write_all_but_weights
from bench.gpu_parts import FULL
from bench.gpu_profile import read_spans, shares_of
from tests.support.isolation import run_isolated
from tests.support.prompts import build_prompt
from tests.support.servers import has_ended
from trifocal_kernels.reference import Kernels
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import ModelConfig
from trifocal_router.intake.prompt import PromptBuilder

HANG_WITH_A_CHILD = """
import subprocess, time
print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
time.sleep(600)
"""


def test_a_crash_and_a_hang_leave_the_next_check_its_turn():
    sources = {"crash": "import os; os.kill(os.getpid(), 9)", "hang": HANG_WITH_A_CHILD, "fail": "1 / 0", "pass": ""}
    commands = {name: [sys.executable, "-S", "-c", source] for name, source in sources.items()}
    crashed, hung, failed, passed = run_isolated(commands, seconds=6)

    assert crashed.failure == "killed by SIGKILL"
    assert failed.failure == "exit status 1" and "ZeroDivisionError" in failed.output
    assert passed.failure == ""
    assert hung.failure.startswith("stopped after") and "line 4 in <module>" in hung.output
    child = int(hung.output.split()[0])
    assert not psutil.pid_exists(child) or has_ended(psutil.Process(child))


@pytest.mark.slow
def test_the_benchmarks_model_has_the_real_size_and_its_counts_are_the_servers(tmp_path):
    """CI runs only the toy. Here the full size loads on the meta device, which needs no weights."""
    counted = QWEN3_VL_8B
    files = write_all_but_weights(tmp_path, counted)
    assert sum(shape.numel() for shapes in files.values() for shape in shapes.values()) // 10**7 == 876
    checkpoint = Checkpoint(tmp_path)
    model = ModelConfig(checkpoint).load(Kernels(torch.device("meta"), torch.bfloat16))
    decoder = model.decoder

    builder = PromptBuilder(checkpoint)
    assert builder.tokenizer.control_ids["<|endoftext|>"] == 151_643
    assert len(build_prompt(builder, new_text(FULL.context_tokens))) == FULL.context_tokens
    for size, resized in (FULL.photo, (1088, 1920)), (FULL.large_photo, (3008, 4032)):
        ((_, image),) = build_prompt(builder, new_photo(size), max_tokens=16_384).images
        assert image.pixels.shape == (1, *resized, 3)
        assert counted.tower_flops(*resized) == model.tower.flops(image.pixels.shape)

    keys = 1 + 2 + 3
    assert (
        counted.prompt_flops(3)
        == 3 * decoder.flops_per_token + keys * decoder.flops_per_key + decoder.flops_per_logit_row
    )
    read_weights = decoder.weight_bytes - decoder.embeddings.weight_bytes
    assert counted.decode_bytes(3, keys) == 3 * read_weights + keys * decoder.cache_bytes_per_token


def test_a_profile_counts_each_moment_of_the_device_once(tmp_path):
    spans = [
        ("cuda_runtime", "launch", 0, 500),  # on the host
        ("kernel", "product", 100, 30),
        ("gpu_memcpy", "copy", 110, 5),
        ("kernel", "attend", 120, 20),
        ("kernel", "product", 180, 20),
    ]
    events = [dict(zip(["cat", "name", "ts", "dur"], span, strict=True)) for span in spans]
    trace = tmp_path / "trace.json"
    trace.write_text(json.dumps({"traceEvents": [{"name": "process_name"}, *events]}))
    shares = shares_of(read_spans(trace, "cuda"))
    assert shares.idle == pytest.approx(0.4)
    assert shares.by_kernel == pytest.approx({"product": 0.5, "attend": 0.1})
