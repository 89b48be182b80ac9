"""Copies between host and device, neither of which blocks the host."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Start a copy to the device. A GPU reads pinned memory by itself, which torch keeps until the copy is done."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Start a copy to the host. The function returned waits for that copy alone, not for work queued after it."""
    if tensor.device.type != "cuda":
        return lambda: tensor
    host = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.Event()
    copied.record()

    def wait() -> Tensor:
        copied.synchronize()
        return host

    return wait
