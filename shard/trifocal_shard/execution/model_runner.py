"""Launches a planned step's forward pass and sampling on the device. On a GPU, it waits for neither."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.transfer import download, upload
from trifocal_models.layers.decoder import Decoder
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.encoder_cache import EncoderCache
from trifocal_shard.cache.page_pool import PAGE_SIZE
from trifocal_shard.execution.cuda_graphs import MAX_GRAPH_TOKENS, DecodeGraphs
from trifocal_shard.execution.step_inputs import StepInputs
from trifocal_shard.sampling.metadata import SamplingMetadata
from trifocal_shard.sampling.output import SamplerOutput
from trifocal_shard.sampling.sampler import sample
from trifocal_shard.scheduling.plan import Sample, StepPlan
from trifocal_shard.state.group import RowGroup
from trifocal_shard.state.slots import SlotTable

LOGITS_ROWS = 128  # at a time: those of a whole chunk, or of a huge batch, could take gigabytes
# A CPU takes fewer of a large vocabulary's. Above this size, malloc maps each temporary anew, and its pages fault.
_CPU_LOGITS_BYTES = 24 << 20
_FLOPS_PER_LOGIT = 200  # what a softmax costs, measured in the operations of a matrix product


class StepOutput:
    """The results of a launched step, on their way to the host. Reading them is the step's only wait."""

    def __init__(self, sampled: SamplerOutput, prompt_scores: list[tuple[RowGroup, SamplerOutput]]) -> None:
        self.sampled = sampled
        self._prompt_scores = [(group, download(scores.packed)) for group, scores in prompt_scores]
        self._wait_for_samples = download(sampled.packed)

    def read_tokens(self) -> list[pb.Token]:
        return SamplerOutput(self._wait_for_samples()).as_tokens()

    def read_prompt_scores(self) -> list[tuple[RowGroup, SamplerOutput]]:
        return [(group, SamplerOutput(wait())) for group, wait in self._prompt_scores]


class ModelRunner:
    """Owns the decoder and the memory of the KV cache. It changes no row."""

    def __init__(self, decoder: Decoder, pages: int) -> None:
        self.decoder = decoder
        self.device = decoder.kernels.device
        self.flops_per_token = decoder.flops_per_token
        self.flops_per_key = decoder.flops_per_key
        self.flops_per_scored_token = decoder.flops_per_logit_row + _FLOPS_PER_LOGIT * decoder.config.vocab_size
        self._logits_rows = LOGITS_ROWS
        if self.device.type == "cpu":
            self._logits_rows = min(LOGITS_ROWS, _CPU_LOGITS_BYTES // (4 * decoder.config.vocab_size))
        self._spare_page = pages  # for the padding of CUDA graphs
        self._cache = decoder.new_cache(pages + 1, PAGE_SIZE)
        self._graphs: DecodeGraphs | None = None

    def capture_graphs(self, max_pages_per_row: int) -> None:
        self._graphs = DecodeGraphs(self.decoder, self._cache, max_pages_per_row, self._spare_page)

    def launch(
        self, plan: StepPlan, slots: SlotTable, encoder_cache: EncoderCache, previous: StepOutput | None
    ) -> StepOutput:
        """Start a plan's forward pass and sampling. Its pending tokens, if any, come from the `previous` step."""
        if not plan.chunks:
            return self._no_output()
        if plan.page_copies:
            sources = [copy.source for copy in plan.page_copies]
            destinations = [copy.destination for copy in plan.page_copies]
            self.decoder.copy_pages(self._cache, sources, destinations)

        pending_token_ids = None
        if plan.pending_samples is not None:
            assert previous is not None
            pending_token_ids = self._select(previous.sampled.token_ids, plan.pending_samples)

        inputs = StepInputs.gather(plan, slots)
        hidden = self._forward(plan, inputs, encoder_cache, pending_token_ids)
        prompt_scores = self._score_prompts(plan, inputs, hidden)
        sampled = self._sample(plan.samples(), hidden, slots, pending_token_ids)
        return StepOutput(sampled, prompt_scores)

    def synchronize(self) -> None:
        """Wait for the device. This raises if an earlier error has left a GPU unusable."""
        self._no_output().read_tokens()

    def _forward(
        self, plan: StepPlan, inputs: StepInputs, encoder_cache: EncoderCache, pending_token_ids: Tensor | None
    ) -> Tensor:  # [tokens, hidden]
        if self._graphs and not plan.prefills and len(inputs.input_ids) <= MAX_GRAPH_TOKENS:
            return self._graphs.forward(inputs, pending_token_ids)

        parts = [part for chunk in plan.prefills for part in chunk.image_parts()]
        embeddings = [encoder_cache.embeddings(part.span)[part.tokens] for part in parts]
        buffer = upload(inputs.packed(), self.device)
        batch = inputs.forward_batch(buffer, torch.cat(embeddings) if embeddings else None)
        if pending_token_ids is not None:
            batch = replace(batch, input_ids=pending_token_ids)
        return self.decoder.forward(batch, self._cache)

    def _sample(
        self, samples: list[Sample], hidden: Tensor, slots: SlotTable, pending_token_ids: Tensor | None
    ) -> SamplerOutput:
        if not samples:
            return SamplerOutput.empty(0, 0, self.device)
        hidden = self._select(hidden, [each.logits_index for each in samples])
        outputs = []
        for start in range(0, len(samples), self._logits_rows):
            part = slice(start, start + self._logits_rows)
            pending = None if pending_token_ids is None else pending_token_ids[part]
            metadata = SamplingMetadata.gather(samples[part], slots, pending)
            outputs.append(sample(self.decoder.logits(hidden[part]), metadata, self.decoder.kernels))
        # Ranks on different hardware may round differently, so all take the tokens of rank 0.
        return SamplerOutput(self.decoder.ranks.broadcast(SamplerOutput.concatenate(outputs).packed))

    def _score_prompts(
        self, plan: StepPlan, inputs: StepInputs, hidden: Tensor
    ) -> list[tuple[RowGroup, SamplerOutput]]:
        """For the requests that ask, score the prompt's token after each of the chunk's."""
        scored = []
        for index, chunk in enumerate(plan.prefills, len(plan.decodes)):
            group = chunk.row.group
            if not group.scores_prompt:
                continue
            own_hidden = hidden[inputs.query_starts[index] :]
            next_ids = group.prompt[chunk.start + 1 : chunk.stop + 1].astype(np.int64)
            for start in range(0, len(next_ids), self._logits_rows):
                ids = upload(next_ids[start : start + self._logits_rows], self.device)
                logprobs = self.decoder.logits(own_hidden[start : start + len(ids)]).log_softmax(-1)
                scored.append((group, SamplerOutput.of_given(ids, logprobs, group.prompt_top_logprobs)))
        return scored

    def _select(self, tensor: Tensor, rows: list[int]) -> Tensor:
        """Return `tensor[rows]`, with no copy in the usual case that these are all of its rows."""
        if rows == list(range(len(tensor))):
            return tensor
        return tensor[upload(np.array(rows, np.int64), self.device)]

    def _no_output(self) -> StepOutput:
        """Return an output with no samples. Reading it still waits, so a step of vision work is timed in full."""
        return StepOutput(SamplerOutput.empty(0, 0, self.device), [])
