"""Runs torch's operations on the `meta` device quickly, by remembering the shapes of their results.

torch works most of them out in Python, at up to a millisecond each, and a model repeats the same few in every layer.
"""

from functools import cache, partial

import torch

_SCALARS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_repeaters = {}  # by an operation and its arguments' description: a function from the arguments to a like result


class _NotRepeatableError(Exception):
    """An argument has values, or is of an unknown kind, so the result may depend on more than its description."""


def run_operation(operation, args, kwargs):
    """Return what the operation returns. Only its first call with such arguments really runs it."""
    if _changes_or_shares_a_layout(operation):
        return operation(*args, **kwargs)
    try:
        key = operation, _describe(args), _describe(list(kwargs.items()))
    except _NotRepeatableError:
        return operation(*args, **kwargs)
    if repeat := _repeaters.get(key):
        return repeat(args)
    result = operation(*args, **kwargs)
    _repeaters[key] = _repeater(operation, args, result)
    return result


@cache
def _changes_or_shares_a_layout(operation):
    is_view = operation.is_view or operation is torch.ops.aten._unsafe_view.default
    has_out = any(argument.is_out for argument in operation._schema.arguments)
    return is_view or has_out or torch.Tag.inplace_view in operation.tags


def _describe(value):
    if isinstance(value, torch.Tensor) and value.is_meta:
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_describe, value))
    if isinstance(value, _SCALARS):
        return type(value), value  # since 1 and 1.0 are equal, but give different dtypes
    raise _NotRepeatableError


def _repeater(operation, args, result):
    """Return a function that gives such a result again, or None if there is no simple one."""
    if operation._schema.is_mutable:
        return (lambda args: args[0]) if result is args[0] else None
    if not isinstance(result, tuple):
        make = _maker(result)
        return make and (lambda args: make())
    makers = [_maker(each) for each in result]
    return (lambda args: tuple(make() for make in makers)) if all(makers) else None


def _maker(tensor):
    """Return a function that makes a `meta` tensor with the same layout and as large a storage, or None."""
    if not (isinstance(tensor, torch.Tensor) and tensor.is_meta):
        return None
    make = partial(torch.empty_strided, tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return make if make().untyped_storage().nbytes() == tensor.untyped_storage().nbytes() else None
