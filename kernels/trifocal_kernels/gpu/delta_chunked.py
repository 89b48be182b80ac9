"""The gated delta rule for prompts, as matrix products over chunks of tokens: the UT form of "Gated Delta Networks".

Let S be the state before a chunk, and the rows of Q, K and V its tokens. Token i has the write strength b[i], and the
state fades by d[i] up to it, so by D[i, j] = d[i] / d[j] since an earlier token j. Each token's correction depends
on those before it, and all of them together solve a triangular system:

    corrections = (I + below the diagonal(b * D * K K'))^-1 b (V - d * K S)
    reads       = d * Q S + (D * Q K') corrections
    next S      = d[last] S + K' (D[last] * corrections)

The inverse and D * Q K' do not depend on S. So all is done for every chunk at once, but for `scan_chunks`, in which the
columns of S are independent. Its products round S to the activations' dtype, but what it carries on stays float32.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trifocal_kernels.gpu.card import Card
from trifocal_kernels.gpu.delta_inputs import (
    NO_STATE,
    UNALIGNED,
    Sizes,
    convolve,
    inverse_lengths,
    matrix_at,
    next_snapshot,
    read_scalars,
    store_gated,
)
from trifocal_kernels.operands import DeltaRule, StateCache, StateMetadata


class _Tile(NamedTuple):
    tokens: int  # of a chunk
    columns: int  # of a state, for each program of the scan
    warps: int
    stages: int


def _tile(card: Card, dtype: torch.dtype, sizes: Sizes) -> _Tile:
    """Return a tile that fits the registers with heads of 128, and a multiprocessor twice if one prompt needs that."""
    if not card.has_triton_tensor_cores(dtype):
        return _Tile(16, columns=16, warps=8, stages=1)
    columns = 16 if sizes.output_width <= 16 * card.multiprocessors else 32
    if card.capability == 90:  # Hopper reads the operands from shared memory
        return _Tile(64, columns, warps=4, stages=2)
    return _Tile(32, columns, warps=4, stages=2)


def run_chunked(
    out: Tensor, x: Tensor, rule: DeltaRule, cache: StateCache, metadata: StateMetadata, sizes: Sizes, card: Card
) -> None:
    """Write the outputs and the matrices of the sequences after the running ones."""
    tile = _tile(card, x.dtype, sizes)
    query_starts = metadata.query_starts[metadata.running_count :]
    sources = metadata.sources[metadata.running_count :]
    prompts = len(sources)
    chunks = len(x) // tile.tokens + prompts  # see `_find_chunk`
    heads = sizes.value_heads
    constants = {"SIZES": sizes, "CHUNK": tile.tokens}

    mixed = x.new_empty(len(x), sizes.channels)
    convolve_chunks[chunks, 2 * sizes.key_heads + heads](
        mixed,
        x,
        cache.history,
        rule.convolution,
        query_starts,
        sources,
        prompts,
        **constants,
        BLOCK=max(sizes.key_block, sizes.value_block),
        num_warps=8,
    )
    inverses = x.new_empty(heads, len(x), tile.tokens)
    scores = torch.empty_like(inverses)
    log_decays = x.new_empty(heads, len(x), dtype=torch.float32)
    solve_chunks[chunks, heads](
        inverses,
        scores,
        log_decays,
        mixed,
        x,
        rule.decay_rates,
        rule.step_biases,
        query_starts,
        prompts,
        len(x),
        **constants,
        LEVELS=tile.tokens.bit_length() - 1,
        num_warps=tile.warps,
    )
    scan_chunks[triton.cdiv(sizes.value_dim, tile.columns), heads, prompts](
        out,
        cache.matrices,
        inverses,
        scores,
        log_decays,
        mixed,
        query_starts,
        sources,
        metadata.destinations[metadata.running_count :],
        metadata.snapshot_mapping,
        len(x),
        **constants,
        COLUMNS=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    gate_chunks[chunks, heads](
        out, x, rule.norm.weight, rule.norm.epsilon, query_starts, prompts, **constants, num_warps=8
    )


@triton.jit
def _find_chunk(
    query_starts: tl.tensor, prompts: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's prompt, its chunk's first token, and the prompt's end. Some programs get no tokens.

    The chunks of prompt p are numbered from `query_starts[p] // CHUNK + p`, which leaves room for all, with no plan.
    """
    chunk = tl.program_id(0)
    low = tl.full([], 0, tl.int32)
    high = prompts
    while high - low > 1:
        middle = (low + high) // 2
        has_begun = tl.load(query_starts + middle) // CHUNK + middle <= chunk
        low = tl.where(has_begun, middle, low)
        high = tl.where(has_begun, high, middle)
    start = tl.load(query_starts + low)
    stop = tl.load(query_starts + low + 1)
    index = chunk - (start // CHUNK + low)
    return low, tl.where(index < 0, stop, start + index * CHUNK), stop


@triton.jit(do_not_specialize=["prompts"], do_not_specialize_on_alignment=UNALIGNED)
def convolve_chunks(
    mixed: tl.tensor,  # [tokens, channels]: the queries and the keys, each of length 1, and the values
    x: tl.tensor,  # [tokens, input_width]
    history: tl.tensor,  # [states, taps - 1, channels]
    convolution: tl.tensor,  # [taps, channels]
    query_starts: tl.tensor,
    sources: tl.tensor,
    prompts: tl.tensor,
    SIZES: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Convolve one chunk of one head in each program. The heads of queries, keys and values are numbered in one run."""
    prompt, first, stop = _find_chunk(query_starts, prompts, CHUNK)
    if first >= stop:
        return
    start = tl.load(query_starts + prompt)
    source = tl.load(sources + prompt)
    value_head = tl.program_id(1) - 2 * SIZES.key_heads
    is_value = value_head >= 0
    column = tl.where(is_value, SIZES.value_column + value_head * SIZES.value_dim, tl.program_id(1) * SIZES.key_dim)
    dim = tl.arange(0, BLOCK)[None, :]
    channel = column + dim
    token = first + tl.arange(0, CHUNK)[:, None]
    exists = (token < stop) & (dim < tl.where(is_value, SIZES.value_dim, SIZES.key_dim))

    heads = convolve(x, history, convolution, source, start, token, channel, exists, SIZES)
    if not is_value:
        heads *= inverse_lengths(heads)
    tl.store(mixed + token.to(tl.int64) * SIZES.channels + channel, heads, exists)


@triton.jit(
    do_not_specialize=["prompts", "tokens"], do_not_specialize_on_alignment=[*UNALIGNED, "decay_rates", "step_biases"]
)
def solve_chunks(
    inverses: tl.tensor,  # [value_heads, tokens, CHUNK]: with b
    scores: tl.tensor,  # [value_heads, tokens, CHUNK]: D * Q K'
    log_decays: tl.tensor,  # [value_heads, tokens]: the logarithm of d
    mixed: tl.tensor,
    x: tl.tensor,
    decay_rates: tl.tensor,
    step_biases: tl.tensor,
    query_starts: tl.tensor,
    prompts: tl.tensor,
    tokens: tl.tensor,
    SIZES: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,  # log2(CHUNK)
) -> None:
    """Compute what does not depend on the state, for one chunk of one value head in each program."""
    _, first, stop = _find_chunk(query_starts, prompts, CHUNK)
    if first >= stop:
        return
    head = tl.program_id(1)
    index = tl.arange(0, CHUNK)
    token = first + index
    is_token = token < stop
    row = head.to(tl.int64) * tokens + token
    cell = row[:, None] * CHUNK + index[None, :]

    strength, log_steps = read_scalars(x, decay_rates, step_biases, token, head, is_token, SIZES)
    log_decay = tl.cumsum(log_steps, 0)
    tl.store(log_decays + row, log_decay, is_token)
    decays = tl.exp(tl.where(index[:, None] >= index[None, :], log_decay[:, None] - log_decay[None, :], float("-inf")))

    query = _load_queries_or_keys(mixed, token, is_token, head, SIZES)
    key = _load_queries_or_keys(mixed + SIZES.key_column, token, is_token, head, SIZES)
    tl.store(scores + cell, decays * tl.dot(query, tl.trans(key), input_precision="ieee"), is_token[:, None])
    system = strength[:, None] * decays * tl.dot(key, tl.trans(key), input_precision="ieee")
    # No entry of the system or of its inverse is above 1, so float16 holds them, and more finely than bfloat16.
    inverse = _invert(system.to(tl.float32 if key.dtype == tl.float32 else tl.float16), CHUNK, LEVELS)
    tl.store(inverses + cell, inverse * strength[None, :], is_token[:, None])


@triton.jit
def _invert(system: tl.tensor, CHUNK: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """Invert the identity plus what `system` has below its diagonal, by doubling the inverted blocks on the diagonal.

    The inverse of [[A, 0], [C, B]] has -B^-1 C A^-1 in the place of C. Unlike a series of powers, this stays small.
    """
    row = tl.arange(0, CHUNK)[:, None]
    column = tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row > column) & (row ^ column == 1), -system.to(tl.float32), 0.0))
    for level in range(1, LEVELS):
        corners = tl.where((row > column) & ((row ^ column) >> level == 1), -system, 0.0).to(system.dtype)
        blocks = inverse.to(system.dtype)
        left = tl.dot(blocks, corners, input_precision="ieee")
        inverse = tl.dot(left.to(system.dtype), blocks, inverse, input_precision="ieee")
    return inverse


@triton.jit
def _load_queries_or_keys(
    columns: tl.tensor, token: tl.tensor, is_token: tl.tensor, value_head: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    dim = tl.arange(0, SIZES.key_block)[None, :]
    at = token.to(tl.int64)[:, None] * SIZES.channels + value_head // SIZES.group * SIZES.key_dim + dim
    return tl.load(columns + at, is_token[:, None] & (dim < SIZES.key_dim), 0.0)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=UNALIGNED)
def scan_chunks(
    out: tl.tensor,  # [tokens, output_width]: the reads
    matrices: tl.tensor,  # [states, value_heads, key_dim, value_dim]
    inverses: tl.tensor,
    scores: tl.tensor,
    log_decays: tl.tensor,
    mixed: tl.tensor,
    query_starts: tl.tensor,
    sources: tl.tensor,
    destinations: tl.tensor,
    snapshot_mapping: tl.tensor,
    tokens: tl.tensor,
    SIZES: tl.constexpr,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Take some columns of one prompt's matrix for one value head through the prompt's chunks.

    The state at a snapshot is that after its chunk cut short. Each pass of the outer loop runs up to one, or to the
    end. The inner loop then has no branch, and can load ahead.
    """
    head = tl.program_id(1)
    prompt = tl.program_id(2)
    start = tl.load(query_starts + prompt)
    stop = tl.load(query_starts + prompt + 1)
    if start == stop:
        return
    inverses += head.to(tl.int64) * tokens * CHUNK
    scores += head.to(tl.int64) * tokens * CHUNK
    log_decays += head.to(tl.int64) * tokens
    key_dim = tl.arange(0, SIZES.key_block)[:, None]
    value_dim = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cell = key_dim * SIZES.value_dim + value_dim
    is_cell = (key_dim < SIZES.key_dim) & (value_dim < SIZES.value_dim)
    index = tl.arange(0, CHUNK)

    source = tl.load(sources + prompt)
    matrix = tl.load(matrix_at(matrices, source, head, SIZES) + cell, is_cell & (source != NO_STATE), 0.0)
    done = start  # the tokens before this are in `matrix`
    snapshot = start - 1
    while snapshot < stop:
        snapshot = next_snapshot(snapshot_mapping, snapshot + 1, stop)
        target = tl.where(snapshot < stop, start + (snapshot - start) // CHUNK * CHUNK, stop)
        for first in range(done, target, CHUNK):
            token = first + index
            is_token = token < stop
            query = _load_queries_or_keys(mixed, token, is_token, head, SIZES)
            score = tl.load(scores + token[:, None] * CHUNK + index[None, :], is_token[:, None], 0.0)
            decay = tl.exp(tl.load(log_decays + token, is_token, 0.0))
            read = decay[:, None] * tl.dot(query, matrix.to(query.dtype), input_precision="ieee")
            matrix, corrections = _advance(
                matrix, inverses, log_decays, mixed, first, stop, head, value_dim, SIZES, CHUNK
            )
            read = tl.dot(score, corrections.to(score.dtype), read, input_precision="ieee")
            at = token.to(tl.int64)[:, None] * SIZES.output_width + head * SIZES.value_dim + value_dim
            tl.store(out + at, read, is_token[:, None] & (value_dim < SIZES.value_dim))
        done = target
        if snapshot < stop:
            then, _ = _advance(matrix, inverses, log_decays, mixed, done, snapshot + 1, head, value_dim, SIZES, CHUNK)
            tl.store(matrix_at(matrices, tl.load(snapshot_mapping + snapshot), head, SIZES) + cell, then, is_cell)

    destination = tl.load(destinations + prompt)
    tl.store(matrix_at(matrices, destination, head, SIZES) + cell, matrix, is_cell & (destination != NO_STATE))


@triton.jit
def _advance(
    matrix: tl.tensor,  # [key_block, columns]
    inverses: tl.tensor,
    log_decays: tl.tensor,
    mixed: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    head: tl.tensor,
    value_dim: tl.tensor,  # [1, columns]
    SIZES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the matrix after those of a chunk's tokens that come before `stop`, and their corrections."""
    index = tl.arange(0, CHUNK)
    token = first + index
    is_token = token < stop
    key = _load_queries_or_keys(mixed + SIZES.key_column, token, is_token, head, SIZES)
    at = token.to(tl.int64)[:, None] * SIZES.channels + SIZES.value_column + head * SIZES.value_dim + value_dim
    value = tl.load(mixed + at, is_token[:, None] & (value_dim < SIZES.value_dim), 0.0)
    inverse = tl.load(inverses + token[:, None] * CHUNK + index[None, :], is_token[:, None], 0.0)
    log_decay = tl.load(log_decays + token, is_token, 0.0)
    last_log_decay = tl.load(log_decays + tl.minimum(first + CHUNK, stop) - 1)

    lacking = value - tl.exp(log_decay)[:, None] * tl.dot(key, matrix.to(key.dtype), input_precision="ieee")
    corrections = tl.dot(inverse, lacking.to(key.dtype), input_precision="ieee")
    faded = (tl.exp(last_log_decay - log_decay)[:, None] * corrections).to(key.dtype)
    return tl.dot(tl.trans(key), faded, matrix * tl.exp(last_log_decay), input_precision="ieee"), corrections


@triton.jit(do_not_specialize=["prompts"], do_not_specialize_on_alignment=UNALIGNED)
def gate_chunks(
    out: tl.tensor,
    x: tl.tensor,
    norm_weight: tl.tensor,
    epsilon: tl.tensor,
    query_starts: tl.tensor,
    prompts: tl.tensor,
    SIZES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Turn the reads of one chunk and one value head into outputs, in place."""
    _, first, stop = _find_chunk(query_starts, prompts, CHUNK)
    head = tl.program_id(1)
    token = first + tl.arange(0, CHUNK)[:, None]
    dim = tl.arange(0, SIZES.value_block)[None, :]
    at = token.to(tl.int64) * SIZES.output_width + head * SIZES.value_dim + dim
    read = tl.load(out + at, (token < stop) & (dim < SIZES.value_dim), 0.0).to(tl.float32)
    store_gated(out, x, norm_weight, epsilon, read, token, head, token < stop, SIZES)
