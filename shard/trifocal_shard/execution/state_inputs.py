"""What a step tells the recurrent layers, on the host. `StateMetadata` says what each array means."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from trifocal_kernels.operands import NO_STATE, StateMetadata
from trifocal_models.layers.cache_spec import KeptDrafts
from trifocal_shard.scheduling.plan import StepPlan
from trifocal_shard.speculation.draft import KeptDraft


class StateInputs(NamedTuple):
    query_starts: np.ndarray  # [rows + 1]
    sources: np.ndarray  # [rows]
    destinations: np.ndarray  # [rows]
    draft_starts: np.ndarray  # [rows + 1]
    snapshot_mapping: np.ndarray  # [tokens]
    running_count: int

    @classmethod
    def gather(cls, plan: StepPlan, starts: list[int], query_starts: list[int]) -> "StateInputs":
        """starts: [rows], the place of each row's first token in that row."""
        rows = plan.batch.rows + [chunk.row for chunk in plan.prefills]
        states = np.array([row.state for row in rows])
        draft_counts = np.zeros(len(rows) + 1, np.int32)
        for index, draft in plan.drafts.items():
            draft_counts[index + 1] = len(draft)
        snapshot_mapping = np.full(query_starts[-1], NO_STATE)
        for index, row in enumerate(rows):
            for position, snapshot in row.snapshots.items():
                snapshot_mapping[query_starts[index] + position - 1 - starts[index]] = snapshot
        sources = np.where(np.array(starts) > 0, states, NO_STATE)
        return cls(np.array(query_starts), sources, states, draft_counts.cumsum(), snapshot_mapping, len(plan.batch))

    @classmethod
    def padding(cls, tokens: int) -> "StateInputs":
        no_states = np.full(tokens, NO_STATE)
        return cls(np.arange(tokens + 1), no_states, no_states, np.zeros(tokens + 1, np.int32), no_states, tokens)

    def padded(self, size: int) -> "StateInputs":
        """Return the same step with `size` tokens and `size` rows, of which those that are added have no state.

        Each added token is a row. If there are drafts, empty rows follow.
        """
        rows = len(self.sources)
        tokens = len(self.snapshot_mapping)
        added_rows = np.full(size - rows, NO_STATE)
        added_starts = np.arange(tokens + 1, tokens + 1 + len(added_rows)).clip(max=size)
        return StateInputs(
            query_starts=np.concatenate([self.query_starts, added_starts]),
            sources=np.concatenate([self.sources, added_rows]),
            destinations=np.concatenate([self.destinations, added_rows]),
            draft_starts=np.concatenate([self.draft_starts, self.draft_starts[-1:].repeat(len(added_rows))]),
            snapshot_mapping=np.concatenate([self.snapshot_mapping, np.full(size - tokens, NO_STATE)]),
            running_count=size,
        )

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            "state_query_starts": self.query_starts,
            "sources": self.sources,
            "destinations": self.destinations,
            "draft_starts": self.draft_starts,
            "snapshot_mapping": self.snapshot_mapping,
        }

    def metadata(self, tensors: Mapping[str, Tensor]) -> StateMetadata:
        """tensors: `arrays()` on the device."""
        return StateMetadata(
            query_starts=tensors["state_query_starts"],
            sources=tensors["sources"],
            destinations=tensors["destinations"],
            draft_starts=tensors["draft_starts"],
            snapshot_mapping=tensors["snapshot_mapping"],
            running_count=self.running_count,
        )


class KeptDraftInputs(NamedTuple):
    """A step of the recurrent layers alone, in which each row brings the tokens that it has kept of its draft."""

    indexes: np.ndarray  # [tokens], among all the drafted tokens of the step before
    states: StateInputs

    @classmethod
    def gather(cls, kept: list[KeptDraft]) -> "KeptDraftInputs":
        indexes = np.array([index for each in kept for index in each.tokens], np.int32)
        states = np.array([each.state for each in kept], np.int32)
        query_starts = np.cumsum([0, *(len(each.tokens) for each in kept)])
        no_drafts = np.zeros_like(query_starts)
        no_snapshots = np.full(len(indexes), NO_STATE)
        return cls(indexes, StateInputs(query_starts, states, states, no_drafts, no_snapshots, len(kept)))

    def padded(self, size: int) -> "KeptDraftInputs":
        return KeptDraftInputs(np.pad(self.indexes, (0, size - len(self.indexes))), self.states.padded(size))

    def arrays(self) -> dict[str, np.ndarray]:
        return self.states.arrays() | {"indexes": self.indexes}

    def kept_drafts(self, tensors: Mapping[str, Tensor]) -> KeptDrafts:
        """tensors: `arrays()` on the device."""
        return KeptDrafts(tensors["indexes"], self.states.metadata(tensors))
