"""Launches a planned step's forward pass and sampling on the device. On a GPU, it waits for neither."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.transfer import download, upload
from trifocal_models.layers.decoder import Decoder
from trifocal_shard.cache.encoder_cache import EncoderCache
from trifocal_shard.cache.kv_cache import Copy
from trifocal_shard.cache.page_pool import PAGE_SIZE
from trifocal_shard.execution.cuda_graphs import MAX_GRAPH_TOKENS, DecodeGraphs
from trifocal_shard.execution.packing import upload_all
from trifocal_shard.execution.state_inputs import KeptDraftInputs
from trifocal_shard.execution.step_inputs import StepInputs
from trifocal_shard.sampling.metadata import Samples, SamplingMetadata
from trifocal_shard.sampling.output import SampledTokens, SamplerOutput
from trifocal_shard.sampling.sampler import Sampler
from trifocal_shard.scheduling.plan import StepPlan
from trifocal_shard.speculation.cost import MAX_STEP_DRAFTS
from trifocal_shard.speculation.draft import KeptDraft
from trifocal_shard.state.group import RowGroup
from trifocal_shard.state.slots import SlotTable

LOGITS_ROWS = 128  # at a time, by default: those of a whole chunk or a huge batch could take gigabytes
# A CPU takes fewer of a large vocabulary's. Above this size, malloc maps each temporary anew, and its pages fault.
_CPU_LOGITS_BYTES = 24 << 20
_FEW_STATES = 16
_FLOPS_PER_LOGIT = 200  # what a softmax costs, measured in the operations of a matrix product


class ForwardOutput(NamedTuple):
    hidden: Tensor | None  # [tokens, hidden], valid until the next forward pass; None if the step has no tokens
    prompt_scores: list[tuple[RowGroup, SamplerOutput]]


class StepOutput:
    """The results of a launched step, on their way to the host. Reading them is the step's only wait."""

    def __init__(self, sampled: SamplerOutput, prompt_scores: list[tuple[RowGroup, SamplerOutput]]) -> None:
        self.sampled = sampled
        self._prompt_scores = [(group, download(scores.packed)) for group, scores in prompt_scores]
        self._wait_for_samples = download(sampled.packed)

    def read_tokens(self) -> SampledTokens:
        return SampledTokens(self._wait_for_samples().numpy())

    def read_prompt_scores(self) -> list[tuple[RowGroup, SamplerOutput]]:
        return [(group, SamplerOutput(wait())) for group, wait in self._prompt_scores]


class ModelRunner:
    """Owns the decoder and the memory of its pages and states. It changes no row."""

    def __init__(self, decoder: Decoder, pages: int, logits_rows: int = LOGITS_ROWS, states: int = _FEW_STATES) -> None:
        self.decoder = decoder
        self.states = states if decoder.cache_bytes_per_state else 0
        self.device = decoder.kernels.device
        self.flops_per_token = decoder.flops_per_token
        self.flops_per_key = decoder.flops_per_key
        self.flops_per_scored_token = decoder.flops_per_logit_row + _FLOPS_PER_LOGIT * decoder.config.vocab_size
        self._logits_rows = logits_rows
        if self.device.type == "cpu":
            self._logits_rows = min(logits_rows, _CPU_LOGITS_BYTES // (4 * decoder.config.vocab_size))
        self._spare_page = pages  # for the padding of CUDA graphs
        self._cache = decoder.new_cache(pages + 1, PAGE_SIZE, self.states, MAX_STEP_DRAFTS)
        self._graphs: DecodeGraphs | None = None
        self._sampler = Sampler(decoder.kernels)

    def capture_graphs(self, max_pages_per_row: int) -> None:
        self._graphs = DecodeGraphs(self.decoder, self._cache, max_pages_per_row, self._spare_page)

    def forward(
        self, plan: StepPlan, slots: SlotTable, encoder_cache: EncoderCache, previous: StepOutput | None
    ) -> ForwardOutput:
        """Start a plan's forward pass. Its pending tokens, if any, come from the `previous` step."""
        if not plan.has_tokens:
            return ForwardOutput(None, [])
        if plan.copies.pages:
            self.decoder.copy_pages(self._cache, *_sources_and_destinations(plan.copies.pages))
        if plan.copies.states:
            self.decoder.copy_states(self._cache, *_sources_and_destinations(plan.copies.states))

        inputs = StepInputs.gather(plan, slots)
        if inputs.adapters is not None and self.decoder.adapters.isdisjoint(inputs.adapters.tolist()):
            inputs = inputs._replace(adapters=None)  # they change only the vision tower
        input_ids = None
        if previous and plan.pending_samples is not None:
            input_ids = self._with_pending_tokens(inputs.input_ids, plan.pending_samples, previous.sampled.token_ids)
        hidden = self._run_decoder(plan, inputs, encoder_cache, input_ids)
        return ForwardOutput(hidden, self._score_prompts(plan, inputs, hidden))

    def sample(self, forward: ForwardOutput, samples: Samples, slots: SlotTable) -> StepOutput:
        """Start the sampling. Reading the output waits even if it has none, so that vision work is timed in full."""
        if forward.hidden is None or not samples:
            return StepOutput(SamplerOutput.empty(self.device), forward.prompt_scores)
        outputs = []
        for start in range(0, len(samples), self._logits_rows):
            part = samples.select(range(start, min(start + self._logits_rows, len(samples))))
            metadata = SamplingMetadata.gather(part, slots)
            logits = self.decoder.logits(self._select(forward.hidden, part.logits_indexes))
            outputs.append(self._sampler.sample(logits, metadata))
        # Ranks on different hardware may round differently, so all take the tokens of rank 0.
        sampled = SamplerOutput(self.decoder.ranks.broadcast(SamplerOutput.concatenate(outputs).packed))
        return StepOutput(sampled, forward.prompt_scores)

    def keep_drafts(self, kept: list[KeptDraft]) -> None:
        """Start bringing states up to the drafted tokens that their rows have kept of the last forward pass."""
        if not kept or not self.states:
            return
        inputs = KeptDraftInputs.gather(kept)
        if self._graphs:
            self._graphs.keep_drafts(inputs)
        else:
            self.decoder.keep_drafts(inputs.kept_drafts(upload_all(inputs.arrays(), self.device)), self._cache)

    def synchronize(self) -> None:
        """Wait for the device. This raises if an earlier error has left a GPU unusable."""
        StepOutput(SamplerOutput.empty(self.device), []).read_tokens()

    def _with_pending_tokens(self, input_ids: np.ndarray, pending_samples: np.ndarray, sampled_ids: Tensor) -> Tensor:
        """Return a step's [tokens] input ids on the device, where the running rows' may be among the sampled ones."""
        is_pending = pending_samples >= 0
        if len(pending_samples) == len(input_ids) and is_pending.all():
            return self._select(sampled_ids, pending_samples)
        sources = len(sampled_ids) + np.arange(len(input_ids))
        sources[np.flatnonzero(is_pending)] = pending_samples[is_pending]
        known_ids, index = upload(np.stack([input_ids, sources]), self.device)
        return torch.cat([sampled_ids, known_ids])[index]

    def _run_decoder(
        self, plan: StepPlan, inputs: StepInputs, encoder_cache: EncoderCache, input_ids: Tensor | None
    ) -> Tensor:  # [tokens, hidden]
        if self._graphs and not plan.prefills and len(inputs.input_ids) <= MAX_GRAPH_TOKENS:
            return self._graphs.forward(inputs, input_ids)

        parts = [part for chunk in plan.prefills for part in chunk.image_parts()]
        embeddings = [encoder_cache.embeddings(part.span)[part.tokens] for part in parts]
        tensors = upload_all(inputs.arrays(), self.device)
        batch = inputs.forward_batch(tensors, torch.cat(embeddings) if embeddings else None)
        if input_ids is not None:
            batch = replace(batch, input_ids=input_ids)
        if not plan.needs_logits:
            batch = replace(batch, needs_output=False)
        return self.decoder.forward(batch, self._cache)

    def _score_prompts(
        self, plan: StepPlan, inputs: StepInputs, hidden: Tensor
    ) -> list[tuple[RowGroup, SamplerOutput]]:
        """For the requests that ask, score the prompt's token after each of the chunk's."""
        scored = []
        for index, chunk in enumerate(plan.prefills, len(plan.batch)):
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

    def _select(self, tensor: Tensor, rows: np.ndarray) -> Tensor:
        """Return `tensor[rows]`, with no copy in the usual case that these are all of its rows."""
        if len(rows) == tensor.shape[0] and rows.tolist() == list(range(len(rows))):
            return tensor
        return tensor[upload(rows, self.device)]


def _sources_and_destinations(copies: list[Copy]) -> tuple[list[int], list[int]]:
    return [copy.source for copy in copies], [copy.destination for copy in copies]
