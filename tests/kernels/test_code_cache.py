"""Compiled kernels are loaded without setting up Numba's compiler."""

import subprocess
import sys

import pytest

CHECK = """
import sys
import torch
from trifocal_kernels.check import AttentionShape
from trifocal_kernels.select import select_kernels

kernels = select_kernels(torch.device("cpu"), torch.bfloat16, [AttentionShape(9, 3, 64, 32, causal=True)])
assert kernels.name == "cpu"
"""
THEN_COMPILE = """
assert "numba.np.linalg" not in sys.modules

import numba
import numpy as np

assert numba.njit(lambda x: x.sum())(np.array([3, 1, 2])) == 6
assert "numba.np.linalg" in sys.modules
"""


@pytest.mark.slow
def test_cached_kernels_run_without_the_compiler_which_still_works_afterwards():
    subprocess.run([sys.executable, "-c", CHECK], check=True)  # which fills the cache if need be
    subprocess.run([sys.executable, "-c", CHECK + THEN_COMPILE], check=True)
