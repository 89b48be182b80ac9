"""Triton launches, noted and not run."""

from functools import cache
from typing import NamedTuple

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

META = torch.device("meta")
_BACKEND = make_backend(GPUTarget("cuda", 90, 32))  # all of NVIDIA's cards specialise alike


class Launch(NamedTuple):
    """A specialisation of a kernel. Triton compiles once for each."""

    kernel: JITFunction
    specialization: tuple  # for each parameter: its type or "constexpr", and its value or "D" for a multiple of 16
    options: tuple  # (name, value) pairs

    def __repr__(self):
        parameters = dict(zip(self.kernel.arg_names, self.specialization, strict=True))
        return f"{self.kernel.__name__}({parameters}, {self.options})"


@cache
def _binder(kernel):
    return create_function_from_signature(kernel.signature, kernel.params, _BACKEND)


def note_launches(monkeypatch):
    """Note each distinct `Launch` in place of running it, and return a live view of them.

    Triton's own binder tells them apart. A `meta` tensor's address is its offset, so a view that is not aligned shows.
    """
    noted = {}

    def note(kernel, *args, grid, warmup, **keywords):
        given, specialization, options = _binder(kernel)(*args, **keywords)
        assert all(value.device == META for value in given.values() if isinstance(value, torch.Tensor))
        assert all(size > 0 for size in grid)
        noted[Launch(kernel, tuple(specialization), tuple(options.items()))] = None

    monkeypatch.setattr(JITFunction, "run", note)
    return noted.keys()
