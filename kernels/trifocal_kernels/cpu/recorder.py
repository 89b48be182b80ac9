"""Records the operations that a forward function asks for, as a `Program` that one compiled loop runs.

The function is called with a `Recorder` for its kernels and with placeholders for its tensors: once for a context with
adapters, and once for one without. A placeholder is no tensor, so anything that the table could not repeat raises there
and then.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, cast

import numpy as np

from trifocal_kernels.cpu import attention, delta, handlers, linear, rotary, rowwise
from trifocal_kernels.cpu import experts as mixture
from trifocal_kernels.cpu import gate as gating
from trifocal_kernels.cpu import lora as low_rank
from trifocal_kernels.cpu import norm as norms
from trifocal_kernels.cpu.arrays import cache_arrays, norm_arrays, rule_arrays, state_arrays
from trifocal_kernels.cpu.program import Program, Sizes, handler_address
from trifocal_kernels.cpu.table import HIDDEN_STATES, MAX_DIMENSIONS, OPERATION
from trifocal_kernels.operands import (
    Activation,
    DeltaRule,
    Experts,
    ForwardContext,
    KvCache,
    Linear,
    Lora,
    Norm,
    QkNorm,
    StateCache,
)
from trifocal_kernels.reference import Forward

_ALIGNMENT = 16  # floats, so that every buffer is aligned as the scratch memory is
_FLOAT32 = np.dtype(np.float32)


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
    handler: Any
    phases: int
    operands: dict[str, Any]  # by their fields in OPERATION
    dtypes: tuple[np.dtype, ...] = (_FLOAT32,)  # of its weights or its KV cache
    workspace_width: int = 0


class Recorder:
    """Takes the place of `Kernels`: its methods have the same parameters, but only note the call."""

    def __init__(self, has_adapters: bool) -> None:
        placeholders: list[Any] = [object(), object(), object(), object(), object() if has_adapters else None]
        self.context = ForwardContext(*placeholders)
        self.calls: list[_Call] = []
        self.buffers: list[Buffer] = []  # that the calls make, in order

    def linear(self, x: Buffer, layer: Linear, norm: Norm | None = None, residual: Buffer | None = None) -> Buffer:
        _check_width(x, layer.inputs)
        out = self._new_buffer(layer.outputs) if residual is None else residual
        _check_width(out, layer.outputs)
        operands = {
            "source": x,
            "target": out,
            "activation": layer.activation,
            "accumulate": residual is not None,
            "norm": norm_arrays(norm),
            "weight": layer.weight,
        }
        workspace_width = linear.workspace_width(layer.weight)
        self._note(_Call(handlers.linear, linear.PHASES, operands, (layer.weight.panels.dtype,), workspace_width))
        return out

    def add_lora(self, y: Buffer, x: Buffer, lora: Lora, adapters: object) -> None:
        if adapters is None:
            raise RecordingError("`add_lora` needs adapters; call it only if `context.adapters` is not None")
        _check_is_from_context(adapters, self.context.adapters, "adapters")
        _check_width(x, lora.inputs)
        _check_width(y, lora.outputs)
        if y is x:
            raise RecordingError("`add_lora` cannot add to its own input")
        operands = {"source": x, "target": y, "lora": lora.factors}
        self._note(_Call(handlers.add_lora, low_rank.PHASES, operands, (lora.factors.lines.dtype,), lora.factors.width))

    def concatenate(self, parts: Sequence[Buffer]) -> Buffer:
        for part in parts:
            _check_is_buffer(part)
        out = self._new_buffer(sum(part.width for part in parts))
        first_column = 0
        for part in parts:
            operands = {"source": part, "target": out, "first_column": first_column}
            self._note(_Call(handlers.copy_columns, rowwise.PHASES, operands))
            first_column += part.width
        return out

    def activate(self, x: Buffer, activation: Activation) -> Buffer:
        _check_is_buffer(x)
        if activation == Activation.NONE:
            return x
        out = self._new_buffer(rowwise.activated_width(x.width, activation))
        self._note(_Call(handlers.activate, rowwise.PHASES, {"source": x, "target": out, "activation": activation}))
        return out

    def normalize(self, x: Buffer, norm: Norm) -> Buffer:
        _check_width(x, len(norm.weight))
        out = self._new_buffer(x.width)
        self._note(_Call(handlers.normalize, norms.PHASES, {"source": x, "target": out, "norm": norm_arrays(norm)}))
        return out

    def sigmoid_gate(self, x: Buffer, gate: Buffer) -> None:
        _check_is_buffer(x)
        _check_is_buffer(gate)
        if gate.width != 1:
            _check_width(gate, x.width)
        self._note(_Call(handlers.sigmoid_gate, gating.PHASES, {"source": gate, "target": x}))

    def mix_experts(self, x: Buffer, router_logits: Buffer, experts: Experts, residual: Buffer | None = None) -> Buffer:
        _check_width(x, experts.gate_up.inputs)
        _check_width(router_logits, experts.count)
        out = self._new_buffer(x.width) if residual is None else residual
        _check_width(out, x.width)
        operands = {
            "source": x,
            "target": out,
            "router_logits": router_logits,
            "accumulate": residual is not None,
            "weight": experts.gate_up.weight,
            "down": experts.down.weight,
            "expert_width": experts.down.inputs,
            "active": experts.active,
        }
        dtypes = experts.gate_up.weight.panels.dtype, experts.down.weight.panels.dtype
        self._note(_Call(handlers.mix_experts, mixture.PHASES, operands, dtypes, mixture.workspace_width(experts)))
        return out

    def rotate_and_cache(
        self, qkv: Buffer, rotation: object, cache: KvCache, slot_mapping: object, norm: QkNorm | None = None
    ) -> None:
        if rotation is not None:
            _check_is_from_context(rotation, self.context.rotation, "rotation")
        _check_is_from_context(slot_mapping, self.context.slot_mapping, "slot mapping")
        _check_is_buffer(qkv)
        arrays = cache_arrays(cache)
        operands = {"target": qkv, "is_rotated": rotation is not None, "norm": norm_arrays(norm), "cache": arrays}
        self._note(_Call(handlers.rotate_and_cache, rotary.PHASES, operands, (arrays.keys.dtype,)))

    def attend(self, qkv: Buffer, cache: KvCache, metadata: object) -> Buffer:
        _check_is_from_context(metadata, self.context.attention, "attention metadata")
        out = self._new_buffer(qkv.width - 2 * cache.kv_heads * cache.head_dim)
        arrays = cache_arrays(cache)
        operands = {"source": qkv, "target": out, "cache": arrays}
        self._note(_Call(handlers.attend, attention.PHASES, operands, (arrays.keys.dtype,)))
        return out

    def gated_delta(self, x: Buffer, rule: DeltaRule, cache: StateCache, metadata: object) -> Buffer:
        _check_is_from_context(metadata, self.context.states, "state metadata")
        _check_width(x, rule.shape.input_width)
        out = self._new_buffer(rule.shape.output_width)
        operands = {"source": x, "target": out, "rule": rule_arrays(rule), "states": state_arrays(cache)}
        self._note(_Call(handlers.gated_delta, delta.PHASES, operands))
        return out

    def __getattr__(self, name: str) -> NoReturn:
        raise RecordingError(f"Kernels.{name} cannot be recorded; add it to the Recorder, or call it outside `fuse`")

    def _new_buffer(self, width: int) -> Buffer:
        buffer = Buffer(width, first_use=len(self.calls), last_use=len(self.calls))
        self.buffers.append(buffer)
        return buffer

    def _note(self, call: _Call) -> None:
        for operand in call.operands.values():
            if isinstance(operand, Buffer):
                operand.last_use = len(self.calls)
        self.calls.append(call)


def record(forward: Forward, width: int, threads: int) -> Program:
    """Return a program that does what `forward` does to hidden states of [tokens, width]."""
    plain = _record(forward, width, threads, Recorder(has_adapters=False))
    return replace(plain, with_adapters=_record(forward, width, threads, Recorder(has_adapters=True)))


def _record(forward: Forward, width: int, threads: int, recorder: Recorder) -> Program:
    hidden_states = Buffer(width, first_use=0, last_use=0)
    result: object = forward(cast(Any, recorder), cast(Any, hidden_states), recorder.context)
    if result is not hidden_states:
        raise RecordingError("a fused function must add to its hidden states in place, and return them")

    calls = recorder.calls
    sizes = Sizes(
        scratch_width=_assign_offsets(recorder.buffers),
        workspace_width=max((call.workspace_width for call in calls), default=0),
        phases=sum(call.phases for call in calls),
    )
    table = np.zeros(len(calls), OPERATION)
    arrays: list[np.ndarray] = []
    for row, call in zip(table, calls, strict=True):
        row["handler"] = handler_address(call.handler, call.dtypes)
        for name, operand in call.operands.items():
            row[name] = _encode(operand, name, call.dtypes, arrays)
    is_recurrent = any(call.handler is handlers.gated_delta for call in calls)
    return Program(table, arrays, sizes, is_recurrent, threads)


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


def _encode(operand: Any, name: str, dtypes: tuple[np.dtype, ...], arrays: list[np.ndarray]) -> Any:
    """Return an operand as its field of the table holds it. Adds to `arrays` those whose addresses it takes."""
    if isinstance(operand, Buffer):
        return operand.offset, operand.width
    if isinstance(operand, tuple):
        return tuple(_encode(part, name, dtypes, arrays) for part in operand)
    if isinstance(operand, np.ndarray):
        if not operand.flags.c_contiguous:
            raise RecordingError(f"an operation's {name} must be contiguous, but has strides {operand.strides}")
        if operand.dtype not in (*dtypes, _FLOAT32, np.int32):
            raise RecordingError(f"an operation's {name} cannot have the dtype {operand.dtype}")
        arrays.append(operand)
        return operand.ctypes.data, [*operand.shape, *[0] * (MAX_DIMENSIONS - operand.ndim)]
    return operand


def _check_is_buffer(buffer: object) -> None:
    if not isinstance(buffer, Buffer):
        raise RecordingError("an operation can take only the hidden states, or the result of an earlier operation")


def _check_width(buffer: Buffer, width: int) -> None:
    _check_is_buffer(buffer)
    if buffer.width != width:
        raise RecordingError(f"an operation needs activations of width {width}, but is given {buffer.width}")


def _check_is_from_context(given: object, placeholder: object, what: str) -> None:
    if given is not placeholder:
        raise RecordingError(f"an operation can take only the {what} of the forward context")
