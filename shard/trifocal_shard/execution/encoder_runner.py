"""Runs the vision tower's share of a step."""

import math

from trifocal_kernels.timestamp import Timestamp
from trifocal_models.vision.budget import FlopsBudget
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_shard.cache.encoder_cache import EncoderCache, EncoderJob
from trifocal_shard.scheduling.plan import EncoderWork
from trifocal_shard.state.group import EncodingTime


class EncoderRunner:
    """Takes each job as far as the plan says, and puts the embeddings of those that end in the encoder cache."""

    def __init__(self, encoder: DataParallelEncoder, cache: EncoderCache) -> None:
        self._encoder = encoder
        self._cache = cache
        self._budget = FlopsBudget()  # which every paused job goes on reading

    def launch(self, work: EncoderWork) -> float:
        """Return the floating-point operations launched. The tower may overshoot the plan to reach a pause."""
        job = work.job
        if job.is_end_planned:
            self._run(job, math.inf)
            return work.flops
        self._run(job, work.flops)
        overdraft = -self._budget.left
        job.flops_left = max(0, job.flops_left - overdraft)
        return work.flops + overdraft

    def _run(self, job: EncoderJob, flops: float) -> None:
        self._budget.left = flops
        if job.progress is None or job.started is None:
            pixels = [image.pixels for image in job.images if image.pixels is not None]
            job.progress = self._encoder.encode(pixels, self._budget, job.images[0].span.adapter)
            job.started = Timestamp(self._encoder.device)
        try:
            while self._budget.left > 0:
                next(job.progress)
        except StopIteration as ended:
            time = EncodingTime(job.started, Timestamp(self._encoder.device))
            for image, embeddings in zip(job.images, ended.value, strict=True):
                self._cache.store(image, embeddings, time)
