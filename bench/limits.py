"""What this machine can do at best: bytes read a second, and floating-point operations a second."""

import time

import numpy as np
import torch


def fastest(work, tries=6):
    times = []
    for _ in range(tries):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def bandwidth():
    """The better of a sum and of a product with a vector, over 1 GiB."""
    matrix = torch.from_numpy(np.ones((1 << 16, 1 << 12), np.float32))
    return matrix.nbytes / min(fastest(matrix.sum), fastest(lambda: matrix @ matrix[0]))


def product_rate():
    """The best of NumPy's BLAS and torch's, and of bfloat16 where that is faster."""
    square = torch.randn(1536, 1536)
    operands = [square, square.numpy(), *([square.bfloat16()] if torch.ops.mkldnn._is_mkldnn_bf16_supported() else [])]
    return 2 * len(square) ** 3 / min(fastest(lambda each=each: each @ each) for each in operands)
