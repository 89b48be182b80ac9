"""The state that steps read of each row, kept in tables by slot."""

import numpy as np

from trifocal_kernels.operands import NO_ADAPTER
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.state.group import RowGroup

NOT_COUNTED = -1

# A number or a flag that is added to the message becomes a column here. A field that is unset reads as 0.
_SAMPLING_FIELDS = [field.name for field in pb.Sampling.DESCRIPTOR.fields if field.message_type is None]
_GROUP_FIELDS = [
    "min_new_tokens",
    "max_new_tokens",
    "beam_candidates",
    "has_bans",
    "has_penalty",
    "has_matcher",
    "bias_count",
]
_SETTINGS = np.dtype([*((name, np.float64) for name in _SAMPLING_FIELDS + _GROUP_FIELDS), ("seed", np.uint64)])


class SlotTable:
    """A row keeps one slot from its admission or fork to its release, whatever batches it moves through.

    A slot is written when its row changes, so a step only gathers the slots of its rows. The tables grow on demand.
    """

    def __init__(self) -> None:
        self.page_table = np.zeros((1, 1), np.int32)  # [slots, pages]; entries past a row's `page_count` are stale
        self.settings = np.zeros(1, _SETTINGS)  # [slots]
        self.adapters = np.full(1, NO_ADAPTER, np.int32)  # [slots]
        # [slots]: how many of a row's generated tokens the sampler has counted for its penalties, after its prompt
        self.counted = np.full(1, NOT_COUNTED)
        self._free_list = [0]

    @property
    def used(self) -> int:
        return len(self.settings) - len(self._free_list)

    def allocate(self, group: RowGroup) -> int:
        """Return a slot for the first row of a request."""
        slot = self._take()
        self.adapters[slot] = group.adapter
        sampling = group.sampling
        settings = self.settings[slot]
        for name in _SAMPLING_FIELDS:
            settings[name] = getattr(sampling, name)
        for name in _GROUP_FIELDS:
            settings[name] = getattr(group, name)
        settings["seed"] = next(iter(group.choices.values())).seed
        return slot

    def fork(self, parent: int) -> int:
        """Return a new slot with a copy of the parent's state."""
        slot = self._take()
        self.page_table[slot] = self.page_table[parent]
        self.settings[slot] = self.settings[parent]
        self.adapters[slot] = self.adapters[parent]
        return slot

    def free(self, slot: int) -> None:
        self.counted[slot] = NOT_COUNTED
        self._free_list.append(slot)

    def set_page(self, slot: int, index: int, page: int) -> None:
        """Set a row's page, which is one that it has or the next."""
        width = self.page_table.shape[1]
        if index == width:
            self.page_table = np.pad(self.page_table, [(0, 0), (0, width)])
        self.page_table[slot, index] = page

    def _take(self) -> int:
        if not self._free_list:
            size = len(self.settings)
            self.page_table = np.pad(self.page_table, [(0, size), (0, 0)])
            self.settings = np.concatenate([self.settings, np.zeros(size, _SETTINGS)])
            self.adapters = np.concatenate([self.adapters, np.full(size, NO_ADAPTER, np.int32)])
            self.counted = np.concatenate([self.counted, np.full(size, NOT_COUNTED)])
            self._free_list = list(reversed(range(size, 2 * size)))
        return self._free_list.pop()
