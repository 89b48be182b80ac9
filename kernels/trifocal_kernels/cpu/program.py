"""Runs a table of operations in one parallel region. `recorder.py` makes the table, and `table.py` describes its rows.

A decoder's weights push all else out of the processor's caches, so each return to Python between two operations is
slow. To add an operation, give it a function in `handlers.py` and a method of the `Recorder`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import prange, types
from torch import Tensor

from trifocal_kernels.cpu.arrays import (
    NO_BLOCKS,
    NO_STATES,
    AdapterBlocks,
    MetadataArrays,
    StateMetadataArrays,
    metadata_arrays,
    state_metadata_arrays,
)
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.lora import sort_into_blocks
from trifocal_kernels.cpu.simd import at, typed_intrinsic
from trifocal_kernels.cpu.table import OPERATION, Run
from trifocal_kernels.cpu.team import Team, new_counters
from trifocal_kernels.operands import ForwardContext

# Numba's types of what every handler takes. A call by address checks nothing, so both of its sides are held to these.
_INTEGERS = types.int32[::1]
_FLOATS = types.float32[::1]
_TEAM = types.NamedTuple([types.CPointer(types.int64), types.int64, types.int64], Team)
_OPERATION = numba.from_dtype(OPERATION)
_RUN = types.NamedTuple(
    Run(
        x=types.float32[:, ::1],
        scratch=_FLOATS,
        workspace=_FLOATS,
        cos_sin=types.float32[:, :, ::1],
        slot_mapping=_INTEGERS,
        attention=types.NamedTuple([_INTEGERS, _INTEGERS, types.int32[:, ::1], types.boolean], MetadataArrays),
        states=types.NamedUniTuple(_INTEGERS, len(NO_STATES), StateMetadataArrays),
        adapter_blocks=types.NamedUniTuple(_INTEGERS, len(NO_BLOCKS), AdapterBlocks),
    ),
    Run,
)


class Sizes(NamedTuple):
    """What a run allocates."""

    scratch_width: int  # floats for each token, in all buffers together
    workspace_width: int  # and in the workspace
    phases: int


@dataclass(frozen=True)
class Program:
    """A `FusedForward`. It keeps alive every array whose address is in its table, and a run changes none of it."""

    table: np.ndarray  # [operations], of OPERATION
    arrays: list[np.ndarray]
    sizes: Sizes
    is_recurrent: bool
    threads: int
    with_adapters: "Program | None" = None  # runs instead of this one when the context has adapters

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        if context.adapters is not None and self.with_adapters is not None:
            return self.with_adapters(x, context)
        blocks = NO_BLOCKS if context.adapters is None else sort_into_blocks(context.adapters.numpy())
        states = NO_STATES
        if self.is_recurrent:
            if context.states is None:
                raise ValueError("recurrent layers need a forward context with `states`")
            states = state_metadata_arrays(context.states)
        rotation = context.rotation
        angles = rotation.positions.numpy(), rotation.frequencies.numpy(), rotation.axes.numpy()
        attention = metadata_arrays(context.attention)
        slots = context.slot_mapping.numpy()
        run(self.table, self.sizes, x.numpy(), angles, slots, attention, states, blocks, self.threads)
        return x


def handler_address(handler: Any, dtypes: tuple[np.dtype, ...]) -> int:
    """Compile a handler for weights or a cache of these dtypes, or load it. Its code stays as long as the process."""
    elements = [numba.from_dtype(dtype) for dtype in dtypes]
    element = elements[0] if len(elements) == 1 else types.Tuple(elements)
    arguments = _TEAM, _OPERATION, _RUN, types.CPointer(element)
    compiled = handler.get_compile_result(_TEAM(*arguments))
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


@typed_intrinsic
def _call_handler(_: Any, address: Any, team: Any, op: Any, this_run: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        convention = context.call_conv
        arguments = [_TEAM, _OPERATION, _RUN, types.voidptr]
        function = builder.inttoptr(args[0], convention.get_function_type(_TEAM, arguments).as_pointer())
        values = [*args[1:], context.get_constant_null(types.voidptr)]
        status, next_team = convention.call_function(builder, function, _TEAM, arguments, values)
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return next_team

    return _TEAM(types.int64, _TEAM, _OPERATION, _RUN), emit


@routine
def _cos_sin(positions: np.ndarray, frequencies: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Compute `Rotation.cos_sin`, whose calls of torch take far longer than the arithmetic of a decode step's."""
    cos_sin = np.empty((positions.shape[1], 2, len(frequencies)), np.float32)
    for token in range(len(cos_sin)):
        for pair in range(len(frequencies)):
            angle = np.float64(np.float32(positions[axes[pair], token]) * frequencies[pair])
            cos_sin[token, 0, pair] = np.cos(angle)
            cos_sin[token, 1, pair] = np.sin(angle)
    return cos_sin


@routine
def _team_run(team: Team, table: np.ndarray, this_run: Run) -> None:
    for op in table:
        team = _call_handler(op.handler, team, op, this_run)


@kernel
def run(
    table: np.ndarray,
    sizes: Sizes,
    x: np.ndarray,
    angles: tuple[np.ndarray, np.ndarray, np.ndarray],
    slot_mapping: np.ndarray,
    attention: MetadataArrays,
    states: StateMetadataArrays,
    adapter_blocks: AdapterBlocks,
    threads: int,
) -> None:
    cos_sin = _cos_sin(angles[0], angles[1], angles[2])
    scratch = np.empty(len(x) * sizes.scratch_width, np.float32)
    workspace = np.empty(len(x) * sizes.workspace_width, np.float32)
    counters = new_counters(sizes.phases, threads)
    for thread in prange(threads):
        team = Team(at(counters, 0), np.int64(thread), threads)
        _team_run(team, table, Run(x, scratch, workspace, cos_sin, slot_mapping, attention, states, adapter_blocks))
