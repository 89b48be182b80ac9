"""The kernels divide their work evenly among many threads, and give the same bits with any number of them."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.kernels.test_cpu import CPU, SHAPES
from trifocal_kernels.check import ExpertsShape, cases, run_case
from trifocal_kernels.cpu.attention import queries_in_task
from trifocal_kernels.cpu.backend import CpuKernels
from trifocal_kernels.cpu.linear import most_block_rows, rows_in_task
from trifocal_kernels.cpu.packing import STRIP

THREADS = [8, 12, 16, 24, 32, 48, 64]
# As [outputs, inputs]: Qwen2.5-VL-7B's decoder, and SmolVLM's tower.
LARGE_LAYERS = [(4608, 3584), (3584, 3584), (37_888, 3584), (3584, 18_944)]
TOWER_LAYERS = [(2304, 768), (768, 768), (3072, 768), (768, 3072)]


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    """Python cannot call a compiled routine, so the policies run as they are written."""
    for module in "attention", "linear":
        monkeypatch.setattr(f"trifocal_kernels.cpu.{module}.ceil_div", lambda a, b: -(-a // b))
    monkeypatch.setattr("trifocal_kernels.cpu.linear.most_block_rows", most_block_rows.py_func)


def cut(count, size):
    return [min(size, count - first) for first in range(0, count, size)]


def busy_share(tasks, threads):
    """Return how much of a phase the threads work for, if each takes the next task as it comes free."""
    ends = np.zeros(threads)
    for task in tasks:
        ends[ends.argmin()] += task
    return ends.mean() / ends.max()


def linear_tasks(rows, outputs, inputs, threads):
    strips = math.ceil(outputs / STRIP)
    return np.repeat(cut(rows, rows_in_task.py_func(rows, inputs // 2, strips, threads)), strips)


def attention_tasks(tokens, group, kv_heads, threads):
    size = queries_in_task.py_func(np.cumsum([0, *tokens]), group, kv_heads, threads)
    return [task for count in tokens for task in cut(count * group, size) * kv_heads]


@pytest.mark.parametrize("threads", THREADS)
def test_a_prompt_keeps_all_threads_busy(threads):
    for rows in 300, 1024:
        for layer in LARGE_LAYERS + TOWER_LAYERS:
            assert busy_share(linear_tasks(rows, *layer, threads), threads) > 0.8, (rows, layer)
        assert busy_share(attention_tasks([rows], 7, 4, threads), threads) > 0.8


@pytest.mark.parametrize("threads", THREADS)
def test_decoding_keeps_most_threads_busy_and_reads_each_weight_once(threads):
    for rows in 1, 8:
        for outputs, inputs in LARGE_LAYERS:
            tasks = linear_tasks(rows, outputs, inputs, threads)
            assert len(tasks) == math.ceil(outputs / STRIP)
            assert busy_share(tasks, threads) > 0.55
    assert len(attention_tasks([1], 7, 4, threads)) >= min(threads / 2, 28)
    assert busy_share(attention_tasks([1] * 16, 7, 4, threads), threads) > 0.65


def results_of_all_cases():
    kernels = CpuKernels(CPU, torch.bfloat16)
    all_cases = cases(kernels, [*SHAPES, ExpertsShape(count=16, active=4)])
    return kernels.threads, {case.name: run_case(kernels, case) for case in all_cases}


WITH_MANY_THREADS = """
import sys, torch
from tests.kernels.test_cpu_threads import results_of_all_cases
torch.set_num_threads(int(sys.argv[2]))
torch.save(results_of_all_cases(), sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize("threads", [9, 64])
def test_many_real_threads_give_the_same_bits(threads, tmp_path, monkeypatch):
    monkeypatch.undo()
    _, expected = results_of_all_cases()
    environment = os.environ | {"NUMBA_NUM_THREADS": str(threads), "OMP_WAIT_POLICY": "passive"}
    command = [sys.executable, "-c", WITH_MANY_THREADS, tmp_path / "results", str(threads)]
    subprocess.run(command, env=environment, check=True)
    used, actual = torch.load(tmp_path / "results")
    assert used == threads
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []
