"""Copies between host and device, and timestamps on the device, none of which blocks the host."""

import time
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


def record_event(device: torch.device) -> Callable[[], float]:
    """Note when the device gets this far. The function returned waits for it, and says how many seconds ago it was."""
    if device.type != "cuda":
        then = time.perf_counter()
        return lambda: time.perf_counter() - then
    reached = torch.cuda.Event(enable_timing=True)
    now = torch.cuda.Event(enable_timing=True)
    reached.record()

    def seconds_ago() -> float:
        now.record()
        now.synchronize()
        return reached.elapsed_time(now) / 1000

    return seconds_ago
