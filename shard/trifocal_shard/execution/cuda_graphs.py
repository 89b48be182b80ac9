"""Decode steps at a few fixed sizes, on static buffers, so that a GPU can replay each as one CUDA graph.

All but the capture also runs on a CPU, where the tests use it.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.transfer import upload
from trifocal_models.layers.cache_spec import KeptDrafts
from trifocal_models.layers.decoder import Decoder, DecoderCache, ForwardBatch
from trifocal_shard.execution.packing import layout_of, pack, unpack
from trifocal_shard.execution.state_inputs import KeptDraftInputs
from trifocal_shard.execution.step_inputs import StepInputs
from trifocal_shard.speculation.cost import MAX_STEP_DRAFTS

_SIZES = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512]  # tokens
MAX_GRAPH_TOKENS = _SIZES[-1]
_KEPT_DRAFT_SIZES = [8, 32, MAX_STEP_DRAFTS]  # tokens

_Forward: TypeAlias = Callable[[], Tensor]


class DecodeGraphs:
    """A graph for each size. A step is padded to the next size with rows that have the spare page and nothing else.

    With adapters each size has a second graph, so that a step in which no row has one launches none of their kernels.
    """

    def __init__(self, decoder: Decoder, cache: DecoderCache, table_width: int, spare_page: int) -> None:
        device = decoder.kernels.device
        # The page table is as wide as the context, which can be megabytes, so all sizes use the first rows of one.
        page_table = torch.full((_SIZES[-1], table_width), spare_page, dtype=torch.int32, device=device)
        has_states = decoder.cache_bytes_per_state > 0
        has_adapters = bool(decoder.adapters)
        self._inputs = {size: _StaticInputs(page_table[:size], spare_page, has_states, has_adapters) for size in _SIZES}
        self._replays: dict[int, _Forward] = {}
        self._adapter_replays: dict[int, _Forward] = {}
        capture = _capturer(device)
        for size in reversed(_SIZES):  # largest first, so that the others fit in its memory
            batch = self._inputs[size].batch
            if has_adapters:
                self._adapter_replays[size] = capture(partial(_forward, decoder, batch, cache))
            self._replays[size] = capture(partial(_forward, decoder, replace(batch, adapters=None), cache))

        self._kept_draft_replays: dict[int, tuple[Tensor, _Forward]] = {}  # each with the buffer that it reads
        for size in _KEPT_DRAFT_SIZES if has_states else []:
            padding = KeptDraftInputs.gather([]).padded(size)
            buffer = upload(pack(padding.arrays()), device)
            kept = padding.kept_drafts(unpack(buffer, padding.arrays()))
            replay = capture(partial(_keep_drafts, decoder, kept, cache))
            self._kept_draft_replays[size] = buffer, replay

    def forward(self, inputs: StepInputs, pending_token_ids: Tensor | None) -> Tensor:  # [tokens, hidden]
        """Return hidden states that are valid until the next call. Pending tokens replace the `input_ids`."""
        tokens = len(inputs.input_ids)
        size = _SIZES[bisect_left(_SIZES, tokens)]
        static = self._inputs[size]
        static.write(inputs.with_a_row_for_each_token())
        if pending_token_ids is not None:
            static.batch.input_ids[:tokens] = pending_token_ids
        replays = self._replays if inputs.adapters is None else self._adapter_replays
        return replays[size]()[:tokens]

    def keep_drafts(self, inputs: KeptDraftInputs) -> None:
        size = _KEPT_DRAFT_SIZES[bisect_left(_KEPT_DRAFT_SIZES, len(inputs.indexes))]
        buffer, replay = self._kept_draft_replays[size]
        buffer.copy_(upload(pack(inputs.padded(size).arrays()), buffer.device))
        replay()


class _StaticInputs:
    """The device memory from which the graph of one size reads its step. At first, all of its rows are padding."""

    def __init__(self, page_table: Tensor, spare_page: int, has_states: bool, has_adapters: bool) -> None:
        self._size = len(page_table)
        self._spare_page = spare_page
        padding = StepInputs.padding(self._size, 0, spare_page, has_states, has_adapters)  # its page table stands apart
        arrays = padding.arrays()
        self._layout = layout_of(arrays)
        self._padding = pack(arrays)
        self._buffer = upload(self._padding.copy(), page_table.device)  # a CPU would share the array
        batch = padding.forward_batch(unpack(self._buffer, arrays))
        self.batch = replace(batch, attention=replace(batch.attention, page_table=page_table))

    def write(self, rows: StepInputs) -> None:
        """Start copying a step of one-token rows, and padding after them. Only the table's columns in use travel."""
        count, width = rows.page_table.shape
        packed = self._padding.copy()
        packed[self._layout["input_ids"]][:count] = rows.input_ids
        packed[self._layout["position_ids"]].reshape(3, self._size)[:, :count] = rows.position_ids
        packed[self._layout["slot_mapping"]][:count] = rows.slot_mapping
        packed[self._layout["key_counts"]][:count] = rows.key_counts
        if rows.adapters is not None:
            packed[self._layout["adapters"]][:count] = rows.adapters
        if rows.states:
            for name, array in rows.states.padded(self._size).arrays().items():
                packed[self._layout[name]] = array
        spare_pages = np.full((self._size - count) * width, self._spare_page, np.int32)

        joined = np.concatenate([packed, rows.page_table.ravel(), spare_pages], dtype=np.int32)
        sent = upload(joined, self._buffer.device)
        self._buffer.copy_(sent[: len(packed)])
        self.batch.attention.page_table[:, :width] = sent[len(packed) :].view(self._size, width)


def _forward(decoder: Decoder, batch: ForwardBatch, cache: DecoderCache) -> Tensor:
    # On new metadata. What a backend had derived from it and kept there in the warm-up would be left out of the graph.
    return decoder.forward(replace(batch, attention=replace(batch.attention)), cache)


def _keep_drafts(decoder: Decoder, kept: KeptDrafts, cache: DecoderCache) -> Tensor:
    decoder.keep_drafts(kept, cache)
    return kept.indexes  # in the place of a result


def _capturer(device: torch.device) -> Callable[[_Forward], _Forward]:
    """Return a function that captures a forward pass and returns its replay. Without a GPU, the pass just runs anew."""
    if device.type != "cuda":
        return lambda forward: forward
    # Graphs can share their memory only if they are captured on one stream.
    return partial(_capture, stream=torch.cuda.Stream(device), memory_pool=torch.cuda.graph_pool_handle())


def _capture(forward: _Forward, stream: torch.cuda.Stream, memory_pool: Any) -> _Forward:
    # Kernels must be compiled before a capture, and cuBLAS must have set up its workspace for this very stream.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        forward()

    # This waits for the device first. Other threads, such as NCCL's watchdog, may go on calling CUDA meanwhile.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=memory_pool, stream=stream, capture_error_mode="thread_local"):
        output = forward()

    def replay() -> Tensor:
        graph.replay()
        return output

    replay()  # the first one also sends the graph to the device, which no request should wait for
    return replay
