"""What both forms of the gated delta rule do around the rule itself: read its inputs, save them, and gate its output.

The value heads of one key head read the same history in different programs. So only `save_inputs` writes a history,
and it is launched last.
"""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from trifocal_kernels import delta_rule, operands
from trifocal_kernels.operands import DeltaShape, StateCache, StateMetadata

NO_STATE = tl.constexpr(operands.NO_STATE)
_L2_EPSILON = tl.constexpr(delta_rule.L2_EPSILON)
_SEARCHED_TOKENS = tl.constexpr(512)  # at a time, for a snapshot
_SAVED_COLUMNS = 512

# A step's integers are parts of one buffer, and so start anywhere.
UNALIGNED = ["query_starts", "sources", "destinations", "draft_starts", "snapshot_mapping"]


@dataclass(frozen=True)
class Sizes:
    """A `DeltaShape` as a constant of the kernels. Triton's cache goes by its `repr`, so it has no properties."""

    key_heads: int
    value_heads: int
    group: int  # value heads for each key head
    key_dim: int
    value_dim: int
    taps: int
    key_column: int  # of the inputs, where the keys start
    value_column: int
    channels: int
    output_width: int
    input_width: int
    key_block: int  # a power of two that holds `key_dim`
    value_block: int
    tap_block: int


@functools.cache
def sizes_of(shape: DeltaShape) -> Sizes:
    return Sizes(
        key_heads=shape.key_heads,
        value_heads=shape.value_heads,
        group=shape.value_heads // shape.key_heads,
        key_dim=shape.key_dim,
        value_dim=shape.value_dim,
        taps=shape.taps,
        key_column=shape.key_heads * shape.key_dim,
        value_column=shape.channels - shape.output_width,
        channels=shape.channels,
        output_width=shape.output_width,
        input_width=shape.input_width,
        key_block=max(16, triton.next_power_of_2(shape.key_dim)),
        value_block=max(16, triton.next_power_of_2(shape.value_dim)),
        tap_block=triton.next_power_of_2(shape.taps),
    )


@triton.jit
def _read_channels(
    x: tl.tensor,  # [tokens, input_width]
    history: tl.tensor,  # [states, taps - 1, channels]
    source: tl.tensor,
    start: tl.tensor,  # the sequence's first token. Those before it are in the history.
    token: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,  # in the shape of the result, to which `token` and `channel` broadcast
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Return inputs of the convolution, in float32."""
    new = tl.load(x + token.to(tl.int64) * SIZES.input_width + channel, exists & (token >= start), 0.0)
    row = (source.to(tl.int64) + 1) * (SIZES.taps - 1) + token - start
    old = tl.load(history + row * SIZES.channels + channel, exists & (token < start) & (source != NO_STATE), 0.0)
    return new.to(tl.float32) + old


@triton.jit
def convolve(
    x: tl.tensor,
    history: tl.tensor,
    convolution: tl.tensor,  # [taps, channels]
    source: tl.tensor,
    start: tl.tensor,
    token: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Return channels of tokens after the convolution and its activation, or 0 where they do not exist."""
    sums = tl.zeros(exists.shape, tl.float32)
    for tap in range(SIZES.taps):  # unrolled, every thread of `recur` would convolve all that it needs by itself
        inputs = _read_channels(x, history, source, start, token - (SIZES.taps - 1) + tap, channel, exists, SIZES)
        sums += inputs * tl.load(convolution + tap * SIZES.channels + channel, channel < SIZES.channels, 0.0)
    return _silu(sums)


@triton.jit
def read_scalars(
    x: tl.tensor,
    decay_rates: tl.tensor,
    step_biases: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    exists: tl.tensor,
    SIZES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a value head's write strength and the logarithm of its decay. Both are 0 where there is no token."""
    scalars = x + token.to(tl.int64) * SIZES.input_width + (SIZES.channels + SIZES.output_width) + head
    strength = tl.sigmoid(tl.load(scalars, exists, 0.0).to(tl.float32))
    step = tl.load(scalars + SIZES.value_heads, exists, 0.0).to(tl.float32) + tl.load(step_biases + head)
    softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
    return tl.where(exists, strength, 0.0), tl.where(exists, -tl.load(decay_rates + head) * softplus, 0.0)


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def inverse_lengths(vectors: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(vectors * vectors, -1, keep_dims=True) + _L2_EPSILON)


@triton.jit
def store_gated(
    out: tl.tensor,  # [tokens, output_width]
    x: tl.tensor,
    norm_weight: tl.tensor,  # [value_dim]
    epsilon: tl.tensor,
    read: tl.tensor,  # [rows, value_block]: what queries of length 1 read from the state
    token: tl.tensor,  # [rows, 1]
    head: tl.tensor,
    is_token: tl.tensor,  # [rows, 1]
    SIZES: tl.constexpr,
) -> None:
    """Scale, normalise and gate one head's outputs, and store them."""
    dim = tl.arange(0, SIZES.value_block)[None, :]
    exists = is_token & (dim < SIZES.value_dim)
    column = head * SIZES.value_dim + dim
    read *= SIZES.key_dim**-0.5
    read *= tl.rsqrt(tl.sum(read * read, 1, keep_dims=True) / SIZES.value_dim + epsilon)
    read *= tl.load(norm_weight + dim, dim < SIZES.value_dim, 0.0)
    gate = tl.load(x + token.to(tl.int64) * SIZES.input_width + SIZES.channels + column, exists, 0.0)
    tl.store(out + token.to(tl.int64) * SIZES.output_width + column, read * _silu(gate.to(tl.float32)), exists)


@triton.jit
def matrix_at(matrices: tl.tensor, state: tl.tensor, head: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    return matrices + (state.to(tl.int64) * SIZES.value_heads + head) * (SIZES.key_dim * SIZES.value_dim)


@triton.jit
def next_snapshot(snapshot_mapping: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Return the first token from `start` on after which a snapshot is wanted, or `stop`."""
    found = stop
    while start < found:
        token = start + tl.arange(0, _SEARCHED_TOKENS)
        is_wanted = tl.load(snapshot_mapping + token, token < stop, NO_STATE) != NO_STATE
        found = tl.min(tl.where(is_wanted, token, stop), 0)
        start += _SEARCHED_TOKENS
    return found


def save_histories_and_drafts(x: Tensor, cache: StateCache, metadata: StateMetadata, sizes: Sizes) -> None:
    save_inputs[len(metadata.sources), triton.cdiv(sizes.input_width, _SAVED_COLUMNS)](
        cache.history,
        cache.draft_inputs,
        x,
        metadata.query_starts,
        metadata.sources,
        metadata.destinations,
        metadata.draft_starts,
        metadata.snapshot_mapping,
        SIZES=sizes,
        BLOCK=_SAVED_COLUMNS,
    )


@triton.jit(do_not_specialize_on_alignment=UNALIGNED)
def save_inputs(
    history: tl.tensor,  # [states, taps - 1, channels]
    draft_inputs: tl.tensor,  # [drafted tokens, input_width]
    x: tl.tensor,  # [tokens, input_width]
    query_starts: tl.tensor,
    sources: tl.tensor,
    destinations: tl.tensor,
    draft_starts: tl.tensor,
    snapshot_mapping: tl.tensor,
    SIZES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Save a block of the columns of one sequence's drafts, and of its snapshots' and its destination's histories."""
    sequence = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    start = tl.load(query_starts + sequence)
    stop = tl.load(query_starts + sequence + 1)
    if start == stop:
        return

    first_saved = tl.load(draft_starts + sequence)
    drafts = tl.load(draft_starts + sequence + 1) - first_saved
    is_input = column < SIZES.input_width
    for draft in range(drafts):
        inputs = tl.load(x + (stop - drafts + draft).to(tl.int64) * SIZES.input_width + column, is_input)
        tl.store(draft_inputs + (first_saved + draft).to(tl.int64) * SIZES.input_width + column, inputs, is_input)

    source = tl.load(sources + sequence)
    token = next_snapshot(snapshot_mapping, start, stop)
    while token < stop:
        _save_history(history, x, source, tl.load(snapshot_mapping + token), start, token + 1, column, SIZES)
        token = next_snapshot(snapshot_mapping, token + 1, stop)
    _save_history(history, x, source, tl.load(destinations + sequence), start, stop - drafts, column, SIZES)


@triton.jit
def _save_history(
    history: tl.tensor,
    x: tl.tensor,
    source: tl.tensor,
    state: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    channel: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    row = tl.arange(0, SIZES.tap_block)[:, None]
    exists = (row < SIZES.taps - 1) & (channel < SIZES.channels) & (state != NO_STATE)
    inputs = _read_channels(x, history, source, start, stop - (SIZES.taps - 1) + row, channel, exists, SIZES)
    tl.debug_barrier()  # the rows may move up in place, and another thread may have yet to read one
    tl.store(history + (state.to(tl.int64) * (SIZES.taps - 1) + row) * SIZES.channels + channel, inputs, exists)
