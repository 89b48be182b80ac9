"""Counts the bytes of live tensors, and answers with them for a GPU that is not there."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.meta_shapes import run_operation

_BLOCK_BYTES = 512  # to which CUDA's allocator rounds up
CONTEXT_BYTES = 512 << 20  # assumed for what CUDA itself takes of a card


class LiveBytes(TorchDispatchMode):
    """Follows each storage that an operation makes on one type of device, until it is freed.

    Scratch memory inside an operation is not seen, and nor are the gaps that a real allocator leaves.
    """

    def __init__(self, device_type="meta"):
        super().__init__()
        self.now = 0
        self.peak = 0
        self._device_type = device_type
        self._storages = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = run_operation(operation, args, kwargs or {})
        for value in result if isinstance(result, tuple | list) else [result]:
            if isinstance(value, torch.Tensor) and value.device.type == self._device_type:
                self._note(value.untyped_storage())
        return result

    def reset_peak(self):
        self.peak = self.now

    def stand_in_for_a_gpu(self, monkeypatch, total, taken=CONTEXT_BYTES):
        """Have `torch.cuda` report these bytes, on a card of which others have `taken` some."""
        answers = {
            "memory_allocated": lambda: self.now,
            "memory_reserved": lambda: self.now,
            "max_memory_allocated": lambda: self.peak,
            "max_memory_reserved": lambda: self.peak,
            "reset_peak_memory_stats": self.reset_peak,
            "mem_get_info": lambda: (total - taken - self.now, total),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)

    def _note(self, storage):
        if id(storage) not in self._storages:
            size = -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES
            self._storages.add(id(storage))
            self.now += size
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._forget, id(storage), size)

    def _forget(self, key, size):
        self._storages.remove(key)
        self.now -= size
