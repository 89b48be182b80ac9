"""Copies between host and device, and notes of the time, that wait for neither."""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """A GPU copies from pinned memory by itself, and torch keeps that memory until the copy is done."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Start a copy to the host. The function returned waits for that copy alone, not for work queued after it."""
    if tensor.device.type != "cuda":
        return lambda: tensor
    host, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def wait() -> Tensor:
        copied.synchronize()
        return host

    return wait


def mark(device: torch.device) -> Callable[[], float]:
    """Note when the device gets this far. The function returned waits for it, and says how many seconds ago it was."""
    if device.type != "cuda":
        then = time.perf_counter()
        return lambda: time.perf_counter() - then
    reached, now = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    reached.record()

    def ago() -> float:
        now.record()
        now.synchronize()
        return reached.elapsed_time(now) / 1000

    return ago
