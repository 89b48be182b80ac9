"""The processor that the figures are taken on."""

import llvmlite.binding as llvm
import torch

from trifocal_telemetry.cores import usable_cores

_BFLOAT16_FEATURES = "avx512bf16", "amx-bf16", "bf16"  # the last is Arm's


def best_dtype() -> str:
    """Return the dtype in which a peer is fastest. Without its own instructions, bfloat16 is emulated, and slow."""
    features = llvm.get_host_cpu_features()
    return "bfloat16" if any(features.get(name) for name in _BFLOAT16_FEATURES) else "float32"


def describe() -> str:
    """Return the processor's name, with LLVM's for its generation, which a virtual machine may leave out."""
    name = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    return f"{name} ({llvm.get_host_cpu_name()}), {usable_cores()} cores"
