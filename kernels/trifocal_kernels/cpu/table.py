"""The rows of a program's table, and how compiled code reads its operands from them."""

from typing import Any, NamedTuple

import numpy as np
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from trifocal_kernels.cpu.arrays import AdapterBlocks, MetadataArrays, StateMetadataArrays
from trifocal_kernels.cpu.jit import routine
from trifocal_kernels.cpu.simd import I32, I64, at, typed_intrinsic

MAX_DIMENSIONS = 5
HIDDEN_STATES = -1  # the offset of the one buffer that is the caller's tensor


def _record(**fields: Any) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


# A contiguous array that is the same in every run, such as a weight or a cache.
ARRAY = _record(address=np.int64, shape=(np.int32, MAX_DIMENSIONS))
# Activations of [tokens, width], which begin `tokens * offset` floats into a run's scratch memory.
BUFFER = _record(offset=np.int32, width=np.int32)
_WEIGHT = _record(panels=ARRAY, scales_and_biases=ARRAY, depth=np.int64, orders=ARRAY, column_sizes=ARRAY)
# A row of the table. Each handler reads the fields that it needs. A tuple from `arrays.py` keeps its order of fields.
OPERATION = _record(
    handler=np.int64,  # the address of its compiled code
    source=BUFFER,
    target=BUFFER,
    router_logits=BUFFER,
    activation=np.int64,
    accumulate=np.bool_,
    is_rotated=np.bool_,
    norm=_record(vectors=ARRAY, epsilon=np.float64),
    weight=_WEIGHT,
    cache=_record(keys=ARRAY, values=ARRAY),
    rule=_record(convolution=ARRAY, decay_rates=ARRAY, step_biases=ARRAY, norm_weight=ARRAY, epsilon=np.float64),
    states=_record(matrices=ARRAY, history=ARRAY, draft_inputs=ARRAY),
    down=_WEIGHT,
    expert_width=np.int64,
    active=np.int64,
    lora=_record(lines=ARRAY, adapters=ARRAY, pieces=ARRAY, scales=ARRAY, width=np.int64, most_pieces=np.int64),
    first_column=np.int64,
)


class Run(NamedTuple):
    """What changes from one run of a program to the next."""

    x: np.ndarray  # [tokens, width], updated in place
    scratch: np.ndarray  # for the other buffers
    workspace: np.ndarray  # for one operation at a time
    cos_sin: np.ndarray
    slot_mapping: np.ndarray
    attention: MetadataArrays
    states: StateMetadataArrays
    adapter_blocks: AdapterBlocks


def _array(_: Any, record: Any, element: Any, dimensions: Any) -> Any:
    """Return the array that an ARRAY record describes. `element` is its dtype, or any pointer to that."""
    kind = types.Array(element.dtype, dimensions.literal_value, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def field(offset: int, field_type: Any) -> Any:
            return builder.load(cgutils.get_record_member(builder, args[0], offset, field_type), typ=field_type)

        shape = [builder.sext(field(record.offset("shape") + 4 * axis, I32), I64) for axis in range(kind.ndim)]
        itemsize = I64(kind.dtype.bitwidth // 8)
        strides = [itemsize]
        for length in reversed(shape[1:]):
            strides.insert(0, builder.mul(length, strides[0]))
        result = context.make_array(kind)(context, builder)
        data = builder.inttoptr(field(record.offset("address"), I64), result.data.type)
        context.populate_array(result, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
        return result._getvalue()

    return kind(record, element, dimensions), emit


array = intrinsic(prefer_literal=True)(_array)


@typed_intrinsic
def each_element(_: Any, elements: Any) -> Any:
    """Return a null pointer to each dtype of a handler that is compiled for several."""
    pointers = types.Tuple([types.CPointer(dtype) for dtype in elements.dtype])
    return pointers(elements), lambda context, *emit_arguments: context.get_constant_null(pointers)


@routine
def buffer(record: Any, run: Run) -> np.ndarray:
    """Return the [tokens, width] activations that a BUFFER record describes."""
    tokens = len(run.x)
    start = at(run.x, 0) if record.offset == HIDDEN_STATES else at(run.scratch, tokens * record.offset)
    return carray(start, (tokens, types.int64(record.width)))
