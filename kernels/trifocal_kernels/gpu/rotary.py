"""Rotary position embeddings (M-RoPE), fused with the write of keys and values into their pages."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["axis_stride"])
def rotate_and_cache(
    qkv: tl.tensor,  # [tokens, (HEADS + 2 * KV_HEADS) * 2 * HALF]
    keys: tl.tensor,  # [slots, KV_HEADS, 2 * HALF]
    values: tl.tensor,
    slot_mapping: tl.tensor,  # [tokens]
    positions: tl.tensor,  # [3, tokens], or None for no rotation
    frequencies: tl.tensor,  # [HALF]
    axes: tl.tensor,  # [HALF]
    axis_stride: tl.tensor,
    norms: tl.tensor,  # [2, 2 * HALF], or None for no norm of each head
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Rotate and store one block of one token's heads in each program. The heads of `qkv` are numbered in one run."""
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    exists = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
    is_query = exists & (head < HEADS)
    is_key = exists & (head >= HEADS) & (head < HEADS + KV_HEADS)
    is_value = exists & (head >= HEADS + KV_HEADS)

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * (2 * HALF) + pair
    low = tl.load(source, exists, 0.0).to(tl.float32)
    high = tl.load(source + HALF, exists, 0.0).to(tl.float32)
    stored = (tl.load(slot_mapping + token).to(tl.int64) * KV_HEADS + head - HEADS) * (2 * HALF) + pair
    tl.store(values + stored - KV_HEADS * 2 * HALF, low, is_value)
    tl.store(values + stored - KV_HEADS * 2 * HALF + HALF, high, is_value)

    if norms is not None:
        weights = norms + tl.where(head < HEADS, 0, 2 * HALF) + pair
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low = low * scale * tl.load(weights, exists, 0.0)
        high = high * scale * tl.load(weights + HALF, exists, 0.0)
    if positions is not None:
        position = tl.load(positions + tl.load(axes + pair, pair < HALF, 0) * axis_stride + token)
        angle = position.to(tl.float32) * tl.load(frequencies + pair, pair < HALF, 0.0)
        cos = tl.cos(angle)
        sin = tl.sin(angle)
        low, high = low * cos - high * sin, high * cos + low * sin
    if norms is not None or positions is not None:
        tl.store(source, low, is_query)
        tl.store(source + HALF, high, is_query)
    tl.store(keys + stored, low, is_key)
    tl.store(keys + stored + HALF, high, is_key)
