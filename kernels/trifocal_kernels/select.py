"""Chooses the backend for a device, and trusts it only after it has matched the reference there."""

import logging

import torch

from trifocal_kernels.check import LayerShape, compare_with_reference
from trifocal_kernels.reference import Kernels

logger = logging.getLogger(__name__)


def tuned_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    """Return the device's own backend, unchecked."""
    # Each compiler takes a while to import, and may be missing where the other is wanted.
    if device.type == "cpu":
        from trifocal_kernels.cpu.backend import CpuKernels

        return CpuKernels(device, dtype)
    from trifocal_kernels.gpu.backend import TritonKernels

    return TritonKernels(device, dtype)


def select_kernels(device: torch.device, dtype: torch.dtype, shapes: list[LayerShape]) -> Kernels:
    """Compile and check the tuned kernels. This comes before loading, because a backend packs its own weights."""
    try:
        kernels = tuned_kernels(device, dtype)
        wrong = [result for result in compare_with_reference(kernels, shapes) if not result.passed]
        if not wrong:
            return kernels
        problem = "; ".join(f"{result.kernel} is off by {result.error:.2g}" for result in wrong)
    except Exception as error:  # a compiler can fail in any way
        problem = f"{type(error).__name__}: {error}"
    logger.error("THE TUNED KERNELS FAILED THEIR CHECK, so the much slower torch reference will run: %s", problem)
    return Kernels(device, dtype)
