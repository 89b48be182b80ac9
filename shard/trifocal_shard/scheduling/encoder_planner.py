"""Decides what the vision tower does in a step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from trifocal_models.vision.budget import FlopsBudget
from trifocal_shard.cache.encoder_cache import EncoderCache, EncoderJob, NeededImage
from trifocal_shard.scheduling.image_room import ImageRoom, is_at_hand, token_count
from trifocal_shard.scheduling.plan import EncoderWork
from trifocal_shard.state.group import ImageSpan
from trifocal_shard.state.row import Row

MAX_PAUSED_JOBS = 2  # more would only make each end later
_SMALL_JOB_SHARE = 1 / 8  # of the tokens of each of those. One job so small may pause beside them.


@dataclass
class EncoderSlice:
    """The tower's work in one step, while it is being planned for one row after another, the most urgent first."""

    budget: FlopsBudget
    rows: list[Row]  # whose images the step may work on
    is_trial: bool  # of a suspect, which has steps of its own
    work: list[EncoderWork] = field(default_factory=list)
    # A row could not start an image, as too many are paused. The place of the next that ends is kept for it.
    is_pause_awaited: bool = False

    @cached_property
    def first_in_order(self) -> Row:
        return min(self.rows, key=lambda row: row.group.order_key)


@dataclass
class EncoderPlanner:
    """Shares a step's budget out between jobs. An image that fits is finished, and a larger one is paused.

    Only the images that have a place in the `room` keep embeddings while a step runs.
    """

    cache: EncoderCache
    joint_flops: Callable[[Sequence[Sequence[int]]], float]  # of encoding images of these shapes together
    rank_count: int
    room: ImageRoom
    _dropped: set[bytes] = field(default_factory=set, init=False)  # digests of embeddings to look up in the cache again

    def retain(self, rows: list[Row]) -> None:
        """Keep the images that these prefilling rows need, and abandon the others."""
        spans = [span for row in rows for span in row.images_ahead()]
        if self._dropped:
            self.cache.retain(span for span in spans if span.digest not in self._dropped)
            self._dropped = set()
        self.cache.retain(spans)
        self.room.release(rows, self.cache.needed)

    def drop_unclaimed_embeddings(self) -> None:
        """Once a step is planned, leave the embeddings that have no room to the cache, which may evict them."""
        claimed = self.room.claimed_digests()
        for digest, image in self.cache.needed.items():
            if image.embeddings is not None and digest not in claimed:
                image.embeddings = None
                self._dropped.add(digest)

    def flops_left(self, span: ImageSpan) -> float:
        image = self.cache.needed[span.digest]
        if image.embeddings is not None:
            return 0
        alone = self._flops_alone(image)
        return min(alone, image.job.flops_left) if image.job else alone

    def plan(self, row: Row, span: ImageSpan, step: EncoderSlice) -> bool:
        """Add to the step what its budget allows, and return whether it will have the embeddings of a row's image.

        It must have those of the row's earlier images, and have budget left.
        """
        image = self.cache.needed[span.digest]
        if not is_at_hand(image):
            return False
        if not self.room.has_claim(row, span) and not self._let_in(row, span, step):
            self._wait(row, span, step)
            return False
        if image.embeddings is not None:
            return True
        return self._advance(image.job or self._new_job(image, step), step)

    def _let_in(self, row: Row, span: ImageSpan, step: EncoderSlice) -> bool:
        """Claim room for an image, unless there is none, or it would pause and too many have."""
        image = self.cache.needed[span.digest]
        is_new = image.embeddings is None and image.job is None
        if is_new and self._flops_alone(image) > step.budget.left and not self._may_pause(row, span, step):
            step.is_pause_awaited = True
            return False
        return self.room.claim(row, span)

    def _may_pause(self, row: Row, span: ImageSpan, step: EncoderSlice) -> bool:
        if step.is_trial and not any(self.cache.needed[each.digest].job for each in row.images_ahead()):
            return True  # its steps could not end the others' jobs, and would be empty
        is_last_place_kept = len(self.room.paused_since_reservation()) >= MAX_PAUSED_JOBS - 1
        if (step.is_pause_awaited or is_last_place_kept) and not self.room.is_reserved_for(row):
            return False
        paused = self.room.paused_jobs()
        if len(paused) != MAX_PAUSED_JOBS:
            return len(paused) < MAX_PAUSED_JOBS
        least = min(sum(token_count(image.span) for image in job.images) for job in paused)
        return token_count(span) <= _SMALL_JOB_SHARE * least

    def _wait(self, row: Row, span: ImageSpan, step: EncoderSlice) -> None:
        spans = row.images_ahead()
        if span is not spans[0]:
            return  # the row has the tokens of its earlier images to compute
        self.room.wait(row, span, is_first_in_order=row is step.first_in_order)
        # Its later images may be paused for requests that have left. Until they end, they may be what it waits for.
        for later in spans:
            job = self.cache.needed[later.digest].job
            if job:
                self._advance(job, step)

    def _advance(self, job: EncoderJob, step: EncoderSlice) -> bool:
        """Give a job what it needs of the step's budget, and return whether it will end."""
        budget = step.budget
        if not job.is_end_planned and budget.left > 0:
            flops = min(job.flops_left, budget.left)
            job.flops_left -= flops
            budget.left -= flops
            job.is_end_planned = job.flops_left == 0
            step.work.append(EncoderWork(job, flops))
        return job.is_end_planned

    def _new_job(self, first: NeededImage, step: EncoderSlice) -> EncoderJob:
        """Start a job for an image that has room, and for any with the same adapter that fit beside it."""
        images = {first.span.digest: first}
        first_flops = self._flops_alone(first)
        spare_flops = step.budget.left - first_flops
        spare_tokens = self.room.tokens - token_count(first.span)  # no job is larger than the room or its one image
        idle_ranks = self.rank_count - _frame_count(first)
        for row in step.rows:
            for span in row.images_ahead():
                if self.room.has_claim(row, span):
                    continue
                other = self.cache.needed[span.digest]
                if other.pixels is None or other.job or span.digest in images or span.adapter != first.span.adapter:
                    break
                # Small images join in while all fit in this step. So do others, while a rank would stand idle.
                flops = self._flops_alone(other)
                is_welcome = flops <= spare_flops or (idle_ranks > 0 and flops <= 2 * first_flops)
                if not is_welcome or token_count(span) > spare_tokens or not self.room.claim(row, span):
                    break
                images[span.digest] = other
                spare_flops -= flops
                spare_tokens -= token_count(span)
                idle_ranks -= _frame_count(other)

        job = EncoderJob(list(images.values()), self.joint_flops([image.span.shape for image in images.values()]))
        for image in job.images:
            image.job = job
        self.room.add_job(job)
        return job

    def _flops_alone(self, image: NeededImage) -> float:
        if image.flops is None:
            image.flops = self.joint_flops([image.span.shape])
        return image.flops


def _frame_count(image: NeededImage) -> int:
    frames, *_ = image.span.shape
    return frames
