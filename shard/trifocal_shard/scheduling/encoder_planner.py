"""Decides what the vision tower does in a step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from trifocal_models.vision.budget import Budget
from trifocal_shard.cache.encoder_cache import EncoderCache, EncoderJob, NeededImage
from trifocal_shard.scheduling.plan import EncoderWork
from trifocal_shard.state.group import ImageSpan

MAX_PAUSED_JOBS = 2  # each can hold a gigabyte of activations
_SMALL_JOB_SHARE = 1 / 8  # of the pixels of each of those. One job so small may pause beside them.


@dataclass
class EncoderSlice:
    """The tower's work in one step, while it is being planned for one row after another, the most urgent first."""

    budget: Budget
    digests: set[bytes]  # of the images that the step may work on
    work: list[EncoderWork] = field(default_factory=list)
    # A row could not start an image, as too many are paused. The place of the next that ends is kept for it.
    is_pause_awaited: bool = False


@dataclass(frozen=True)
class EncoderPlanner:
    """Shares a step's budget out between jobs. An image that fits is finished, and a larger one is paused."""

    cache: EncoderCache
    joint_flops: Callable[[Sequence[Sequence[int]]], float]  # of encoding images of these shapes together
    rank_count: int

    def flops_left(self, span: ImageSpan) -> float:
        image = self.cache.needed[span.digest]
        if image.embeddings is not None:
            return 0
        alone = self._flops_alone(image)
        return min(alone, image.job.flops_left) if image.job else alone

    def plan(self, spans: list[ImageSpan], step: EncoderSlice) -> bool:
        """Add to the step what its budget allows, and return whether it will have all these images' embeddings."""
        images = [self.cache.needed[span.digest] for span in spans]
        # Paused images first: until they end, the others may not be allowed to start.
        images.sort(key=lambda image: image.job is None)
        return all(self._plan_image(image, step) for image in images)

    def _plan_image(self, image: NeededImage, step: EncoderSlice) -> bool:
        budget = step.budget
        if image.embeddings is not None or (image.job and image.job.is_end_planned):
            return True
        if image.pixels is None or budget.left <= 0:
            return False
        job = image.job or self._new_job(image, step)
        if job is None:
            return False
        flops = min(job.flops_left, budget.left)
        job.flops_left -= flops
        budget.left -= flops
        job.is_end_planned = job.flops_left == 0
        step.work.append(EncoderWork(job, flops))
        return job.is_end_planned

    def _new_job(self, first: NeededImage, step: EncoderSlice) -> EncoderJob | None:
        """Start a job for an image and any that fit beside it. Return None if it would pause, and too many have."""
        first_flops = self._flops_alone(first)
        if first_flops > step.budget.left and (step.is_pause_awaited or not self._may_pause(first)):
            step.is_pause_awaited = True
            return None

        # Small images join in while all fit in this step. So do others, while a rank would stand idle.
        images = [first]
        room = step.budget.left - first_flops
        idle_ranks = self.rank_count - _frame_count(first)
        for other in self.cache.needed.values():
            if other is first or other.pixels is None or other.job or other.span.digest not in step.digests:
                continue
            flops = self._flops_alone(other)
            if flops <= room or (idle_ranks > 0 and flops <= 2 * first_flops):
                images.append(other)
                room -= flops
                idle_ranks -= _frame_count(other)

        job = EncoderJob(images, self.joint_flops([image.span.shape for image in images]))
        for image in images:
            image.job = job
        return job

    def _may_pause(self, image: NeededImage) -> bool:
        paused = {each.job for each in self.cache.needed.values() if each.job and not each.job.is_end_planned}
        if len(paused) != MAX_PAUSED_JOBS:
            return len(paused) < MAX_PAUSED_JOBS
        least = min(sum(math.prod(each.span.shape) for each in job.images) for job in paused)
        return math.prod(image.span.shape) <= _SMALL_JOB_SHARE * least

    def _flops_alone(self, image: NeededImage) -> float:
        if image.flops is None:
            image.flops = self.joint_flops([image.span.shape])
        return image.flops


def _frame_count(image: NeededImage) -> int:
    frames, *_ = image.span.shape
    return frames
