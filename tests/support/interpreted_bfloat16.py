"""Mends bfloat16 in Triton's interpreter, which computes with its bits as integers, and rounds it towards zero."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


@contextmanager
def bfloat16_as_on_a_gpu():
    cast = InterpreterBuilder.cast_impl
    dot = InterpreterBuilder.create_dot
    binary = InterpreterBuilder.binary_op

    def cast_to_nearest(builder, source, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(builder, widened(source), dtype)
        rounded = torch.from_numpy(widened(source).data.astype(np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def widened_dot(builder, left, right, *rest):
        return dot(builder, widened(left), widened(right), *rest)

    def widened_binary(builder, left, right, operation):
        result = binary(builder, widened(left), widened(right), operation)
        is_rounded = left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return cast_to_nearest(builder, result, tl.bfloat16) if is_rounded else result

    def constant(builder, value):
        return cast_to_nearest(builder, builder.get_fp32(value), tl.bfloat16)

    mended = {
        "cast_impl": cast_to_nearest,
        "create_dot": widened_dot,
        "binary_op": widened_binary,
        "get_bf16": constant,
    }
    with patch.multiple(InterpreterBuilder, create=True, **mended):
        yield
