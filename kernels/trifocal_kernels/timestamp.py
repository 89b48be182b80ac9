"""Moments in a device's queue of work."""

import time
from functools import cache

import torch


class Timestamp:
    """The moment when the device has done all that was queued before. Making one does not wait, but reading does."""

    def __init__(self, device: torch.device, stream: torch.cuda.Stream | None = None) -> None:
        self._device = device
        self._host_seconds = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(stream)

    def seconds_since(self, earlier: "Timestamp") -> float:
        if self._event is None or earlier._event is None:
            return self._host_seconds - earlier._host_seconds
        earlier._event.synchronize()
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000

    def seconds_ago(self) -> float:
        """Return how long ago the device got here, without waiting for the work that was queued later."""
        stream = _idle_stream(self._device) if self._event else None
        return Timestamp(self._device, stream).seconds_since(self)


@cache
def _idle_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
