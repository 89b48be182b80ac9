"""The repetition, frequency and presence penalties, from counts of tokens that stay on the device."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.reference import Kernels
from trifocal_shard.sampling.metadata import Samples, SamplingMetadata, upload_for, within_float32
from trifocal_shard.state.group import RowGroup
from trifocal_shard.state.row import Row
from trifocal_shard.state.slots import NOT_COUNTED, SlotTable

_HIGHEST_TALLY = torch.iinfo(torch.int16).max  # at which counting stops


class Penalties:
    """Owns a table with a tally for each slot and token: 0 if the row lacks the token, and otherwise 1 + its count.

    The repetition penalty applies to the prompt's tokens too. The other two count only generated tokens, unless the
    dialect says. The table is brought up to date when a row is sampled, which as a rule adds just its newest token.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._tallies = torch.empty(0, 0)  # [slots, vocabulary], int16

    def apply(self, logits: Tensor, metadata: SamplingMetadata) -> None:
        """Work in place on [samples, vocabulary] logits."""
        penalized = metadata.having("has_penalty")
        if len(penalized) == 0:
            return
        samples = metadata.samples.select(penalized.tolist())
        self._make_room(logits, metadata.table, int(samples.slots.max()) + 1)
        if samples.drafts:
            rows = list(dict.fromkeys(samples.rows))
            slots = np.array([row.slot for row in rows])
            self._count(rows, slots, np.array([len(row.generated) for row in rows]), metadata.table)
            tallies = self._with_drafts(samples)
            tally_rows = np.arange(len(samples))
        else:
            self._count(samples.rows, samples.slots, samples.generated, metadata.table)
            tallies = self._tallies
            tally_rows = samples.slots

        settings = metadata.settings.take(penalized)
        penalties = np.empty((len(samples), 3), np.float32)
        penalties[:, 0] = np.where(settings["repetition_penalty"], within_float32(settings["repetition_penalty"]), 1)
        penalties[:, 1] = settings["frequency_penalty"]
        penalties[:, 2] = settings["presence_penalty"]
        pairs = upload_for(logits, np.column_stack([penalized, tally_rows]), np.int32)
        self._kernels.penalize(logits, tallies, pairs, upload_for(logits, penalties))

    def _make_room(self, logits: Tensor, table: SlotTable, slot_count: int) -> None:
        """Grow the table if it has fewer slots. Its rows are then counted anew, so that there are never two tables."""
        if len(self._tallies) < slot_count:
            self._tallies = torch.empty(0, 0)
            shape = 1 << (slot_count - 1).bit_length(), logits.shape[1]
            self._tallies = torch.empty(shape, dtype=torch.int16, device=logits.device)
            table.counted[:] = NOT_COUNTED

    def _count(self, rows: list[Row], slots: np.ndarray, generated: np.ndarray, table: SlotTable) -> None:
        """Bring the tallies of distinct rows, which have generated so many tokens, up to date."""
        counted = table.counted[slots]
        is_new = counted == NOT_COUNTED
        if is_new.any():
            self._count_prompts([rows[index] for index in np.flatnonzero(is_new)])
            counted[is_new] = 0

        vocab_size = self._tallies.shape[1]
        if (generated - counted == 1).all():
            places = slots * vocab_size + [row.generated[-1] for row in rows]
            _add(self._tallies, places, np.ones_like(places))
        else:
            uncounted = [row.generated[start:] for row, start in zip(rows, counted.tolist(), strict=True)]
            _add_runs(self._tallies, slots, uncounted)
        table.counted[slots] = generated

    def _count_prompts(self, rows: list[Row]) -> None:
        """Start the tallies of rows anew. The rows of a request differ only in what they generate."""
        slots_by_group: dict[RowGroup, list[int]] = {}
        for row in rows:
            slots_by_group.setdefault(row.group, []).append(row.slot)
        for group, slots in slots_by_group.items():
            token_ids, counts = group.prompt_counts
            tallies = self._tallies.new_zeros(self._tallies.shape[1])
            _add(tallies, token_ids, counts)
            self._tallies[upload_for(tallies, slots, np.int64)] = tallies

    def _with_drafts(self, samples: Samples) -> Tensor:  # [samples, vocabulary]
        """Count the drafted tokens before each sample in a copy, so that a rejected one leaves no trace."""
        tallies = self._tallies[upload_for(self._tallies, samples.slots, np.int64)]
        _add_runs(tallies, np.array(list(samples.drafts)), [draft.token_ids for draft in samples.drafts.values()])
        return tallies


def _add_runs(tallies: Tensor, rows: np.ndarray, runs: Sequence[Sequence[int]]) -> None:
    """Count a run of tokens, of any length, in each of these rows of the tallies."""
    token_ids = np.fromiter(chain.from_iterable(runs), np.int64)
    if len(token_ids):
        places = rows.repeat([len(run) for run in runs]) * tallies.shape[1] + token_ids
        _add(tallies, *np.unique(places, return_counts=True))


def _add(tallies: Tensor, places: np.ndarray, counts: np.ndarray) -> None:
    """Add counts at distinct places in the flattened tallies."""
    index, added = upload_for(tallies, np.stack([places, counts]), np.int64)
    flat = tallies.view(-1)
    flat[index] = (flat[index].clamp_(min=1) + added).clamp_(max=_HIGHEST_TALLY).to(torch.int16)
