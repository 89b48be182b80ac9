"""Decode steps at a few fixed sizes, on static buffers, so that a GPU can replay each as one CUDA graph.

All but the capture also runs on a CPU, where the tests use it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trifocal_kernels.transfer import upload
from trifocal_models.layers.decoder import Decoder, DecoderCache, ForwardBatch
from trifocal_shard.execution.step_inputs import StepInputs

_SIZES = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256]  # tokens
MAX_GRAPH_TOKENS = _SIZES[-1]


class _Graph(NamedTuple):
    buffer: Tensor
    inputs: ForwardBatch  # views into the buffer
    replay: Callable[[], Tensor]


class DecodeGraphs:
    """A graph for each size. A step is padded to the next size with rows that use only the spare page."""

    def __init__(self, decoder: Decoder, cache: DecoderCache, table_width: int, spare_page: int) -> None:
        self._device = decoder.kernels.device
        self._spare_page = spare_page
        self._graphs: dict[int, _Graph] = {}
        memory_pool = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None
        for size in reversed(_SIZES):  # largest first, so that the others fit in its memory
            padding = StepInputs.padding(size, table_width, spare_page)
            buffer = upload(padding.packed(), self._device)
            inputs = padding.forward_batch(buffer)
            forward = partial(decoder.forward, inputs, cache)
            replay = forward if memory_pool is None else _capture(forward, memory_pool)
            self._graphs[size] = _Graph(buffer, inputs, replay)

    def forward(self, inputs: StepInputs, pending_token_ids: Tensor | None) -> Tensor:  # [tokens, hidden]
        """Return hidden states that are valid until the next call. Pending tokens replace the `input_ids`."""
        tokens = len(inputs.input_ids)
        size = next(size for size in _SIZES if size >= tokens)
        graph = self._graphs[size]
        padded = inputs.with_a_row_for_each_token().padded(size, self._spare_page)

        # The static page table is as wide as the context, which can be megabytes. Only the columns in use travel.
        sent = upload(padded.packed(), self._device)
        table = padded.layout()["page_table"]
        width = padded.page_table.shape[1]
        graph.buffer[: table.start] = sent[: table.start]
        graph.inputs.attention.page_table[:, :width] = sent[table].view(size, width)
        if pending_token_ids is not None:
            graph.inputs.input_ids[:tokens] = pending_token_ids
        return graph.replay()[:tokens]


def _capture(forward: Callable[[], Tensor], memory_pool: Any) -> Callable[[], Tensor]:
    forward()  # kernels must be compiled and libraries set up before a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, memory_pool, capture_error_mode="thread_local"):
        output = forward()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
