"""What this machine's CPU can do at best: bytes read a second, and floating-point operations a second."""

from collections.abc import Callable
from functools import partial
from operator import matmul

import numpy as np
import torch

from bench.figures import seconds


def fastest(work: Callable[[], object], tries: int = 6) -> float:
    """Return the shortest of several calls' times."""
    return min(seconds(work) for _ in range(tries))


def bandwidth() -> float:
    """Return the bytes read a second by the faster of a sum and a product with a vector, over 1 GiB."""
    matrix = torch.from_numpy(np.ones((1 << 16, 1 << 12), np.float32))
    return matrix.nbytes / min(fastest(matrix.sum), fastest(lambda: matrix @ matrix[0]))


def product_rate() -> float:
    """Return the FLOP/s of the fastest large product: in NumPy's BLAS, in torch's, or in bfloat16."""
    square = torch.randn(1536, 1536)
    operands = [square, square.numpy()]
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        operands.append(square.bfloat16())
    return 2 * len(square) ** 3 / min(fastest(partial(matmul, operand, operand)) for operand in operands)
