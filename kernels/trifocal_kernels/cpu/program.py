"""Runs a table of operations in one parallel region. `recorder.py` makes the table.

A decoder's weights push all else out of the processor's caches, so each return to Python between two operations is
slow. To add an operation, give it a `Kind`, a case in `_team_run`, and a method of the `Recorder`.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numba import carray, prange, types
from numba.core import cgutils
from torch import Tensor

from trifocal_kernels.cpu.arrays import CacheArrays, MetadataArrays, NormArrays, PackedWeight, metadata_arrays
from trifocal_kernels.cpu.attention import team_attend
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.linear import new_workspace, team_linear
from trifocal_kernels.cpu.rotary import team_rotate_and_cache
from trifocal_kernels.cpu.simd import I32, I64, at, typed_intrinsic
from trifocal_kernels.cpu.team import Team, new_counters
from trifocal_kernels.operands import ForwardContext


class Kind(IntEnum):
    LINEAR = 0
    ROTATE_AND_CACHE = 1
    ATTEND = 2


MAX_DIMENSIONS = 5
HIDDEN_STATES = -1  # the offset of the one buffer that is the caller's tensor

# A contiguous array that is the same in every run, such as a weight or a cache.
ARRAY = np.dtype([("address", np.int64), ("shape", np.int32, MAX_DIMENSIONS)], align=True)
# Activations of [tokens, width], which begin `tokens * offset` floats into a run's scratch memory.
BUFFER = np.dtype([("offset", np.int32), ("width", np.int32)], align=True)
# A row of the table. Each kind reads the fields that it needs.
OPERATION = np.dtype(
    [
        ("kind", np.int64),
        ("source", BUFFER),
        ("target", BUFFER),
        ("activation", np.int64),
        ("accumulate", np.bool_),
        ("is_rotated", np.bool_),
        ("epsilon", np.float64),
        ("norm", ARRAY),
        ("panels", ARRAY),
        ("scales_and_biases", ARRAY),
        ("keys", ARRAY),
        ("values", ARRAY),
    ],
    align=True,
)


class ArrayTypes(NamedTuple):
    """An empty array for each ARRAY of an operation. The loop is compiled for their dtypes and dimension counts."""

    norm: np.ndarray
    panels: np.ndarray
    scales_and_biases: np.ndarray
    keys: np.ndarray
    values: np.ndarray


class Sizes(NamedTuple):
    """What a run allocates."""

    scratch_width: int  # floats for each token, in all buffers together
    widest_input: int  # of a linear layer
    phases: int


@dataclass(frozen=True)
class Program:
    """A `FusedForward`. It keeps alive every array whose address is in its table, and a run changes none of it."""

    table: np.ndarray  # [operations], of OPERATION
    arrays: list[np.ndarray]
    array_types: ArrayTypes
    sizes: Sizes
    threads: int

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        if len(self.table):  # an empty one has no weights to take a dtype from, and is not worth compiling for
            cos_sin = context.rotation.cos_sin.numpy()
            slot_mapping = context.slot_mapping.numpy()
            metadata = metadata_arrays(context.attention)
            run(self.table, self.array_types, self.sizes, x.numpy(), cos_sin, slot_mapping, metadata, self.threads)
        return x


@typed_intrinsic
def _array(_: Any, record: Any, like: Any) -> Any:
    """Return the array that an ARRAY record describes, with the dtype and the number of dimensions of `like`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def field(offset: int, kind: Any) -> Any:
            return builder.load(cgutils.get_record_member(builder, args[0], offset, kind), typ=kind)

        shape = [builder.sext(field(record.offset("shape") + 4 * axis, I32), I64) for axis in range(like.ndim)]
        itemsize = I64(like.dtype.bitwidth // 8)
        strides = [itemsize]
        for length in reversed(shape[1:]):
            strides.insert(0, builder.mul(length, strides[0]))
        array = context.make_array(like)(context, builder)
        data = builder.inttoptr(field(record.offset("address"), I64), array.data.type)
        context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
        return array._getvalue()

    return like(record, like), emit


@routine
def _buffer(record: Any, x: np.ndarray, scratch: np.ndarray) -> np.ndarray:
    """Return the [tokens, width] activations that a BUFFER record describes."""
    tokens = len(x)
    start = at(x, 0) if record.offset == HIDDEN_STATES else at(scratch, tokens * record.offset)
    return carray(start, (tokens, types.int64(record.width)))


@routine
def _team_run(
    team: Team,
    table: np.ndarray,
    like: ArrayTypes,
    x: np.ndarray,
    scratch: np.ndarray,
    workspace: np.ndarray,
    cos_sin: np.ndarray,
    slot_mapping: np.ndarray,
    metadata: MetadataArrays,
) -> None:
    for index in range(len(table)):
        op = table[index]
        source = _buffer(op.source, x, scratch)
        target = _buffer(op.target, x, scratch)
        if op.kind == Kind.LINEAR.value:
            norm = NormArrays(_array(op.norm, like.norm), op.epsilon)
            weight = PackedWeight(_array(op.panels, like.panels), _array(op.scales_and_biases, like.scales_and_biases))
            team = team_linear(team, target, source, weight, op.activation, op.accumulate, norm, workspace)
        elif op.kind == Kind.ROTATE_AND_CACHE.value:
            norm = NormArrays(_array(op.norm, like.norm), op.epsilon)
            cache = CacheArrays(_array(op.keys, like.keys), _array(op.values, like.values))
            angles = cos_sin if op.is_rotated else cos_sin[:0]
            team = team_rotate_and_cache(team, target, norm, angles, cache, slot_mapping)
        elif op.kind == Kind.ATTEND.value:
            cache = CacheArrays(_array(op.keys, like.keys), _array(op.values, like.values))
            team = team_attend(team, target, source, cache, metadata)


@kernel
def run(
    table: np.ndarray,
    array_types: ArrayTypes,
    sizes: Sizes,
    x: np.ndarray,  # [tokens, width], updated in place
    cos_sin: np.ndarray,
    slot_mapping: np.ndarray,
    metadata: MetadataArrays,
    threads: int,
) -> None:
    scratch = np.empty(len(x) * sizes.scratch_width, np.float32)
    workspace = new_workspace(len(x), sizes.widest_input)
    counters = new_counters(sizes.phases, threads)
    for thread in prange(threads):
        team = Team(at(counters, 0), np.int64(thread), threads)
        _team_run(team, table, array_types, x, scratch, workspace, cos_sin, slot_mapping, metadata)
