"""Sizes the shard's calls from how long its steps have been taking."""

import math

from trifocal_proto import generate_pb2 as pb

_DECODE_CALL_SECONDS = 0.05
_LONG_DECODE_CALL_SECONDS = 0.5  # of one that the next call cuts short
_MAX_DECODE_STEPS = 64
_LEAD_SECONDS = 0.005  # enough for the next call to reach the shard
_IDLE_SLICE_SECONDS = 0.4  # larger slices are no faster, and a newcomer would wait for them
_SHARE_OF_STALL_LIMIT = 0.85  # to aim at, as step times scatter
_SHARED_STEP_SHARE = 0.5  # of the stall limit, for the decoding of a step whose rows take turns
_DECAY = 0.7  # the weight that the past keeps at each measurement


class Pace:
    """Moving averages of a decode step's time and of the rate of prompt work. All clocks of scheduling are here."""

    def __init__(self, shard: pb.ShardInfo, max_stall_seconds: float) -> None:
        self._max_stall_seconds = max_stall_seconds
        # Under overlap scheduling a newcomer finds two slices on the device.
        self._idle_seconds = _IDLE_SLICE_SECONDS / 2 if shard.overlap_scheduling else _IDLE_SLICE_SECONDS
        self._one_row_seconds = shard.decode_step_seconds
        self._decode_seconds = shard.decode_step_seconds
        self._decode_rows = 1.0
        # The rate is kept as two sums, so that a small slice, which is mostly overhead, counts for little.
        self._prompt_seconds = 0.05
        self._prompt_flops = shard.prompt_flops_per_second * self._prompt_seconds

    def observe(self, reply: pb.StepReply) -> None:
        rows = reply.decoded_rows + reply.drafted_tokens  # a drafted token costs about what a row does
        if reply.prompt_flops:
            decode_seconds = self._seconds_for(rows)
            prompt_seconds = max(reply.seconds - decode_seconds, reply.seconds / 4)
            self._prompt_seconds = _DECAY * self._prompt_seconds + prompt_seconds
            self._prompt_flops = _DECAY * self._prompt_flops + reply.prompt_flops
        elif rows:
            self._decode_seconds = _DECAY * self._decode_seconds + (1 - _DECAY) * reply.seconds
            self._decode_rows = _DECAY * self._decode_rows + (1 - _DECAY) * rows
            self._one_row_seconds = min(self._one_row_seconds, reply.seconds)

    def decode_steps(self, rows: int) -> int:
        """Return how many steps a Decode call of so many rows runs."""
        return self._steps_in(_DECODE_CALL_SECONDS, rows)

    def long_decode_steps(self, rows: int) -> int:
        """Return the same for a call that nobody has to wait for, as the next one cuts it short."""
        return self._steps_in(_LONG_DECODE_CALL_SECONDS, rows)

    def lead_steps(self, rows: int) -> int:
        """The next call is made when the current one has this many steps to go: late, so that it uses a fresh reply."""
        seconds = self._most_seconds_for(rows)
        if seconds > self._max_stall_seconds + 2 * self._one_row_seconds:
            return 0  # beside such a step the round trip is nothing, and a newcomer would wait for two of them
        return math.ceil(_LEAD_SECONDS / self._decode_seconds)

    @property
    def quick_rows(self) -> int:
        """How many rows a step can decode in half the stall limit, or in twice the time of one row."""
        seconds = max(_SHARED_STEP_SHARE * self._max_stall_seconds, 2 * self._one_row_seconds)
        return max(1, int((seconds - self._one_row_seconds) / self._seconds_per_row))

    def flops(self, is_shared: bool = False) -> float:
        """Return the prompt work of a step that running rows wait for. It is a third of it even if that stalls them.

        A step that `is_shared` decodes only the `quick_rows`.
        """
        decode_seconds = self._seconds_for(self.quick_rows) if is_shared else self._decode_seconds
        within_limit = _SHARE_OF_STALL_LIMIT * self._max_stall_seconds - decode_seconds
        return self._flops_in(max(within_limit, decode_seconds / 2))

    @property
    def idle_flops(self) -> float:
        """The prompt work of a step while no row is running."""
        return max(self._flops_in(self._idle_seconds), self.flops())

    @property
    def _seconds_per_row(self) -> float:
        return max(1e-6, (self._decode_seconds - self._one_row_seconds) / self._decode_rows)

    def _steps_in(self, seconds: float, rows: int) -> int:
        return max(1, min(_MAX_DECODE_STEPS, round(seconds / self._most_seconds_for(rows))))

    def _most_seconds_for(self, rows: int) -> float:
        """Return the longest that a step may take, if it has more rows than recent ones had."""
        return self._decode_seconds * max(1, rows / self._decode_rows)

    def _seconds_for(self, rows: int) -> float:
        """Return the time to decode so many rows, which is taken to be no more than that of recent steps."""
        return min(self._decode_seconds, self._one_row_seconds + rows * self._seconds_per_row) if rows else 0

    def _flops_in(self, seconds: float) -> float:
        return seconds * self._prompt_flops / self._prompt_seconds
