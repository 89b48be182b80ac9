"""Sizes the shard's calls from how long its steps have been taking."""

import math

from trifocal_proto import generate_pb2 as pb

_DECODE_CALL_SECONDS = 0.05
_LEAD_SECONDS = 0.005  # enough for the next call to reach the shard
_IDLE_SLICE_SECONDS = 0.4  # larger slices are no faster, and a newcomer would wait for them
_AIM = 0.85  # of the stall limit, as step times scatter
_MEMORY = 0.7  # the weight that the past keeps at each measurement


class Pace:
    def __init__(self, shard: pb.ShardInfo, max_stall_seconds: float) -> None:
        self._max_stall = max_stall_seconds
        self._decode_seconds = shard.decode_step_seconds
        # Kept as two sums, so that a small slice, which is mostly overhead, counts for little.
        self._prompt_seconds = 0.05
        self._prompt_flops = shard.prompt_flops_per_second * self._prompt_seconds

    def observe(self, reply: pb.StepReply) -> None:
        if reply.prompt_flops:
            decoding = self._decode_seconds if reply.decoded_rows else 0
            self._prompt_seconds = _MEMORY * self._prompt_seconds + max(reply.seconds - decoding, reply.seconds / 4)
            self._prompt_flops = _MEMORY * self._prompt_flops + reply.prompt_flops
        elif reply.decoded_rows:
            self._decode_seconds = _MEMORY * self._decode_seconds + (1 - _MEMORY) * reply.seconds

    @property
    def decode_steps(self) -> int:
        return max(1, min(64, round(_DECODE_CALL_SECONDS / self._decode_seconds)))

    @property
    def lead_steps(self) -> int:
        """The next call is made when the current one has this many steps to go: late, so that its news is fresh."""
        return math.ceil(_LEAD_SECONDS / self._decode_seconds)

    @property
    def flops(self) -> float:
        """Prompt work for a step that running rows wait for. Where decoding alone breaks the limit, a third of it."""
        return self._flops_in(max(_AIM * self._max_stall - self._decode_seconds, self._decode_seconds / 2))

    @property
    def idle_flops(self) -> float:
        return max(self._flops_in(_IDLE_SLICE_SECONDS), self.flops)

    def _flops_in(self, seconds: float) -> float:
        return seconds * self._prompt_flops / self._prompt_seconds
