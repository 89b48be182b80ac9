"""A GPU's warm-up. The work really runs, on the CPU; only the GPU's answers about its memory are made up."""

import re
from types import SimpleNamespace

import pytest
import torch

from tests.support.live_bytes import LiveBytes
from tests.support.random_adapters import write_random_adapter
from tests.support.twins import TWINS
from trifocal.runtime.supervisor import warmup_call
from trifocal_kernels.reference import Kernels
from trifocal_kernels.select import tuned_kernels
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import ModelConfig
from trifocal_models.ranks import Ranks
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.options import Options
from trifocal_shard.core import EngineCore
from trifocal_shard.execution.model_runner import ModelRunner
from trifocal_shard.startup import cache_size, warmup
from trifocal_shard.startup.config import ShardConfig, StartError
from trifocal_shard.startup.fit import GpuMemory

MIB = 1 << 20
GIB = 1 << 30
CPU = torch.device("cpu")


@pytest.fixture
def start(monkeypatch):
    """A function that warms a shard up on a card with so many bytes, which it finds as empty after every step."""
    monkeypatch.setattr(warmup, "select_device", lambda config: CPU)
    monkeypatch.setattr(warmup, "select_kernels", lambda device, dtype, *_: tuned_kernels(device, dtype))

    def start(folder, total, taken=0, lora_modules=None, **changes):
        LiveBytes().stand_in_for_a_gpu(monkeypatch, total, taken)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(total_memory=total))
        small = {"max_batch_rows": 4, "max_batch_prefill_tokens": 64, "max_video_tokens": 64, "max_total_tokens": 96}
        options = Options(**small | {"enforce_eager": True, "cuda_memory_fraction": 1.0} | changes)
        checkpoint = Checkpoint(folder, lora_modules=lora_modules or {})
        call = warmup_call(options, PromptBuilder(checkpoint, options), on_cpu=False)
        with torch.inference_mode():
            return warmup.warm_up(ShardConfig(checkpoint, "cuda", "auto"), call)

    return start


@pytest.fixture
def peak_of_100_mib(monkeypatch):
    monkeypatch.setattr(cache_size, "measure_peak", lambda *args: 100 * MIB)


@pytest.mark.parametrize("family", TWINS)
def test_the_profile_run_samples_every_row_and_leaves_nothing_behind(start, family, request, monkeypatch):
    replies = []

    def prefill(core, call, usual=EngineCore.prefill):
        replies.extend(usual(core, call))
        yield replies[-1]

    monkeypatch.setattr(EngineCore, "prefill", prefill)
    monkeypatch.setattr(cache_size, "image_room_tokens", lambda gpu_bytes: 300)
    core, info = start(request.getfixturevalue(family), 160 * MIB)
    samples = 4 + 4 * 32  # of the rows and their drafts
    assert [len(reply.tokens) for reply in replies] == [samples - 1, samples, samples, 1, 1]
    assert core.health().free_pages == info.pages and info.overlap_scheduling
    assert core._prefill_planner.image_room.tokens == 300


def test_the_caches_get_what_the_peak_leaves(start, qwen, peak_of_100_mib):
    def kv_cache_mib(total, **changes):
        _, info = start(qwen, total * MIB, **changes)
        return round((info.pages + 1) * info.page_size * 2 * 2 * 2 * 24 * 2 / MIB)

    assert kv_cache_mib(250) == 250 - 110 - 128
    assert kv_cache_mib(250, image_cache_mb=130) == 250 - 110 - 130
    assert kv_cache_mib(125, image_cache_mb=0) == 125 - 110
    assert kv_cache_mib(500, cuda_memory_fraction=0.5) == 250 - 110 - 128
    assert kv_cache_mib(500, taken=200 * MIB, cuda_memory_fraction=0.5, cuda_memory_scope="instance") == 250 - 110 - 128


def refusal_of(start, *arguments, **changes):
    with pytest.raises(StartError, match="does not fit in memory") as refusal:
        start(*arguments, **changes)
    assert "\n" not in str(refusal.value)
    return str(refusal.value)


def test_weights_that_do_not_fit_are_refused_before_they_are_read(start, qwen, monkeypatch):
    monkeypatch.setattr(ModelConfig, "weight_bytes", lambda config, dtype: 16 * GIB)
    monkeypatch.setattr(ModelConfig, "load", None)
    assert refusal_of(start, qwen, 24 * GIB, taken=6 * GIB, cuda_memory_fraction=0.75) == (
        "the model does not fit in memory: it needs 16.0 GiB for its weights alone, and the GPU has 24.0 GiB, of which "
        "it may use 12.0 GiB; split it over more GPUs with --num-shard 2 or more; or use --quantize int8; or raise "
        "--cuda-memory-fraction from 0.75; or free some of the 6.0 GiB that other programs and the driver hold"
    )
    assert not re.search("int8|fraction|other programs", refusal_of(start, qwen, 8 * GIB, quantize="int8"))


def test_adapters_count_among_the_weights_that_must_fit(start, qwen, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelConfig, "load", lambda *args: 1 / 0)
    adapter = write_random_adapter(tmp_path / "adapter", qwen, rank=64)
    config = ModelConfig(Checkpoint(qwen, lora_modules={"one": adapter}))
    adapter_bytes = config.adapter_bytes(torch.bfloat16)
    assert adapter_bytes == pytest.approx((adapter / "adapter_model.safetensors").stat().st_size, rel=0.02)
    room = config.weight_bytes(config.stored_dtype) + config.adapter_bytes(config.stored_dtype)
    with pytest.raises(ZeroDivisionError):
        start(qwen, room, lora_modules={"one": adapter})
    refusal = refusal_of(start, qwen, room, lora_modules={"one": adapter, "two": adapter})
    assert "for its weights alone" in refusal and "give fewer --lora-modules" in refusal


def test_a_peak_that_leaves_no_cache_is_refused(start, qwen, monkeypatch):
    monkeypatch.setattr(cache_size, "measure_peak", lambda *args: 10 * GIB)
    message = refusal_of(start, qwen, 8 * GIB, max_total_tokens=None)
    assert all(part in message for part in ["needs 11.1 GiB", "with 2048 tokens", "has 8.0 GiB", "--max-pixels"])


def fail_as_a_capture_does():
    try:
        raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")
    finally:
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")


def fail_as_cublas_does():
    raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")


@pytest.mark.parametrize(
    ("owner", "name", "fail", "said"),
    [
        (ModelConfig, "load", lambda: torch.empty(1 << 60, dtype=torch.uint8), "loading the weights; split"),
        (cache_size, "measure_peak", fail_as_cublas_does, "largest step and images; lower --max-pixels"),
        (warmup, "ModelRunner", fail_as_cublas_does, "making the KV cache; set --max-batch-total-tokens below 96"),
        (ModelRunner, "capture_graphs", fail_as_a_capture_does, "capturing CUDA graphs; .* --enforce-eager"),
        (warmup, "time_steps", fail_as_a_capture_does, "timing its first steps"),
    ],
    ids=["weights", "profile run", "cache", "graphs", "timing"],
)
def test_running_out_of_memory_anywhere_is_explained(
    start, qwen, peak_of_100_mib, monkeypatch, owner, name, fail, said
):
    monkeypatch.setattr(owner, name, lambda *args: fail())
    message = refusal_of(start, qwen, 8 * GIB, enforce_eager=False, max_batch_total_tokens=96)
    assert re.search(f"needs more than .* the GPU has 8.0 GiB and ran out while .*{said}", message), message


def test_another_error_is_not_taken_for_a_lack_of_memory(start, qwen, monkeypatch):
    monkeypatch.setattr(ModelConfig, "load", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        start(qwen, 8 * GIB)


@pytest.mark.parametrize(("ranks", "quantize"), [(1, None), (2, "int8")])
@pytest.mark.parametrize("family", TWINS)
def test_the_weights_size_is_known_from_the_files_headers(family, ranks, quantize, request):
    config = ModelConfig(Checkpoint(request.getfixturevalue(family)), Ranks(0, ranks), quantize)
    with LiveBytes() as live:
        model = config.load(Kernels(torch.device("meta"), torch.float32))
    assert model and 0.9 * live.now < config.weight_bytes(torch.float32) <= live.now


@pytest.mark.parametrize(
    ("others", "fraction", "of_device", "of_instance"),
    [(0, 0.5, 30, 30), (8, 0.5, 22, 30), (40, 0.5, -10, 30), (60, 0.5, -30, 10), (8, 1.0, 62, 62)],
)
def test_other_programs_count_against_a_devices_share_and_not_an_instances(others, fraction, of_device, of_instance):
    memory = GpuMemory(total=80, free=70 - others, own=10)
    assert memory.left_within(fraction, is_per_instance=False) == of_device
    assert memory.left_within(fraction, is_per_instance=True) == of_instance
