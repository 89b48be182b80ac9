"""What a user is told of a GPU that torch cannot use, or that lacks a dtype. The driver and the card are made up."""

import ctypes
import logging
import warnings
from types import SimpleNamespace

import pytest
import torch

from trifocal.runtime import launcher, processes
from trifocal_models.ranks import Ranks
from trifocal_router.errors import UnavailableError
from trifocal_router.options import Options
from trifocal_shard.startup.config import ShardConfig, StartError
from trifocal_shard.startup.device import select_device, select_dtype
from trifocal_shard.startup.gpus import find_gpus

CUDA = torch.device("cuda", 0)
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a torch that finds no GPU")


def install_driver(monkeypatch, version, cuda, status=0):
    def get_cuda(pointer):
        pointer._obj.value = cuda

    def get_version(buffer, size):
        buffer.value = version.encode()

    libraries = {
        "libcuda.so.1": SimpleNamespace(cuDriverGetVersion=get_cuda, cuInit=lambda flags: status),
        "libnvidia-ml.so.1": SimpleNamespace(nvmlInit_v2=int, nvmlShutdown=int, nvmlSystemGetDriverVersion=get_version),
    }
    monkeypatch.setattr(ctypes, "CDLL", libraries.get)


def install_torch(monkeypatch, cuda):
    def is_available():
        warnings.warn("CUDA initialization: Error 802:\nsystem not yet initialized", stacklevel=1)
        return False

    monkeypatch.setattr(torch, "__version__", "2.13.0")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)


def install_card(monkeypatch, name, capability):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)


@pytest.mark.parametrize(
    ("torch_cuda", "status", "said"),
    [
        ("13.0", 0, ["550.54.15 is too old", "CUDA up to 12.4", "2.13.0 is built for CUDA 13.0", "to 580 or later"]),
        (None, 0, ["2.13.0 is built without CUDA", "550.54.15 has CUDA 12.4", "install a torch that is built for"]),
        ("12.8", 802, ["cannot start CUDA with the NVIDIA driver 550.54.15", "Error 802: system not yet initialized"]),
        ("13.0", 100, ["shows no GPU", "CUDA_VISIBLE_DEVICES"]),
    ],
    ids=["an old driver", "a build for CPUs", "another fault", "hidden GPUs"],
)
def test_a_shard_names_the_cause_when_torch_finds_no_gpu(monkeypatch, torch_cuda, status, said):
    install_driver(monkeypatch, "550.54.15", 12040, status)
    install_torch(monkeypatch, torch_cuda)
    with pytest.raises(StartError) as refusal:
        select_device(ShardConfig(None, "cuda", "auto"))
    message = str(refusal.value)
    assert all(part in message for part in said) and "\n" not in message, message


def test_a_card_that_is_older_than_torchs_kernels_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    install_card(monkeypatch, "Tesla T4", (7, 5))
    assert find_gpus() == (2, "")
    install_card(monkeypatch, "Tesla V100", (7, 0))
    count, problem = find_gpus()
    assert count == 0 and "sm_75 and later, and the Tesla V100 is sm_70" in problem


@without_a_gpu
@pytest.mark.slow
def test_the_launcher_passes_the_cause_on(qwen, monkeypatch, caplog):
    """It asks a real child, which finds what this process finds."""
    problem = find_gpus().problem
    with pytest.raises(UnavailableError) as refusal:
        launcher.resolve(Options(str(qwen), device="cuda"))
    assert str(refusal.value) == f"--device cuda needs a GPU, but {problem}"

    monkeypatch.setattr(processes, "_has_nvidia_driver", lambda: True)
    options, _ = launcher.resolve(Options(str(qwen)))
    assert options.device == "cpu" and f"Running on the CPU, because {problem}" in caplog.messages


@pytest.mark.parametrize(
    ("flag", "stored", "capability", "chosen", "warning"),
    [
        ("auto", torch.bfloat16, (8, 0), torch.bfloat16, None),
        ("auto", torch.bfloat16, (7, 5), torch.float16, "so the model runs in float16"),
        ("auto", torch.float32, (7, 5), torch.float32, None),
        ("bfloat16", torch.float16, (7, 5), torch.bfloat16, "--dtype bfloat16 is emulated"),
        ("float16", torch.bfloat16, (7, 5), torch.float16, None),
    ],
)
def test_the_dtype_suits_the_card(monkeypatch, caplog, flag, stored, capability, chosen, warning):
    install_card(monkeypatch, "Tesla T4", capability)
    with caplog.at_level(logging.WARNING):
        assert select_dtype(ShardConfig(None, "cuda", flag), stored, CUDA) == chosen
    assert len(caplog.messages) == bool(warning)
    assert all("Tesla T4 (sm_75)" in message and warning in message for message in caplog.messages)


def test_all_ranks_take_the_dtype_of_the_oldest_card(monkeypatch):
    install_card(monkeypatch, "H100", (9, 0))
    monkeypatch.setattr(Ranks, "all_reduce_min", lambda ranks, value, device: min(value, 75))
    assert select_dtype(ShardConfig(None, "cuda", "auto", Ranks(0, 2)), torch.bfloat16, CUDA) == torch.float16
