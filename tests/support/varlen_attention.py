"""torch's two CUDA operators for attention over packed sequences, on the CPU, where torch has neither.

They refuse what the CUDA kernels refuse, and like those they skip what lies beyond the stated longest sequence.
"""

from contextlib import contextmanager
from itertools import pairwise

import torch
from torch.library import _scoped_library


@contextmanager
def varlen_attention_on_the_cpu():
    """Yield a list that gets the name of the operator for each call."""
    calls = []

    def flash(query, key, value, query_starts, key_starts, max_q, max_k, dropout, causal, debug_mask, **options):
        calls.append("flash")
        assert query.dtype in (torch.float16, torch.bfloat16) and not dropout and not causal
        out = _attend(query, key, value, query_starts, key_starts, max_q, max_k, options["scale"])
        return out, *(torch.empty(0) for _ in range(4))

    def efficient(query, key, value, bias, query_starts, key_starts, max_q, max_k, dropout, mask, *rest, scale):
        calls.append("memory-efficient")
        assert len(query) == len(key) == len(value) == 1 and bias is None and not dropout and not mask
        out = _attend(query[0], key[0], value[0], query_starts, key_starts, max_q, max_k, scale)
        return out[None], *(torch.empty(0) for _ in range(3)), max_q, max_k

    with _scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash, "CPU")
        library.impl("_efficient_attention_forward", efficient, "CPU")
        yield calls


def _attend(query, key, value, query_starts, key_starts, max_q, max_k, scale):
    for operand in query, key, value:
        assert operand.dim() == 3 and operand.stride(2) == 1 and operand.shape[2] % 8 == 0
        assert operand.data_ptr() % 16 == 0 and operand.stride(0) % 8 == 0
    for starts, operand in (query_starts, query), (key_starts, key):
        assert starts.dtype == torch.int32 and starts.is_contiguous() and starts[-1] == len(operand)

    out = torch.full_like(query, torch.nan)
    for queries, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        own_queries = slice(queries[0], min(queries[1], queries[0] + max_q))
        own_keys = slice(keys[0], min(keys[1], keys[0] + max_k))
        scores = torch.einsum("qhd,khd->hqk", query[own_queries].float(), key[own_keys].float()) * scale
        out[own_queries] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value[own_keys].float())
    return out
