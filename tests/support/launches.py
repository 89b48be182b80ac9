"""Triton launches, noted and not run."""

from typing import NamedTuple

import torch
from triton.runtime.jit import JITFunction, mangle_type

META = torch.device("meta")


class Launch(NamedTuple):
    kernel: JITFunction
    signature: dict
    constants: dict
    options: dict


def note_launches(monkeypatch):
    """Note each distinct `Launch` in place of running it, and return a live view of them."""
    noted = {}

    def note(kernel, *args, grid, warmup, **keywords):
        options = {name: keywords.pop(name) for name in ("num_warps", "num_stages") if name in keywords}
        given = dict(zip(kernel.arg_names, args, strict=False)) | keywords
        assert all(value.device == META for value in given.values() if isinstance(value, torch.Tensor))
        assert all(size > 0 for size in grid)
        constants = {p.name: given[p.name] for p in kernel.params if p.is_constexpr or given[p.name] is None}
        signature = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names}
        key = repr((kernel.__name__, signature, constants, options))
        noted[key] = Launch(kernel, signature, constants, options)

    monkeypatch.setattr(JITFunction, "run", note)
    return noted.values()
