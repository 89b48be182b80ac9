"""What the sampler knows of each row of logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from trifocal_kernels.transfer import upload
from trifocal_shard.speculation.draft import Draft
from trifocal_shard.state.row import Row
from trifocal_shard.state.slots import SlotTable


class Samples:
    """The tokens that a step chooses, as columns: an object for each would cost more than all else in a step."""

    def __init__(
        self,
        rows: list[Row],
        slots: np.ndarray,
        logits_indexes: np.ndarray,
        drafts: dict[int, Draft] | None = None,
    ) -> None:
        self.rows = rows  # a row with a draft has several samples, one after another
        self.slots = slots  # [samples]
        self.logits_indexes = logits_indexes  # [samples]: among the step's tokens, the one that each follows
        self.drafts = drafts or {}  # by sample: the drafted tokens before it, which its row does not have
        self.generated = np.array([len(row.generated) for row in rows], np.intp)  # [samples]: the tokens before each
        for index, draft in self.drafts.items():
            self.generated[index] += len(draft)

    def __len__(self) -> int:
        return len(self.rows)

    def __add__(self, later: "Samples") -> "Samples":
        return Samples(
            self.rows + later.rows,
            np.concatenate([self.slots, later.slots]),
            np.concatenate([self.logits_indexes, later.logits_indexes]),
            self.drafts | {len(self) + index: draft for index, draft in later.drafts.items()},
        )

    def select(self, indexes: Sequence[int]) -> "Samples":
        """Return the samples at these ascending indexes."""
        if len(indexes) == len(self):
            return self
        drafts = {new: self.drafts[old] for new, old in enumerate(indexes) if old in self.drafts}
        kept = np.array(indexes, np.intp)
        return Samples([self.rows[index] for index in indexes], self.slots[kept], self.logits_indexes[kept], drafts)

    def index_by_slot(self, table: SlotTable) -> np.ndarray:  # [slots]
        """Return for each slot the index of its row's last sample, or -1."""
        indexes = np.full(len(table.settings), -1)
        indexes[self.slots] = np.arange(len(self))
        return indexes


@dataclass(frozen=True)
class SamplingMetadata:
    """Samples, with the settings from their rows' slots. Both are in the order of the logits."""

    samples: Samples
    settings: np.ndarray  # [samples], with a named column for each setting; 0 means that it is off
    table: SlotTable

    @classmethod
    def gather(cls, samples: Samples, table: SlotTable) -> "SamplingMetadata":
        return cls(samples, table.settings.take(samples.slots), table)

    def having(self, setting: str) -> np.ndarray:
        """Return the indexes of the samples for which a setting is on."""
        (indexes,) = self.settings[setting].nonzero()
        return indexes

    def rows_having(self, setting: str) -> list[tuple[int, Row]]:
        """Return those indexes, each with its sample's row."""
        return [(index, self.samples.rows[index]) for index in self.having(setting).tolist()]


def upload_for(logits: Tensor, values: list | np.ndarray, dtype: type = np.float32) -> Tensor:
    """Return the values as a tensor on the logits' device, without waiting for the device."""
    return upload(np.ascontiguousarray(values, dtype), logits.device)


def index_of(logits: Tensor, samples: np.ndarray) -> Tensor | slice:
    """Return ascending samples as an index into the logits. If they are all, indexing by it copies nothing."""
    return slice(None) if len(samples) == len(logits) else upload_for(logits, samples, np.int64)


def within_float32(settings: np.ndarray) -> np.ndarray:
    """Clip positive settings to what float32 can multiply and divide by."""
    return np.minimum(np.maximum(settings, 1e-30), 1e30)
