"""A decoder's paged, causal attention. `attention_plan.py` says which program does what."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trifocal_kernels.gpu.attention_plan import Plan, Run, make_plan, read_sequence, read_task
from trifocal_kernels.gpu.card import Card
from trifocal_kernels.operands import AttentionMetadata, KvCache

# A long sequence is split into enough programs to fill the GPU: so many for each multiprocessor.
_DECODE_PROGRAMS = 2  # which keep the memory busy
_CHUNK_PROGRAMS = 1  # which takes all its registers
_MIN_DECODE_SPLIT_KEYS = 64
_MIN_CHUNK_SPLIT_KEYS = 512  # more, since a chunk's parts are larger
_JOIN_ROWS = 4
_JOIN_SPLITS = 16
_LOWEST = tl.constexpr(-1e30)  # a score below all others. Minus infinity would give NaN for a query that sees no key.


class _Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def _tiles(card: Card, dtype: torch.dtype, group: int, head_dim: int) -> tuple[_Tile, _Tile]:
    """Return the tiles for decoding and for chunks. With heads up to 256 they fit registers and shared memory."""
    decode_rows = max(16, triton.next_power_of_2(group))
    is_wide = head_dim > 128
    if not card.has_triton_tensor_cores(dtype):  # a thread then holds whole rows and columns of the operands
        if is_wide:
            return _Tile(decode_rows, keys=16, warps=8, stages=1), _Tile(16, keys=16, warps=8, stages=1)
        return _Tile(decode_rows, keys=16, warps=4, stages=1), _Tile(32, keys=32, warps=8, stages=1)
    # A key's address depends on a load from the page table, so it takes five stages to have two blocks on their way.
    keys = 64 if card.capability == 90 else 32  # Hopper has more shared memory, and reads the queries from there
    chunk_rows = 128
    if is_wide:
        keys //= 2
        chunk_rows = 128 if card.capability == 90 else 64
    return _Tile(decode_rows, keys, warps=4, stages=5), _Tile(chunk_rows, keys, warps=8, stages=5)


class _Launch(NamedTuple):
    tile: _Tile
    plan: Plan
    row_blocks: int  # that `join_splits` divides a tile into
    join_programs: int
    parts: Tensor  # [parts, kv_heads, tile rows, head_dim], float32: each split's result
    log_totals: Tensor  # [parts, kv_heads, tile rows], float32: the base-2 logarithm of its softmax's denominator


@dataclass(frozen=True)
class PlannedMetadata(AttentionMetadata):
    """The metadata of one forward pass. Its first layer plans the launches, and those of the same shape share them."""

    launches: dict[tuple[int, ...], list[_Launch]] = field(default_factory=dict)

    @classmethod
    def of(cls, metadata: AttentionMetadata) -> "PlannedMetadata":
        if not metadata.causal:
            raise ValueError("a GPU's paged attention is causal; a vision tower takes `new_patch_attention`")
        return cls(
            query_starts=metadata.query_starts,
            key_counts=metadata.key_counts,
            page_table=metadata.page_table,
            max_queries=metadata.max_queries,
            causal=True,
            decode_count=metadata.decode_count,
        )


def paged_attention(qkv: Tensor, cache: KvCache, metadata: PlannedMetadata, card: Card) -> Tensor:
    """Compute `Kernels.attend`."""
    tokens, width = qkv.shape
    kv_heads = cache.kv_heads
    head_dim = cache.head_dim
    group = width // (kv_heads * head_dim) - 2
    shape = kv_heads, group, head_dim
    if shape not in metadata.launches:
        metadata.launches[shape] = _plan_launches(qkv, cache, metadata, group, card)

    out = qkv.new_empty(tokens, kv_heads * group * head_dim)
    block_d = max(16, triton.next_power_of_2(head_dim))
    for tile, plan, row_blocks, join_programs, parts, log_totals in metadata.launches[shape]:
        attend[(len(plan.tasks) * kv_heads,)](
            out,
            parts,
            log_totals,
            plan.tasks,
            metadata.query_starts,
            qkv,
            cache.keys,
            cache.values,
            metadata.key_counts,
            metadata.page_table,
            metadata.page_table.stride(0),
            scale=math.log2(math.e) / math.sqrt(head_dim),
            KV_HEADS=kv_heads,
            GROUP=group,
            HEAD_DIM=head_dim,
            PAGE_SIZE=cache.page_size,
            BLOCK_Q=tile.rows,
            BLOCK_K=tile.keys,
            BLOCK_D=block_d,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if join_programs:
            join_splits[(join_programs,)](
                out,
                parts,
                log_totals,
                plan.joins,
                plan.join_count,
                metadata.query_starts,
                tile.rows,
                row_blocks,
                KV_HEADS=kv_heads,
                GROUP=group,
                HEAD_DIM=head_dim,
                BLOCK_ROWS=_JOIN_ROWS,
                BLOCK_SPLITS=_JOIN_SPLITS,
                BLOCK_D=block_d,
                num_warps=8 if block_d > 128 else 4,
            )
    return out


def _plan_launches(qkv: Tensor, cache: KvCache, metadata: AttentionMetadata, group: int, card: Card) -> list[_Launch]:
    """Plan one launch for the sequences that decode and one for the chunks, if there are any."""
    sequences, table_width = metadata.page_table.shape
    decode_count = sequences if metadata.max_queries == 1 else metadata.decode_count
    decode_tile, chunk_tile = _tiles(card, qkv.dtype, group, cache.head_dim)
    decodes = Run(range(decode_count), decode_count, 1, group, decode_tile.rows, _MIN_DECODE_SPLIT_KEYS)
    chunks = Run(
        sequences=range(decode_count, sequences),
        tokens=len(qkv) - decode_count,
        max_queries=metadata.max_queries,
        group=group,
        tile_rows=chunk_tile.rows,
        min_split_keys=_MIN_CHUNK_SPLIT_KEYS,
    )
    launches = []
    for run, tile, programs in (decodes, decode_tile, _DECODE_PROGRAMS), (chunks, chunk_tile, _CHUNK_PROGRAMS):
        if not run.sequences:
            continue
        wanted = triton.cdiv(programs * card.multiprocessors, cache.kv_heads)
        plan = make_plan(metadata, run, run.spare_tasks(table_width * cache.page_size, wanted))
        part_count = max(1, plan.max_parts)  # the kernel takes an address even if it writes nothing there
        parts = qkv.new_empty(part_count, cache.kv_heads, tile.rows, cache.head_dim, dtype=torch.float32)
        row_blocks = triton.cdiv(min(tile.rows, run.max_queries * group), _JOIN_ROWS)
        join_programs = min(wanted, len(plan.joins) * row_blocks) * cache.kv_heads
        launches.append(_Launch(tile, plan, row_blocks, join_programs, parts, parts.new_empty(parts.shape[:3])))
    return launches


@triton.jit(
    do_not_specialize=["table_stride"],
    do_not_specialize_on_alignment=["tasks", "query_starts", "key_counts", "page_table"],
)
def attend(
    out: tl.tensor,  # [tokens, KV_HEADS * GROUP * HEAD_DIM]
    parts: tl.tensor,  # [parts, KV_HEADS, BLOCK_Q, HEAD_DIM]
    log_totals: tl.tensor,  # [parts, KV_HEADS, BLOCK_Q]
    tasks: tl.tensor,
    query_starts: tl.tensor,  # [sequences + 1]
    qkv: tl.tensor,  # [tokens, KV_HEADS * (GROUP + 2) * HEAD_DIM]
    keys: tl.tensor,  # [pages, PAGE_SIZE, KV_HEADS, HEAD_DIM]
    values: tl.tensor,
    key_counts: tl.tensor,  # [sequences]
    page_table: tl.tensor,  # [sequences, table_stride]
    table_stride: tl.tensor,
    scale: tl.tensor,  # includes log2(e)
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each key head
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Do one task for one key head in each program, with an online softmax as in FlashAttention.

    The heads that share a key head are rows of one tile, so that a decode step reads its keys once.
    """
    task = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    sequence = read_sequence(tasks, task)
    if sequence < 0:
        return
    tile, split, splits, part = read_task(tasks, task)
    start = tl.load(query_starts + sequence)
    tokens = tl.load(query_starts + sequence + 1) - start
    earlier = tl.load(key_counts + sequence) - tokens
    first_row = tile * BLOCK_Q

    # This split's keys are those from `begin` to `end`. All rows see those before `diagonal`, which need no mask.
    length = earlier + tl.minimum(tokens, (first_row + BLOCK_Q - 1) // GROUP + 1)
    blocks = tl.cdiv(length, BLOCK_K)
    begin = blocks * split // splits * BLOCK_K
    end = tl.minimum(length, blocks * (split + 1) // splits * BLOCK_K)
    seen_by_all = earlier + first_row // GROUP + 1
    diagonal = tl.maximum(begin, tl.minimum(end, seen_by_all) // BLOCK_K * BLOCK_K)

    rows = first_row + tl.arange(0, BLOCK_Q)
    dims = tl.arange(0, BLOCK_D)
    token = rows // GROUP
    head = kv_head * GROUP + rows % GROUP
    is_query = (token < tokens)[:, None] & (dims < HEAD_DIM)[None, :]
    source = (start + token).to(tl.int64) * (KV_HEADS * (GROUP + 2)) + head
    query = tl.load(qkv + source[:, None] * HEAD_DIM + dims[None, :], is_query, 0.0)

    pages = page_table + sequence.to(tl.int64) * table_stride
    highest = tl.full([BLOCK_Q], _LOWEST, tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    sums = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for is_masked in tl.static_range(2):
        for block in range(diagonal if is_masked else begin, end if is_masked else diagonal, BLOCK_K):
            index = block + tl.arange(0, BLOCK_K)
            exists = index < end if is_masked else tl.full([BLOCK_K], 1, tl.int1)
            page = tl.load(pages + index // PAGE_SIZE, exists, 0).to(tl.int64)
            stored = ((page * PAGE_SIZE + index % PAGE_SIZE) * KV_HEADS + kv_head)[:, None] * HEAD_DIM + dims[None, :]
            is_stored = exists[:, None] & (dims < HEAD_DIM)[None, :]
            key = tl.load(keys + stored, is_stored, 0.0)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
            if is_masked:
                scores = tl.where(index[None, :] <= (earlier + token)[:, None], scores, float("-inf"))
            new_highest = tl.maximum(highest, tl.max(scores, 1))
            weights = tl.exp2(scores - new_highest[:, None])
            rescale = tl.exp2(highest - new_highest)
            value = tl.load(values + stored, is_stored, 0.0)
            sums = tl.dot(weights.to(value.dtype), value, sums * rescale[:, None], input_precision="ieee")
            total = total * rescale + tl.sum(weights, 1)
            highest = new_highest

    total = tl.maximum(total, 1e-30)  # which is about 1 or more, unless the row saw no key
    result = sums / total[:, None]
    if splits == 1:
        target = (start + token).to(tl.int64) * (KV_HEADS * GROUP) + head
        tl.store(out + target[:, None] * HEAD_DIM + dims[None, :], result, is_query)
    else:
        part_rows = (part * KV_HEADS + kv_head) * BLOCK_Q + tl.arange(0, BLOCK_Q)
        tl.store(log_totals + part_rows, highest + tl.log2(total), token < tokens)
        tl.store(parts + part_rows[:, None] * HEAD_DIM + dims[None, :], result, is_query)


@triton.jit(
    do_not_specialize=["tile_rows", "row_blocks"],
    do_not_specialize_on_alignment=["joins", "join_count", "query_starts"],
)
def join_splits(
    out: tl.tensor,  # [tokens, KV_HEADS * GROUP * HEAD_DIM]
    parts: tl.tensor,  # [parts, KV_HEADS, tile_rows, HEAD_DIM]
    log_totals: tl.tensor,  # [parts, KV_HEADS, tile_rows]
    joins: tl.tensor,
    join_count: tl.tensor,  # [1]
    query_starts: tl.tensor,  # [sequences + 1]
    tile_rows: tl.tensor,
    row_blocks: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Average each split tile's parts by their shares of the softmax. The programs take blocks of rows in turn."""
    kv_head = tl.program_id(0) % KV_HEADS
    dims = tl.arange(0, BLOCK_D)
    blocks = tl.load(join_count) * row_blocks
    for block in range(tl.program_id(0) // KV_HEADS, blocks, tl.num_programs(0) // KV_HEADS):
        sequence = read_sequence(joins, block // row_blocks)
        tile, _, splits, first_part = read_task(joins, block // row_blocks)
        start = tl.load(query_starts + sequence)
        tokens = tl.load(query_starts + sequence + 1) - start
        row_count = tl.minimum(tile_rows, tokens * GROUP - tile * tile_rows)
        row = block % row_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)

        highest = tl.full([BLOCK_ROWS], _LOWEST, tl.float32)
        total = tl.zeros([BLOCK_ROWS], tl.float32)
        sums = tl.zeros([BLOCK_ROWS, BLOCK_D], tl.float32)
        for first_split in range(0, splits, BLOCK_SPLITS):
            split = first_split + tl.arange(0, BLOCK_SPLITS)
            part_rows = ((first_part + split) * KV_HEADS + kv_head)[None, :] * tile_rows + row[:, None]
            exists = (row < row_count)[:, None] & (split < splits)[None, :]  # [BLOCK_ROWS, BLOCK_SPLITS]
            logs = tl.load(log_totals + part_rows, exists, _LOWEST)
            is_stored = exists[:, :, None] & (dims < HEAD_DIM)[None, None, :]
            results = tl.load(parts + part_rows[:, :, None] * HEAD_DIM + dims[None, None, :], is_stored, 0.0)
            new_highest = tl.maximum(highest, tl.max(logs, 1))
            weights = tl.exp2(logs - new_highest[:, None])
            rescale = tl.exp2(highest - new_highest)
            sums = sums * rescale[:, None] + tl.sum(results * weights[:, :, None], 1)
            total = total * rescale + tl.sum(weights, 1)
            highest = new_highest

        in_sequence = tile * tile_rows + row
        token = (start + in_sequence // GROUP).to(tl.int64)
        target = token * (KV_HEADS * GROUP) + kv_head * GROUP + in_sequence % GROUP
        is_result = (row < row_count)[:, None] & (dims < HEAD_DIM)[None, :]
        tl.store(out + target[:, None] * HEAD_DIM + dims[None, :], sums / total[:, None], is_result)
