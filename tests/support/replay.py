"""A stand-in for a CUDA graph, on the CPU: torch's operations and the Triton interpreter's launches, recorded once.

As in a graph, a replay runs none of the Python in between. Every number, shape and grid stays as it was recorded,
and every tensor is only an address, which keeps no memory alive unless the recorded work allocated it.
"""

import weakref
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction


class FreedMemoryError(Exception):
    """On a GPU, the graph would read or write whatever has since been put at that address."""


def capture(forward):
    """Warm up and record `forward`, and return a function that replays it and returns the same output tensor."""
    forward()
    recorder = _Recorder()
    with recorder, recorder.noting_launches():
        output = forward()

    def replay():
        recorder.replay()
        return output

    return replay


class _Address:
    def __init__(self, tensor):
        self._storage = weakref.ref(tensor.untyped_storage())
        self._dtype = tensor.dtype
        self._view = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        storage = self._storage()
        if storage is None:
            raise FreedMemoryError(f"the graph uses a freed tensor of {list(self._view[1])} {self._dtype}")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._view)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []  # each a function, its arguments with addresses for tensors, and the tensors it allocated
        self._scalars = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        if operation is torch.ops.aten.lift_fresh.default and not result.dim():
            self._scalars.append(result)  # as in `x[mask] = 0`, where a GPU's kernel gets the number itself
        given = {tensor.untyped_storage().data_ptr() for tensor in _tensors((args, kwargs))}
        outputs = _tensors(result)
        allocated = {index: out for index, out in enumerate(outputs) if out.untyped_storage().data_ptr() not in given}
        if allocated or operation._schema.is_mutable:  # the others make a view, or give the host a value
            self._note(operation, args, kwargs, allocated)
        return result

    def noting_launches(self):
        run = InterpretedFunction.run

        def note_and_run(kernel, *args, **kwargs):
            with _disable_current_modes():  # the interpreter's own use of torch is no part of the record
                self._note(partial(run, kernel), args, kwargs, allocated={})
                return run(kernel, *args, **kwargs)

        return patch.object(InterpretedFunction, "run", note_and_run)

    def replay(self):
        for function, arguments, allocated in self._calls:
            args, kwargs = tree_map_only(_Address, _Address.tensor, arguments)
            outputs = _tensors(function(*args, **kwargs))
            for index, recorded in allocated.items():
                recorded.copy_(outputs[index])

    def _note(self, function, args, kwargs, allocated):
        self._calls.append((function, tree_map_only(torch.Tensor, _Address, (args, kwargs)), allocated))


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
