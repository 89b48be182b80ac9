"""The recurrent layers of the simulation's model. A state is a hash of the tokens that it has taken in."""

import numpy as np

from trifocal_kernels.operands import NO_STATE
from trifocal_shard.execution.state_inputs import KeptDraftInputs

_GARBAGE = 12345


def hashed(entries, state=0):
    for entry in entries.tolist():
        state = hash((state, *entry))
    return state


class HashingStates:
    """Does with hashes what `StateMetadata` says, and checks what it promises."""

    def __init__(self, count):
        self.values = [_GARBAGE] * count
        self.draft_inputs = np.empty((0, 5), np.int64)

    def forward(self, entries, inputs, copies=()):
        """Return the state after each token."""
        for copy in copies:
            self.values[copy.destination] = self.values[copy.source]
        written = [state for state in [*inputs.destinations, *inputs.snapshot_mapping] if state != NO_STATE]
        assert len(written) == len(set(written))
        after_each = []
        drafts = [self.draft_inputs[:0]]
        for row, (source, destination) in enumerate(zip(inputs.sources, inputs.destinations, strict=True)):
            assert source in (destination, NO_STATE)
            start, stop = inputs.query_starts[row : row + 2]
            first_draft = stop - np.diff(inputs.draft_starts)[row]
            drafts.append(entries[first_draft:stop])
            state = 0 if source == NO_STATE else self.values[source]
            for token in range(start, stop):
                state = hashed(entries[token : token + 1], state)
                after_each.append(state)
                if inputs.snapshot_mapping[token] != NO_STATE:
                    self.values[inputs.snapshot_mapping[token]] = state
                if token + 1 == first_draft:
                    self.values[destination] = state
        self.draft_inputs = np.concatenate(drafts)
        return after_each

    def keep_drafts(self, kept):
        inputs = KeptDraftInputs.gather(kept)
        self.forward(self.draft_inputs[inputs.indexes], inputs.states)
