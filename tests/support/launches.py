"""Triton launches, noted and not run."""

import torch
from triton.runtime.jit import JITFunction, mangle_type

META = torch.device("meta")


def note_launches(monkeypatch):
    """Notes each distinct launch, as (kernel, signature, constants, options), in place of running it."""
    noted = {}

    def note(kernel, *args, grid, warmup, **keywords):
        options = {name: keywords.pop(name) for name in ("num_warps", "num_stages") if name in keywords}
        given = dict(zip(kernel.arg_names, args, strict=False)) | keywords
        assert all(value.device == META for value in given.values() if isinstance(value, torch.Tensor))
        assert all(size > 0 for size in grid)
        constants = {p.name: given[p.name] for p in kernel.params if p.is_constexpr or given[p.name] is None}
        signature = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names}
        noted[repr((kernel.__name__, signature, constants, options))] = kernel, signature, constants, options

    monkeypatch.setattr(JITFunction, "run", note)
    return noted.values()
