"""Runs a step's forward pass and sampling on the device, without waiting for either."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.transfer import download, upload
from trifocal_models.layers.decoder import Decoder
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.page_pool import PAGE_SIZE
from trifocal_shard.execution import cuda_graphs as graphs
from trifocal_shard.execution.encoder import ImageStore
from trifocal_shard.execution.step_inputs import StepInputs
from trifocal_shard.rows import Chunk, Row
from trifocal_shard.sampling.sampler import as_tokens, likeliest_count, sample
from trifocal_shard.scheduling.batch import VlmBatch

LOGITS_ROWS = 128  # at a time: those of a whole chunk, or of a huge batch, could take gigabytes


@dataclass(frozen=True)
class Draws:
    """Tokens that the device has been told to choose. Reading them is the only wait in a decode step."""

    samples: Tensor
    wait: Callable[[], Tensor]
    kept: list[int]  # of the rows

    def read(self) -> list[pb.Token]:
        return as_tokens(self.wait().numpy()[self.kept])

    def ids(self) -> Tensor:  # [rows], on the device
        ids = self.samples[:, 0, 0].to(torch.int64)
        return ids if len(self.kept) == len(ids) else ids[upload(np.array(self.kept), ids.device)]

    def keep(self, rows: list[int]) -> "Draws":
        return replace(self, kept=[self.kept[row] for row in rows])


class Runner:
    """Where a method takes `unread`, each row has one more token than the host knows of yet: that one."""

    def __init__(self, decoder: Decoder, pages: int) -> None:
        self.decoder, self.device = decoder, decoder.kernels.device
        self.stack = decoder.new_cache(pages + 1, PAGE_SIZE)
        self.flops_per_token, self.flops_per_key = decoder.flops_per_token, decoder.flops_per_key
        self._spare_page = pages
        self._graphs: graphs.DecodeGraphs | None = None

    def use_graphs(self, most_pages_in_a_row: int) -> None:
        self._graphs = graphs.DecodeGraphs(self.decoder, self.stack, most_pages_in_a_row, self._spare_page)

    def forward(
        self,
        batch: VlmBatch,
        chunks: list[Chunk],
        copies: list[tuple[int, int]],
        images: ImageStore,
        unread: Draws | None = None,
    ) -> Tensor:
        """The hidden states of the batch's tokens, followed by those of the chunks: [tokens, hidden]."""
        if copies:
            sources, destinations = zip(*copies, strict=True)
            self.decoder.copy_pages(self.stack, list(sources), list(destinations))
        inputs, input_ids = StepInputs.of(batch, chunks), unread.ids() if unread else None
        if self._graphs and not chunks and len(batch) <= graphs.SIZES[-1]:
            return self._graphs.forward(inputs, input_ids)

        embeddings = [images.embeddings(span)[part] for chunk in chunks for span, part in chunk.image_parts()]
        step = inputs.step_in(upload(inputs.packed(), self.device), torch.cat(embeddings) if embeddings else None)
        hidden = self.decoder.forward(step if input_ids is None else replace(step, input_ids=input_ids), self.stack)
        for chunk, start in zip(chunks, inputs.query_starts[len(batch) :], strict=False):
            if (logprobs := chunk.row.request.prompt_logprobs) is not None:
                logprobs += self._score(hidden[start:], chunk.row.request.prompt[chunk.start + 1 : chunk.stop + 1])
        return hidden

    def sample(self, hidden: Tensor, last_tokens: list[int], rows: list[Row], unread: Draws | None = None) -> Draws:
        """The next token of each row, given where in `hidden` its last token stands."""
        if last_tokens != list(range(len(hidden))):
            hidden = hidden[upload(np.array(last_tokens, np.int64), self.device)]
        samples = torch.full(
            (len(rows), 2, 1 + max(map(likeliest_count, rows), default=0)), -torch.inf, device=self.device
        )
        unread_ids = unread.ids() if unread else None
        for start in range(0, len(rows), LOGITS_ROWS):
            part = slice(start, start + LOGITS_ROWS)
            logits, own_unread = self.decoder.logits(hidden[part]), None if unread_ids is None else unread_ids[part]
            sample(logits, rows[part], self.decoder.kernels, samples[part], own_unread)
        # Ranks on different hardware may round differently, and must not part ways.
        samples = self.decoder.ranks.broadcast(samples) if rows else samples
        return Draws(samples, download(samples), list(range(len(rows))))

    def no_draws(self) -> Draws:
        """Reading them still waits for the device, so that a step with only vision work is timed in full."""
        samples = torch.empty(0, 2, 1, device=self.device)
        return Draws(samples, download(samples), [])

    def _score(self, hidden: Tensor, next_ids: np.ndarray) -> list[float]:
        logprobs = []
        for start in range(0, len(next_ids), LOGITS_ROWS):
            ids = upload(next_ids[start : start + LOGITS_ROWS].astype(np.int64), self.device)
            logits = self.decoder.logits(hidden[start : start + len(ids)])
            logprobs += logits.log_softmax(-1).gather(-1, ids[:, None])[:, 0].tolist()
        return logprobs
