"""Paged attention, for decoding, prefill and vision towers alike."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["table_width"])
def attend(
    out: tl.tensor,  # [tokens, KV_HEADS * GROUP * HEAD_DIM]
    log_totals: tl.tensor,  # None, or to split the keys [tokens, heads, splits]; `out` is then [..., splits, HEAD_DIM]
    qkv: tl.tensor,  # [tokens, KV_HEADS * (GROUP + 2) * HEAD_DIM]
    keys: tl.tensor,  # [pages, PAGE_SIZE, KV_HEADS, HEAD_DIM]
    values: tl.tensor,
    query_starts: tl.tensor,  # [sequences + 1]
    key_counts: tl.tensor,  # [sequences]
    page_table: tl.tensor,  # [sequences, table_width]
    table_width: tl.tensor,
    scale: tl.tensor,  # includes log2(e)
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each key head
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    CAUSAL: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Compute attention with an online softmax, as in FlashAttention. A program has (queries, sequence, key head).

    The heads that share a key head are rows of one block, so that a decode step reads its keys once.
    A decode step of few sequences has too few such programs to fill a GPU. Its one block of queries then gets
    a program for each split of the keys (split-KV), and `join_splits` finishes.
    """
    first = tl.program_id(0) * BLOCK_Q
    sequence = tl.program_id(1)
    kv_head = tl.program_id(2)
    if log_totals is not None:
        first = tl.program_id(0) * 0
    start = tl.load(query_starts + sequence)
    tokens = tl.load(query_starts + sequence + 1) - start
    if first >= tokens * GROUP:
        return
    length = tl.load(key_counts + sequence)
    rows = first + tl.arange(0, BLOCK_Q)
    dims = tl.arange(0, BLOCK_D)
    token = rows // GROUP
    last_visible = length - tokens + token
    if CAUSAL:
        length = tl.minimum(length, length - tokens + (first + BLOCK_Q - 1) // GROUP + 1)
    begin = tl.program_id(0) * 0
    if log_totals is not None:
        span = tl.cdiv(length, tl.num_programs(0) * BLOCK_K) * BLOCK_K
        begin = tl.program_id(0) * span
        length = tl.minimum(length, begin + span)

    row = (start + token).to(tl.int64)[:, None]
    columns = (kv_head * GROUP + rows % GROUP)[:, None] * HEAD_DIM + dims[None, :]
    is_query = (token < tokens)[:, None] & (dims < HEAD_DIM)[None, :]
    query = tl.load(qkv + row * (KV_HEADS * (GROUP + 2) * HEAD_DIM) + columns, is_query, 0.0)

    highest = tl.full([BLOCK_Q], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    accumulator = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for block in range(begin, length, BLOCK_K):
        index = block + tl.arange(0, BLOCK_K)
        exists = index < length
        page = tl.load(page_table + sequence * table_width + index // PAGE_SIZE, exists, 0).to(tl.int64)
        stored = ((page * PAGE_SIZE + index % PAGE_SIZE) * KV_HEADS + kv_head)[:, None] * HEAD_DIM + dims[None, :]
        is_stored = exists[:, None] & (dims < HEAD_DIM)[None, :]
        key = tl.load(keys + stored, is_stored, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        visible = exists[None, :]
        if CAUSAL:
            visible = visible & (index[None, :] <= last_visible[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp2(scores - new_highest[:, None])
        rescale = tl.exp2(highest - new_highest)
        value = tl.load(values + stored, is_stored, 0.0)
        accumulator = tl.dot(weights.to(value.dtype), value, accumulator * rescale[:, None], input_precision="ieee")
        total = total * rescale + tl.sum(weights, 1)
        highest = new_highest

    out_row = (start + token).to(tl.int64) * (KV_HEADS * GROUP) + kv_head * GROUP + rows % GROUP
    total = tl.maximum(total, 1e-30)  # which is at least 1, unless the split had no keys
    if log_totals is not None:
        out_row = out_row * tl.num_programs(0) + tl.program_id(0)
        tl.store(log_totals + out_row, highest + tl.log2(total), token < tokens)
    tl.store(out + out_row[:, None] * HEAD_DIM + dims[None, :], accumulator / total[:, None], is_query)


@triton.jit(do_not_specialize=["splits"])
def join_splits(
    out: tl.tensor,  # [tokens * heads, HEAD_DIM]
    parts: tl.tensor,  # [tokens * heads, splits, HEAD_DIM]
    log_totals: tl.tensor,  # [tokens * heads, splits]
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Average the splits' results, each weighted by its share of the softmax."""
    head = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, BLOCK_SPLITS)
    dims = tl.arange(0, BLOCK_D)
    part = head * splits + split
    logs = tl.load(log_totals + part, split < splits, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    exists = (split < splits)[:, None] & (dims < HEAD_DIM)[None, :]
    values = tl.load(parts + part[:, None] * HEAD_DIM + dims[None, :], exists, 0.0)
    tl.store(out + head * HEAD_DIM + dims, tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0), dims < HEAD_DIM)
