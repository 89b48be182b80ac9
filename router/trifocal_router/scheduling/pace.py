"""Sizes the shard's calls from how long its steps have been taking."""

import math

from trifocal_proto import generate_pb2 as pb

_DECODE_CALL_SECONDS = 0.05
_MAX_DECODE_STEPS = 64
_LEAD_SECONDS = 0.005  # enough for the next call to reach the shard
_IDLE_SLICE_SECONDS = 0.4  # larger slices are no faster, and a newcomer would wait for them
_SHARE_OF_STALL_LIMIT = 0.85  # to aim at, as step times scatter
_DECAY = 0.7  # the weight that the past keeps at each measurement


class Pace:
    """Moving averages of a decode step's time and of the rate of prompt work. All clocks of scheduling are here."""

    def __init__(self, shard: pb.ShardInfo, max_stall_seconds: float) -> None:
        self._max_stall_seconds = max_stall_seconds
        self._decode_seconds = shard.decode_step_seconds
        # The rate is kept as two sums, so that a small slice, which is mostly overhead, counts for little.
        self._prompt_seconds = 0.05
        self._prompt_flops = shard.prompt_flops_per_second * self._prompt_seconds

    def observe(self, reply: pb.StepReply) -> None:
        if reply.prompt_flops:
            decode_seconds = self._decode_seconds if reply.decoded_rows else 0
            prompt_seconds = max(reply.seconds - decode_seconds, reply.seconds / 4)
            self._prompt_seconds = _DECAY * self._prompt_seconds + prompt_seconds
            self._prompt_flops = _DECAY * self._prompt_flops + reply.prompt_flops
        elif reply.decoded_rows:
            self._decode_seconds = _DECAY * self._decode_seconds + (1 - _DECAY) * reply.seconds

    @property
    def decode_steps(self) -> int:
        """How many steps a Decode call runs."""
        return max(1, min(_MAX_DECODE_STEPS, round(_DECODE_CALL_SECONDS / self._decode_seconds)))

    @property
    def lead_steps(self) -> int:
        """The next call is made when the current one has this many steps to go: late, so that it uses a fresh reply."""
        return math.ceil(_LEAD_SECONDS / self._decode_seconds)

    @property
    def flops(self) -> float:
        """The prompt work of a step that running rows wait for. It is a third of the step even if that stalls them."""
        within_limit = _SHARE_OF_STALL_LIMIT * self._max_stall_seconds - self._decode_seconds
        return self._flops_in(max(within_limit, self._decode_seconds / 2))

    @property
    def idle_flops(self) -> float:
        """The prompt work of a step while no row is running."""
        return max(self._flops_in(_IDLE_SLICE_SECONDS), self.flops)

    def _flops_in(self, seconds: float) -> float:
        return seconds * self._prompt_flops / self._prompt_seconds
