"""Decode steps at a few fixed sizes, on static buffers, so that a GPU can replay each as one CUDA graph.

All but the capture also runs on a CPU, where the tests use it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trifocal_kernels.transfer import upload
from trifocal_models.layers.decoder import Decoder, DecoderCache, ForwardBatch
from trifocal_shard.execution.step_inputs import StepInputs

SIZES = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256]  # a larger batch runs without a graph


class DecodeGraphs:
    def __init__(self, decoder: Decoder, stack: DecoderCache, table_width: int, spare_page: int) -> None:
        self._device = decoder.kernels.device
        self._filler = partial(StepInputs.filler, spare_page=spare_page)
        self._graphs: dict[int, tuple[Tensor, ForwardBatch, Callable[[], Tensor]]] = {}
        pool = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None
        for size in reversed(SIZES):  # largest first, so that the others fit in its memory
            filler = self._filler(size, table_width)
            buffer = upload(filler.packed(), self._device)
            step = filler.step_in(buffer)
            forward = partial(decoder.forward, step, stack)
            self._graphs[size] = buffer, step, forward if pool is None else _captured(forward, pool)

    def forward(self, inputs: StepInputs, input_ids: Tensor | None) -> Tensor:
        """Hidden states, valid until the next call. `input_ids`, on the device, replace those in `inputs`."""
        rows = len(inputs.key_counts)
        size = next(size for size in SIZES if size >= rows)
        buffer, step, replay = self._graphs[size]
        # The static page table is as wide as the context, which can be megabytes. Only the columns in use travel.
        padded = inputs.over(self._filler(size, width := inputs.page_table.shape[1]))
        sent, start = upload(padded.packed(), self._device), padded.page_table_start
        buffer[:start] = sent[:start]
        step.attention.page_table[:, :width] = sent[start : start + size * width].view(size, width)
        if input_ids is not None:
            step.input_ids[:rows] = input_ids
        return replay()[:rows]


def _captured(forward: Callable[[], Tensor], pool: Any) -> Callable[[], Tensor]:
    forward()  # kernels must be compiled and libraries set up before a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
        output = forward()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
