"""Records the operations that a forward function asks for, as a `Program` that one compiled loop runs.

The function is called once, with a `Recorder` for its kernels and with placeholders for its tensors. A placeholder is
no tensor, so anything that the table could not repeat raises there and then.
"""

from dataclasses import dataclass
from typing import Any, NoReturn, cast

import numpy as np

from trifocal_kernels.cpu import attention, linear, rotary
from trifocal_kernels.cpu.arrays import cache_arrays, norm_arrays
from trifocal_kernels.cpu.program import HIDDEN_STATES, MAX_DIMENSIONS, OPERATION, ArrayTypes, Kind, Program, Sizes
from trifocal_kernels.operands import ForwardContext, KvCache, Linear, Norm, QkNorm
from trifocal_kernels.reference import Forward

_ALIGNMENT = 16  # floats, so that every buffer is aligned as the scratch memory is
_DIMENSIONS = {"norm": 2, "panels": 4, "scales_and_biases": 3, "keys": 5, "values": 5}  # of each of `ArrayTypes`


class RecordingError(Exception):
    """A forward function does something that a `Program` cannot repeat."""


@dataclass(eq=False)
class Buffer:
    """Stands for activations of [tokens, width]. Its uses are indexes into the table."""

    width: int
    first_use: int
    last_use: int
    offset: int = HIDDEN_STATES


@dataclass(frozen=True)
class _Call:
    kind: Kind
    phases: int
    source: Buffer
    target: Buffer
    operands: dict[str, Any]  # by their fields in OPERATION


class Recorder:
    """Takes the place of `Kernels`: its methods have the same parameters, but only note the call."""

    def __init__(self) -> None:
        placeholders: list[Any] = [object(), object(), object()]
        self.context = ForwardContext(*placeholders)
        self.calls: list[_Call] = []
        self.buffers: list[Buffer] = []  # that the calls make, in order

    def linear(self, x: Buffer, layer: Linear, norm: Norm | None = None, residual: Buffer | None = None) -> Buffer:
        _check_width(x, layer.inputs)
        out = self._new_buffer(layer.outputs) if residual is None else residual
        _check_width(out, layer.outputs)
        vectors, epsilon = norm_arrays(norm)
        operands = {
            "activation": layer.activation,
            "accumulate": residual is not None,
            "norm": vectors,
            "epsilon": epsilon,
            "panels": layer.weight.panels,
            "scales_and_biases": layer.weight.scales_and_biases,
        }
        self._note(_Call(Kind.LINEAR, linear.PHASES, x, out, operands))
        return out

    def rotate_and_cache(
        self, qkv: Buffer, rotation: object, cache: KvCache, slot_mapping: object, norm: QkNorm | None = None
    ) -> None:
        if rotation is not None:
            _check_is_from_context(rotation, self.context.rotation, "rotation")
        _check_is_from_context(slot_mapping, self.context.slot_mapping, "slot mapping")
        vectors, epsilon = norm_arrays(norm)
        keys, values = cache_arrays(cache)
        operands = {
            "is_rotated": rotation is not None,
            "norm": vectors,
            "epsilon": epsilon,
            "keys": keys,
            "values": values,
        }
        self._note(_Call(Kind.ROTATE_AND_CACHE, rotary.PHASES, qkv, qkv, operands))

    def attend(self, qkv: Buffer, cache: KvCache, metadata: object) -> Buffer:
        _check_is_from_context(metadata, self.context.attention, "attention metadata")
        out = self._new_buffer(qkv.width - 2 * cache.kv_heads * cache.head_dim)
        keys, values = cache_arrays(cache)
        self._note(_Call(Kind.ATTEND, attention.PHASES, qkv, out, {"keys": keys, "values": values}))
        return out

    def __getattr__(self, name: str) -> NoReturn:
        raise RecordingError(f"Kernels.{name} cannot be recorded; add it to the Recorder, or call it outside `fuse`")

    def _new_buffer(self, width: int) -> Buffer:
        buffer = Buffer(width, first_use=len(self.calls), last_use=len(self.calls))
        self.buffers.append(buffer)
        return buffer

    def _note(self, call: _Call) -> None:
        call.source.last_use = len(self.calls)
        call.target.last_use = len(self.calls)
        self.calls.append(call)


def record(forward: Forward, width: int, threads: int) -> Program:
    """Return a program that does what `forward` does to hidden states of [tokens, width]."""
    recorder = Recorder()
    hidden_states = Buffer(width, first_use=0, last_use=0)
    result: object = forward(cast(Any, recorder), cast(Any, hidden_states), recorder.context)
    if result is not hidden_states:
        raise RecordingError("a fused function must add to its hidden states in place, and return them")

    calls = recorder.calls
    sizes = Sizes(
        scratch_width=_assign_offsets(recorder.buffers),
        widest_input=max((call.source.width for call in calls if call.kind == Kind.LINEAR), default=0),
        phases=sum(call.phases for call in calls),
    )
    table = np.zeros(len(calls), OPERATION)
    arrays = []
    for row, call in zip(table, calls, strict=True):
        row["kind"] = call.kind
        row["source"] = call.source.offset, call.source.width
        row["target"] = call.target.offset, call.target.width
        for name, operand in call.operands.items():
            if isinstance(operand, np.ndarray):
                arrays.append(operand)
                row[name] = _address_and_shape(operand, name)
            else:
                row[name] = operand
    return Program(table, arrays, _array_types(calls), sizes, threads)


def _assign_offsets(buffers: list[Buffer]) -> int:
    """Let buffers share memory where their uses do not overlap. Returns the floats that a token needs for them all."""
    regions: list[list[Buffer]] = []  # each has buffers that follow one another in time
    for buffer in buffers:
        free = [region for region in regions if region[-1].last_use < buffer.first_use]
        if free:
            free[0].append(buffer)
        else:
            regions.append([buffer])
    offset = 0
    for region in regions:
        for buffer in region:
            buffer.offset = offset
        widest = max(buffer.width for buffer in region)
        offset += -(-widest // _ALIGNMENT) * _ALIGNMENT
    return offset


def _array_types(calls: list[_Call]) -> ArrayTypes:
    empty_arrays = {}
    for name, dimensions in _DIMENSIONS.items():
        dtypes = {call.operands[name].dtype for call in calls if name in call.operands}
        if len(dtypes) > 1:
            found = " and ".join(sorted(map(str, dtypes)))
            raise RecordingError(f"a fused function's {name} must have one dtype, not {found}; fuse its parts apart")
        empty_arrays[name] = np.empty([0] * dimensions, dtypes.pop() if dtypes else np.float32)
    return ArrayTypes(**empty_arrays)


def _address_and_shape(array: np.ndarray, name: str) -> tuple[int, list[int]]:
    if not array.flags.c_contiguous:
        raise RecordingError(f"an operation's {name} must be contiguous, but has strides {array.strides}")
    return array.ctypes.data, [*array.shape, *[0] * (MAX_DIMENSIONS - array.ndim)]


def _check_width(buffer: object, width: int) -> None:
    if not isinstance(buffer, Buffer):
        raise RecordingError("an operation can take only the hidden states, or the result of an earlier operation")
    if buffer.width != width:
        raise RecordingError(f"a linear layer needs activations of width {width}, but is given {buffer.width}")


def _check_is_from_context(given: object, placeholder: object, what: str) -> None:
    if given is not placeholder:
        raise RecordingError(f"an operation can take only the {what} of the forward context")
