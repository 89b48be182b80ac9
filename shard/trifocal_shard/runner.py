"""Turns rows into the tensors of a forward pass, and runs it."""

from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.operands import Sequences
from trifocal_models.decoder import Decoder, Step
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.batch import VlmBatch
from trifocal_shard.images import ImageStore
from trifocal_shard.pages import PAGE_SIZE
from trifocal_shard.rows import Chunk, Row
from trifocal_shard.sampling import sample

_PROMPT_LOGITS_ROWS = 128  # at a time; a whole chunk's logits could take gigabytes


class Runner:
    def __init__(self, decoder: Decoder, pages: int) -> None:
        self.decoder, self.device = decoder, decoder.kernels.device
        self.caches = decoder.new_caches(pages, PAGE_SIZE)
        self.flops_per_token, self.flops_per_key = decoder.flops_per_token, decoder.flops_per_key

    def forward(
        self, batch: VlmBatch, chunks: list[Chunk], copies: list[tuple[int, int]], images: ImageStore
    ) -> Tensor:
        """The hidden states of the batch's tokens, followed by those of the chunks: [tokens, hidden]."""
        if copies:
            sources, destinations = zip(*copies, strict=True)
            self.decoder.kernels.copy_pages(self.caches, list(sources), list(destinations))
        hidden = self.decoder.forward(self._step(batch, chunks, images), self.caches)
        start = len(batch)
        for chunk in chunks:
            if (logprobs := chunk.row.request.prompt_logprobs) is not None:
                logprobs += self._score(hidden[start:], chunk.row.request.prompt[chunk.start + 1 : chunk.stop + 1])
            start += chunk.stop - chunk.start
        return hidden

    def sample(self, hidden: Tensor, last_tokens: list[int], rows: list[Row]) -> list[pb.Token]:
        """The next token of each row, given where in `hidden` its last token stands."""
        if last_tokens != list(range(len(hidden))):
            hidden = hidden[torch.tensor(last_tokens).to(self.device)]
        return sample(self.decoder.logits(hidden), rows, self.decoder.kernels)

    def _score(self, hidden: Tensor, next_ids: np.ndarray) -> list[float]:
        logprobs = []
        for start in range(0, len(next_ids), _PROMPT_LOGITS_ROWS):
            ids = torch.tensor(next_ids[start : start + _PROMPT_LOGITS_ROWS], dtype=torch.int64).to(self.device)
            logits = self.decoder.logits(hidden[start : start + len(ids)])
            logprobs += logits.log_softmax(-1).gather(-1, ids[:, None])[:, 0].tolist()
        return logprobs

    def _step(self, batch: VlmBatch, chunks: list[Chunk], images: ImageStore) -> Step:
        rows = batch.rows + [chunk.row for chunk in chunks]
        query_counts = np.array([1] * len(batch) + [chunk.stop - chunk.start for chunk in chunks])
        query_starts = np.concatenate([[0], query_counts.cumsum()])
        computed = np.array([row.computed for row in rows])
        page_table = np.zeros((len(rows), max(len(row.pages) for row in rows)), np.int32)
        for index, row in enumerate(rows):
            page_table[index, : len(row.pages)] = row.pages
        owners = np.repeat(np.arange(len(rows)), query_counts)
        token_indexes = np.arange(len(owners)) + (computed - query_starts[:-1])[owners]

        image_tokens, embeddings = [np.empty(0, np.int32)], []
        for chunk, first in zip(chunks, query_starts[len(batch) :], strict=False):
            for span in chunk.row.request.images:
                if len(inside := span.token_indexes[part := span.rows_between(chunk.start, chunk.stop)]):
                    image_tokens.append(inside - chunk.start + first)
                    embeddings.append(images.embeddings(span)[part])

        input_ids, position_ids, slots, starts, key_counts, table, image_indexes = self._upload(
            np.concatenate([batch.input_ids, *(c.row.token_ids(c.start, c.stop) for c in chunks)]),
            np.concatenate([batch.position_ids, *(c.row.position_ids(c.start, c.stop) for c in chunks)], axis=1),
            page_table[owners, token_indexes // PAGE_SIZE] * PAGE_SIZE + token_indexes % PAGE_SIZE,
            query_starts,
            computed + query_counts,
            page_table,
            np.concatenate(image_tokens),
        )
        sequences = Sequences(starts, key_counts, table, int(query_counts.max()), causal=True)
        return Step(
            input_ids, position_ids, slots, sequences, image_indexes, torch.cat(embeddings) if embeddings else None
        )

    def _upload(self, *arrays: np.ndarray) -> list[Tensor]:
        """Integer arrays to the device, in one copy. Each starts on 16 bytes, or Triton would compile anew."""
        bounds = list(pairwise([0, *accumulate(-(-array.size // 4) * 4 for array in arrays)]))
        host = np.empty(bounds[-1][1], np.int32)
        for array, (start, _) in zip(arrays, bounds, strict=True):
            host[start : start + array.size] = array.ravel()
        buffer = torch.from_numpy(host).to(self.device)
        return [buffer[start : start + a.size].view(a.shape) for a, (start, _) in zip(arrays, bounds, strict=True)]
