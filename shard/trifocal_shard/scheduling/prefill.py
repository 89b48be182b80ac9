"""Chunked prefill: decides which prompts a step works on, and how far."""

from collections import defaultdict
from dataclasses import dataclass, field

from trifocal_models.vision.budget import FlopsBudget
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.scheduling.encoder_planner import EncoderPlanner, EncoderSlice
from trifocal_shard.scheduling.image_room import first_token
from trifocal_shard.scheduling.plan import Chunk, EncoderWork
from trifocal_shard.scheduling.running import RunningRequests
from trifocal_shard.state.row import Row

_IN_ORDER_EVERY = 4  # slices
_LEAST_PROMPT_TOKENS_PER_RUNNING_ROW = 0.5  # which gives prompts a third of a step
_USUAL_CHUNK_TOKENS = 256


@dataclass(frozen=True)
class PrefillLimits:
    max_tokens: int  # in one step
    flops_per_token: int
    flops_per_key: int  # for each key that a token attends to
    flops_per_scored_token: int  # more, in a prompt whose log-probabilities are asked for


@dataclass
class PrefillSlice:
    """The prompt work of one step."""

    chunks: list[Chunk] = field(default_factory=list)
    encoder_work: list[EncoderWork] = field(default_factory=list)
    decoder_flops: float = 0


class PrefillPlanner:
    """Shares a budget of floating-point operations out between the prefilling rows, for their images and tokens.

    The caller with the least work left goes first, and of its rows the one with the least, so that a short prompt waits
    neither behind a long one nor behind many. In every fourth slice the row with the lowest order key goes first, so
    that a long one is not starved. A slice that so goes ahead of another caller is short, even if no row is running.

    A prompt is computed image by image, so that a row holds the embeddings of little more than its next chunk.
    """

    def __init__(self, running: RunningRequests, encoder: EncoderPlanner, limits: PrefillLimits) -> None:
        self.image_room = encoder.room
        self._running = running
        self._encoder = encoder
        self._limits = limits
        self._slice_count = 0

    def plan(self, call: pb.PrefillCall, running_rows: int, holds_tokens: bool) -> PrefillSlice:
        """Plan a call's slice, for which the step's `running_rows` wait, and if it `holds_tokens`, its reply's."""
        # Look every prompt up in the prefix cache, where other rows may have added pages since the last slice.
        for row in self._running.prefilling:
            row.group.cached_tokens += self._running.kv_cache.match_prefix(row)
        self.retain_images()
        for pixels in call.pixels:
            self._encoder.cache.receive_pixels(pixels)

        # The router's figure rests on earlier steps, and the batch may have grown since.
        least_flops = running_rows * _LEAST_PROMPT_TOKENS_PER_RUNNING_ROW * self._limits.flops_per_token
        busy_flops = max(call.flops, least_flops)
        by_work_left = [row for row in self._least_work_first() if _is_worked_on(row, call)]
        rows = self._in_this_slices_order(by_work_left)
        overtakes_a_caller = bool(rows) and rows[0].group.caller != by_work_left[0].group.caller
        is_idle = running_rows == 0 and not holds_tokens and not overtakes_a_caller
        budget = FlopsBudget(call.idle_flops if is_idle else busy_flops)
        planned = self._fill_slice(EncoderSlice(budget, rows, is_trial=call.HasField("only_request")), busy_flops)
        self._encoder.drop_unclaimed_embeddings()
        self._slice_count += 1
        return planned

    def retain_images(self) -> None:
        """Keep the images that prefilling rows need, and abandon the others."""
        self._encoder.retain(self._running.prefilling)

    def wanted_images(self) -> list[pb.StepReply.WantedImage]:
        """Return the images whose pixels the router should send with the next slice."""
        spans = []
        request_ids = {}
        for row in self._in_this_slices_order(self._least_work_first()):
            for span in row.images_ahead():
                spans.append(span)
                request_ids[span.digest] = row.group.id
        digests = self._encoder.cache.wanted_pixels(spans)
        return [pb.StepReply.WantedImage(request_id=request_ids[digest], digest=digest) for digest in digests]

    def _fill_slice(self, images: EncoderSlice, busy_flops: float) -> PrefillSlice:
        budget = images.budget
        planned = PrefillSlice(encoder_work=images.work)
        tokens_left = self._limits.max_tokens
        keys_in_slice: set[bytes] = set()
        for row in images.rows:
            if budget.left <= 0 or tokens_left == 0:
                break
            keys = self._running.kv_cache.next_prefix_keys(row)
            if keys & keys_in_slice:
                continue  # another row is computing the same, and it will be in the prefix cache
            token_flops = self._token_flops(row)
            ready_tokens = self._plan_images(row, images, tokens_left, token_flops)
            if ready_tokens == 0 or budget.left <= 0:
                continue
            keys_in_slice |= keys

            count = budget.take(ready_tokens, token_flops, max_rows=tokens_left)
            stop = row.computed + count
            planned.chunks.append(Chunk(row, row.computed, stop))
            planned.decoder_flops += count * token_flops
            tokens_left -= count
            if stop == len(row):
                # A first token is due, and should no more wait for others' work than a running row's would.
                budget.left = min(budget.left, busy_flops)
        return planned

    def _plan_images(self, row: Row, images: EncoderSlice, max_tokens: int, token_flops: int) -> int:
        """Plan the images that the row's next chunk could reach, and return how many of its tokens are then ready."""
        for index, span in enumerate(row.images_ahead()):
            tokens_before = max(0, first_token(span) - row.computed)
            if tokens_before >= max_tokens or tokens_before * token_flops >= images.budget.left:
                return tokens_before
            if not self._encoder.plan(row, span, images):
                return tokens_before if index else 0  # the text before a first image is not worth a chunk of its own
        return len(row) - row.computed

    def _least_work_first(self) -> list[Row]:
        of_row = {row: self._flops_left(row) for row in self._running.prefilling}
        of_caller: defaultdict[int, float] = defaultdict(float)
        for row, flops in of_row.items():
            of_caller[row.group.caller] += flops
        return sorted(of_row, key=lambda row: (of_caller[row.group.caller], of_row[row], row.group.order_key))

    def _in_this_slices_order(self, rows: list[Row]) -> list[Row]:
        if not rows or self._slice_count % _IN_ORDER_EVERY:
            return rows
        first = min(rows, key=lambda row: row.group.order_key)
        # It may be waiting for room for an image, so those who stand in the way of that come next.
        return sorted(rows, key=lambda row: (row is not first, not self.image_room.is_waited_for(row)))

    def _flops_left(self, row: Row) -> float:
        for_tokens = (len(row) - row.computed) * self._limits.flops_per_token
        for_images = sum(self._encoder.flops_left(span) for span in row.images_ahead())
        return for_tokens + for_images

    def _token_flops(self, row: Row) -> int:
        """Return roughly what a token in the middle of the row's next chunk costs."""
        keys = row.computed + min(len(row) - row.computed, _USUAL_CHUNK_TOKENS) // 2
        for_scoring = self._limits.flops_per_scored_token if row.group.scores_prompt else 0
        return self._limits.flops_per_token + self._limits.flops_per_key * keys + for_scoring


def _is_worked_on(row: Row, call: pb.PrefillCall) -> bool:
    """Return whether a call may work on a prefilling row. A suspect on trial shares no step with the others."""
    if call.HasField("only_request"):
        return row.group.id == call.only_request
    return not call.HasField("except_request") or row.group.id != call.except_request
