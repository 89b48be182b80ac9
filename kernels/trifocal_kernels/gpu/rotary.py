"""Rotary position embeddings (M-RoPE), fused with the write of keys and values into their pages."""

import triton
import triton.language as tl
from torch import Tensor

from trifocal_kernels.operands import KvCache, QkNorm, Rotation

_BLOCK_HEADS = 16


def rotate_into_pages(
    qkv: Tensor, rotation: Rotation | None, cache: KvCache, slot_mapping: Tensor, norm: QkNorm | None
) -> None:
    """Compute `Kernels.rotate_and_cache`."""
    all_heads = qkv.shape[1] // cache.head_dim
    rotate_and_cache[len(qkv), triton.cdiv(all_heads, _BLOCK_HEADS)](
        qkv,
        cache.keys,
        cache.values,
        slot_mapping,
        norms=norm.weights if norm else None,
        epsilon=norm.epsilon if norm else 0.0,
        HEADS=all_heads - 2 * cache.kv_heads,
        KV_HEADS=cache.kv_heads,
        **_angle_arguments(rotation, cache.head_dim),
    )


def rotate_in_place(qkv: Tensor, rotation: Rotation, heads: int, head_dim: int) -> None:
    """Rotate the queries and the keys of [tokens, 3 * heads * head_dim] where they stand."""
    rotate_and_cache[len(qkv), triton.cdiv(2 * heads, _BLOCK_HEADS)](
        qkv,
        keys=None,
        values=None,
        slot_mapping=None,
        norms=None,
        epsilon=0.0,
        HEADS=heads,
        KV_HEADS=heads,
        **_angle_arguments(rotation, head_dim),
    )


def _angle_arguments(rotation: Rotation | None, head_dim: int) -> dict[str, Tensor | int | None]:
    return {
        "positions": rotation.positions if rotation else None,
        "frequencies": rotation.frequencies if rotation else None,
        "axes": rotation.axes if rotation else None,
        "axis_stride": rotation.positions.stride(0) if rotation else 0,
        "HALF": head_dim // 2,
        "PAIRS": len(rotation.frequencies) if rotation else head_dim // 2,
        "BLOCK_HEADS": _BLOCK_HEADS,
        "BLOCK_HALF": triton.next_power_of_2(head_dim // 2),
    }


@triton.jit(do_not_specialize=["axis_stride"], do_not_specialize_on_alignment=["slot_mapping", "positions"])
def rotate_and_cache(
    qkv: tl.tensor,  # [tokens, (HEADS + 2 * KV_HEADS) * 2 * HALF]
    keys: tl.tensor,  # [slots, KV_HEADS, 2 * HALF], or None to leave the keys and the values in `qkv`
    values: tl.tensor,
    slot_mapping: tl.tensor,  # [tokens]
    positions: tl.tensor,  # [3, tokens], or None for no rotation
    frequencies: tl.tensor,  # [PAIRS]
    axes: tl.tensor,  # [PAIRS]
    axis_stride: tl.tensor,
    norms: tl.tensor,  # [2, 2 * HALF], or None for no norm of each head
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,  # that turn
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Rotate and store one block of one token's heads in each program. The heads of `qkv` are numbered in one run."""
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    exists = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
    if keys is None:
        exists = exists & (head < HEADS + KV_HEADS)
    is_query = exists & (head < HEADS)
    is_key = exists & (head >= HEADS) & (head < HEADS + KV_HEADS)
    is_value = exists & (head >= HEADS + KV_HEADS)

    low_dim = pair
    high_dim = pair + HALF
    if PAIRS < HALF:  # the dimensions that stay are paired up too, and turn by an angle of 0
        low_dim = tl.where(pair < PAIRS, pair, pair + PAIRS)
        high_dim = tl.where(pair < PAIRS, pair + PAIRS, pair + HALF)

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * (2 * HALF)
    low = tl.load(source + low_dim, exists, 0.0).to(tl.float32)
    high = tl.load(source + high_dim, exists, 0.0).to(tl.float32)
    if keys is not None:
        stored = (tl.load(slot_mapping + token).to(tl.int64) * KV_HEADS + head - HEADS) * (2 * HALF)
        tl.store(values + stored - KV_HEADS * 2 * HALF + low_dim, low, is_value)
        tl.store(values + stored - KV_HEADS * 2 * HALF + high_dim, high, is_value)

    if norms is not None:
        weights = norms + tl.where(head < HEADS, 0, 2 * HALF)
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low = low * scale * tl.load(weights + low_dim, exists, 0.0)
        high = high * scale * tl.load(weights + high_dim, exists, 0.0)
    if positions is not None:
        position = tl.load(positions + tl.load(axes + pair, pair < PAIRS, 0) * axis_stride + token)
        angle = position.to(tl.float32) * tl.load(frequencies + pair, pair < PAIRS, 0.0)
        cos = tl.cos(angle)
        sin = tl.sin(angle)
        low, high = low * cos - high * sin, high * cos + low * sin
    if keys is None:
        tl.store(source + low_dim, low, exists)
        tl.store(source + high_dim, high, exists)
    else:
        tl.store(source + low_dim, low, is_query)
        tl.store(source + high_dim, high, is_query)
        tl.store(keys + stored + low_dim, low, is_key)
        tl.store(keys + stored + high_dim, high, is_key)
