"""The checks that `test_triton.py` runs under Triton's interpreter, each in a process of its own."""

import random
from itertools import accumulate
from unittest.mock import patch

import torch

from tests.support.programs import watch_attention
from tests.support.varlen_attention import varlen_attention_on_the_cpu
from trifocal_kernels.check import AttentionShape, cases, compare
from trifocal_kernels.gpu import attention, attention_plan
from trifocal_kernels.gpu.backend import TritonKernels
from trifocal_kernels.gpu.card import Card
from trifocal_kernels.operands import AttentionMetadata
from trifocal_kernels.reference import Kernels

CPU = torch.device("cpu")
SMALL_CARD = Card(capability=90, multiprocessors=20)


def check_the_start_up_cases(dtype_name):
    kernels = TritonKernels(CPU, getattr(torch, dtype_name), SMALL_CARD)
    shapes = [AttentionShape(3, 1, 24, 32, True, True), AttentionShape(2, 2, 72, 128, False)]
    with varlen_attention_on_the_cpu():
        results = [compare(kernels, case) for case in cases(kernels, shapes)]
    assert results and all(result.passed for result in results), results


def check_random_steps():
    """Compare every query with the reference, in steps of decoding rows and chunks with any lengths."""
    heads, kv_heads, head_dim, page_size, table_width = 6, 2, 16, 32, 48
    torch.manual_seed(0)
    choose = random.Random(0).choice
    kernels = TritonKernels(CPU, torch.float16, SMALL_CARD)
    reference = Kernels(CPU, torch.float32)
    cache = kernels.new_cache(2 * table_width, page_size, kv_heads, head_dim, kernels.dtype)
    cache.keys.normal_(std=2)  # so that a few keys stand out, and the splits' shares differ
    cache.values.normal_()

    steps = [
        [(1, 1200)],  # more splits than are joined at once
        [(1, 1), (1, 600), (1, 64), (1, 65), (1, 2), (1, 300)],
        [(90, 90)],  # split, so that some rows of a split, and some whole splits, see no key
        [(1, 200), (50, 400), (1, 300), (2, 2)],
    ]
    for _ in range(3):
        query_counts = [1] * choose([0, 1, 5]) + [choose([1, 2, 42, 43, 100]) for _ in range(choose([1, 2, 5]))]
        steps.append([(count, count + choose([0, 0, 1, 63, 64, 200])) for count in query_counts])
    # Small limits bring the cases of large steps.
    with (
        patch.object(attention_plan, "_BLOCK_SEQUENCES", 4),
        patch.multiple(attention, _MIN_CHUNK_SPLIT_KEYS=16, _JOIN_SPLITS=2),
    ):
        for step in steps:
            query_counts, key_counts = zip(*step, strict=True)
            metadata = AttentionMetadata(
                query_starts=torch.tensor([0, *accumulate(query_counts)], dtype=torch.int32),
                key_counts=torch.tensor(key_counts, dtype=torch.int32),
                page_table=torch.stack([torch.randperm(len(cache.keys))[:table_width] for _ in step]).int(),
                max_queries=max(query_counts),
                causal=True,
                decode_count=next((index for index, count in enumerate(query_counts) if count > 1), len(step)),
            )
            planned = kernels.begin_attention(metadata)
            layers = 2 if len(step) == 4 else 1  # a second one has the first one's plan and parts
            for _ in range(layers):
                qkv = torch.randn(sum(query_counts), (heads + 2 * kv_heads) * head_dim).half()
                actual = kernels.attend(qkv, cache, planned).float()
                torch.testing.assert_close(actual, reference.attend(qkv.float(), cache, metadata), atol=3e-3, rtol=0)


def check_programs():
    rows = [(1, 100 + 7 * index) for index in range(126)]
    long_row = 1, 32768
    several_chunks = watch_attention(28, 4, [*rows, long_row, (1500, 1500), (1000, 2000), (1500, 1500), (96, 900)])
    working = sum(program.works for program in several_chunks)
    assert len(several_chunks) <= 1.2 * working, (len(several_chunks), working)

    in_a_graph = watch_attention(28, 4, [*rows[:63], long_row], table_tokens=128_000)
    short_chunk = watch_attention(28, 4, [(16, 32768)])
    for programs in several_chunks, in_a_graph, short_chunk:
        assert max(program.keys for program in programs) <= 2000
