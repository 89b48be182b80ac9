"""What the sampler knows of each row of logits."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from trifocal_kernels.transfer import upload
from trifocal_shard.scheduling.plan import Sample
from trifocal_shard.state.slots import SlotTable
from trifocal_shard.state.token_counts import TokenCounts


@dataclass(frozen=True)
class SamplingMetadata:
    """Samples, with what is gathered from their rows' slots. All are in the order of the logits."""

    samples: list[Sample]
    settings: np.ndarray  # [samples], with a named column for each setting; 0 means that it is off
    token_counts: dict[int, TokenCounts]  # by sample, for those that have a penalty
    pending_token_ids: Tensor | None  # [samples]: a token before each that only the device knows of yet

    @classmethod
    def gather(cls, samples: list[Sample], slots: SlotTable, pending_token_ids: Tensor | None) -> "SamplingMetadata":
        sample_slots = [sample.row.slot for sample in samples]
        counts = slots.token_counts
        token_counts = {index: counts[slot] for index, slot in enumerate(sample_slots) if slot in counts}
        return cls(samples, slots.settings.take(sample_slots), token_counts, pending_token_ids)

    def having(self, setting: str) -> np.ndarray:
        """Return the indexes of the samples for which a setting is on."""
        (indexes,) = self.settings[setting].nonzero()
        return indexes


def upload_for(logits: Tensor, values: list | np.ndarray, dtype: type = np.float32) -> Tensor:
    """Return the values as a tensor on the logits' device, without waiting for the device."""
    return upload(np.ascontiguousarray(values, dtype), logits.device)


def within_float32(settings: np.ndarray) -> np.ndarray:
    """Clip positive settings to what float32 can multiply and divide by."""
    return settings.clip(1e-30, 1e30)
