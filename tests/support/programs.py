"""Watches what each program of one layer's paged attention does, in Triton's interpreter.

The kernels run as they are, but for their loop over the keys: its bounds are noted, and its body is skipped.
"""

from dataclasses import dataclass
from itertools import accumulate, takewhile
from unittest.mock import patch

import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from trifocal_kernels.gpu import attention
from trifocal_kernels.gpu.backend import TritonKernels
from trifocal_kernels.operands import AttentionMetadata

PAGE_SIZE = 32
HEAD_DIM = 16  # which no grid depends on


@dataclass
class Program:
    kernel: str
    keys: int = 0
    has_stored: bool = False

    @property
    def works(self):
        return self.has_stored and (self.keys > 0 or self.kernel != "attend")


def watch_attention(heads, kv_heads, sequences, table_tokens=0):
    """Return a layer's programs on an H100, for sequences given as (queries, keys). Planning, once a step, is left out.

    `table_tokens` widens the page table, as a CUDA graph does.
    """
    query_counts, key_counts = zip(*sequences, strict=True)
    table_width = -(-max(table_tokens, *key_counts) // PAGE_SIZE)
    metadata = AttentionMetadata(
        query_starts=torch.tensor([0, *accumulate(query_counts)], dtype=torch.int32),
        key_counts=torch.tensor(key_counts, dtype=torch.int32),
        page_table=torch.zeros(len(sequences), table_width, dtype=torch.int32),
        max_queries=max(query_counts),
        causal=True,
        decode_count=len(list(takewhile(lambda count: count == 1, query_counts))),
    )
    kernels = TritonKernels(torch.device("cpu"), torch.float16)
    cache = kernels.new_cache(1, PAGE_SIZE, kv_heads, HEAD_DIM, kernels.dtype)
    qkv = torch.zeros(sum(query_counts), (heads + 2 * kv_heads) * HEAD_DIM, dtype=kernels.dtype)
    programs = watch(lambda: kernels.attend(qkv, cache, metadata))
    return [program for program in programs if program.kernel != "plan_attention"]


def watch(launch):
    programs = []
    kernel_names = []
    run = InterpretedFunction.run
    start_program = interpreter_builder.set_grid_idx
    store = interpreter_builder.create_masked_store

    def note_kernel(kernel, *args, **keywords):
        kernel_names.append(kernel.fn.__name__)
        return run(kernel, *args, **keywords)

    def note_program(*index):
        programs.append(Program(kernel_names[-1]))
        start_program(*index)

    def note_store(pointers, value, mask, *rest):
        programs[-1].has_stored |= bool(mask.data.any())
        return store(pointers, value, mask, *rest)

    def note_loop(*bounds):
        if not isinstance(bounds[0], tl.tensor) or kernel_names[-1] != "attend":
            return range(*bounds)
        begin, end, _ = bounds
        programs[-1].keys += len(range(begin, end))
        return ()

    with (
        patch.object(InterpretedFunction, "run", note_kernel),
        patch.object(interpreter_builder, "set_grid_idx", note_program),
        patch.object(interpreter_builder, "create_masked_store", note_store),
        patch.object(attention, "range", note_loop, create=True),
    ):
        launch()
    return programs
