"""Decides how many states of recurrent layers a shard keeps, for its rows and for the prefix cache's snapshots."""

import math

from trifocal_models.layers.decoder import Decoder
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.speculation.cost import MAX_STEP_DRAFTS
from trifocal_shard.startup.config import StartError

_LEAST_STATES = 2  # a row's, and the one that it is copied from
_LEAST_DEFAULT_STATES = 4
_STATES_PER_ROW = 2  # by default, at most
_SNAPSHOTS_BEYOND_THOSE = 32


def count_states(decoder: Decoder, call: pb.WarmupCall, default_bytes: int) -> int:
    """Return the states that the flag asks for, or else those that fit in `default_bytes` and are of use."""
    state_bytes = decoder.cache_bytes_per_state
    if not state_bytes:
        return 0
    if not call.HasField("state_cache_bytes"):
        of_use = _STATES_PER_ROW * call.max_batch_rows + _SNAPSHOTS_BEYOND_THOSE
        return max(_LEAST_DEFAULT_STATES, min(default_bytes // state_bytes, of_use))
    if call.state_cache_bytes < _LEAST_STATES * state_bytes:
        least_mib = math.ceil(_LEAST_STATES * state_bytes / 2**20)
        raise StartError(f"--state-cache-mb must be at least {least_mib}, for {_LEAST_STATES} of this model's states")
    return call.state_cache_bytes // state_bytes


def state_cache_bytes(decoder: Decoder, states: int) -> int:
    return states * decoder.cache_bytes_per_state + MAX_STEP_DRAFTS * decoder.cache_bytes_per_drafted_token
