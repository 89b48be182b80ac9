"""Counts the operations that a GPU would be given, and the bytes that they would read and write."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

# How often an operation reads its inputs, if not once. A GPU's top-k selects by radix, a byte a pass, and then gathers.
PASSES = {"topk": 5, "_softmax": 3, "_log_softmax": 3, "cutoff": 32}
# These touch only as much of their first operand as the others select.
SELECTING = {"gather", "index", "index_put_", "scatter_", "searchsorted"}
ALLOCATING = {"empty", "new_empty", "empty_like"}


class MovedBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = 0
        self.bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = function.overloadpacket.__name__
        if function.is_view or name in ALLOCATING:
            return result
        if name not in SELECTING:
            self.add(name, args, written=result)
        elif name.endswith("_"):  # in place, from its last operand
            self.add(name, args[1:], written=args[-1])
        else:
            self.add(name, [args[1:], result], written=result)
        return result

    def add(self, name, read, written):
        self.operations += 1
        self.bytes += PASSES.get(name, 1) * _bytes_of(read) + _bytes_of(written)


@contextmanager
def counting_bytes():
    """Triton's kernels are not run. Each counts as reading or writing every operand whole."""
    counter = MovedBytes()

    def run(kernel, *args, grid, warmup, **keywords):
        counter.add(kernel.__name__, [args, keywords], written=())

    with patch.object(JITFunction, "run", run), counter:
        yield counter


def _bytes_of(values):
    return sum(value.nbytes for value in tree_leaves(values) if isinstance(value, torch.Tensor))
