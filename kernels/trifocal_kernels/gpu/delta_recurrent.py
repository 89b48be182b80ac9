"""The gated delta rule token by token, in float32, for running sequences. Its cost is to read and write each state."""

import triton
import triton.language as tl
from torch import Tensor

from trifocal_kernels.gpu.delta_inputs import (
    NO_STATE,
    UNALIGNED,
    Sizes,
    convolve,
    inverse_lengths,
    matrix_at,
    read_scalars,
    store_gated,
)
from trifocal_kernels.operands import DeltaRule, StateCache, StateMetadata


def run_recurrent(
    out: Tensor, x: Tensor, rule: DeltaRule, cache: StateCache, metadata: StateMetadata, sizes: Sizes
) -> None:
    """Write the running sequences' outputs and matrices."""
    recur[metadata.running_count, sizes.value_heads](
        out,
        cache.matrices,
        cache.history,
        x,
        rule.convolution,
        rule.decay_rates,
        rule.step_biases,
        rule.norm.weight,
        rule.norm.epsilon,
        metadata.query_starts,
        metadata.sources,
        metadata.destinations,
        metadata.draft_starts,
        metadata.snapshot_mapping,
        SIZES=sizes,
        num_warps=8,
        maxnreg=128,  # so that a multiprocessor holds two programs, and one loads while the other computes
    )


@triton.jit(do_not_specialize_on_alignment=[*UNALIGNED, "decay_rates", "step_biases"])
def recur(
    out: tl.tensor,  # [tokens, output_width]
    matrices: tl.tensor,  # [states, value_heads, key_dim, value_dim]
    history: tl.tensor,  # [states, taps - 1, channels]
    x: tl.tensor,  # [tokens, input_width]
    convolution: tl.tensor,  # [taps, channels]
    decay_rates: tl.tensor,
    step_biases: tl.tensor,
    norm_weight: tl.tensor,
    epsilon: tl.tensor,
    query_starts: tl.tensor,
    sources: tl.tensor,
    destinations: tl.tensor,
    draft_starts: tl.tensor,
    snapshot_mapping: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    """Keep one sequence's matrix for one value head in registers, and take it through the sequence's tokens."""
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    start = tl.load(query_starts + sequence)
    stop = tl.load(query_starts + sequence + 1)
    if start == stop:
        return
    source = tl.load(sources + sequence)
    destination = tl.load(destinations + sequence)
    first_draft = stop - (tl.load(draft_starts + sequence + 1) - tl.load(draft_starts + sequence))

    key_dim = tl.arange(0, SIZES.key_block)
    value_dim = tl.arange(0, SIZES.value_block)
    is_key = key_dim < SIZES.key_dim
    is_value = value_dim < SIZES.value_dim
    query_channel = head // SIZES.group * SIZES.key_dim + key_dim
    key_channel = SIZES.key_column + query_channel
    value_channel = SIZES.value_column + head * SIZES.value_dim + value_dim
    cell = key_dim[:, None] * SIZES.value_dim + value_dim[None, :]
    is_cell = is_key[:, None] & is_value[None, :]

    matrix = tl.load(matrix_at(matrices, source, head, SIZES) + cell, is_cell & (source != NO_STATE), 0.0)
    for index in tl.range(stop - start, disable_licm=True):  # what was hoisted would not fit in the registers
        token = start + index
        query = convolve(x, history, convolution, source, start, token, query_channel, is_key, SIZES)
        key = convolve(x, history, convolution, source, start, token, key_channel, is_key, SIZES)
        value = convolve(x, history, convolution, source, start, token, value_channel, is_value, SIZES)
        query *= inverse_lengths(query)
        key *= inverse_lengths(key)
        strength, log_decay = read_scalars(x, decay_rates, step_biases, token, head, token < stop, SIZES)

        matrix *= tl.exp(log_decay)
        correction = (value - tl.sum(matrix * key[:, None], 0)) * strength
        matrix += key[:, None] * correction[None, :]
        read = tl.sum(matrix * query[:, None], 0)
        store_gated(out, x, norm_weight, epsilon, read[None, :], token, head, token < stop, SIZES)

        snapshot = tl.load(snapshot_mapping + token)
        if snapshot != NO_STATE:
            tl.store(matrix_at(matrices, snapshot, head, SIZES) + cell, matrix, is_cell)
        if (token + 1 == first_draft) & (destination != NO_STATE):
            tl.store(matrix_at(matrices, destination, head, SIZES) + cell, matrix, is_cell)
