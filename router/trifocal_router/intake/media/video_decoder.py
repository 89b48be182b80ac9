"""Decodes video files in a worker process, within a budget of memory.

A header does not tell what a decoder will take: a file of 100 KB can have it hold 16 frames of any size, in each of
many streams. So a file is first given little memory, and starts again with more if that is not enough.
"""

import os
from contextlib import suppress

from trifocal_models.processor import PreparedImage, Processor, UnusableMediaError
from trifocal_router.errors import UnavailableError
from trifocal_router.fairness.budget import Budget
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.intake.media.clock import DecodeClock, refusal
from trifocal_router.intake.media.pixel_cache import PixelCache
from trifocal_router.intake.media.video_job import VideoJob, VideoReader
from trifocal_router.intake.pieces import Marker
from trifocal_router.worker_process import (
    JobCrashedError,
    JobLimits,
    JobMemoryError,
    JobRaisedError,
    JobTimeoutError,
    WorkerProcess,
    WorkerUnavailableError,
)

_MEMORY_SHARES = 1 / 8, 1 / 4, 1  # of --video-memory-mb, for each attempt
_BUDGET_SHARE = 1 / 2  # of the same, for each media worker


class VideoDecoder:
    """Owns the worker process for videos, and the budget of the memory that its jobs take."""

    def __init__(self, processor: Processor, cache: PixelCache, memory_bytes: int, media_workers: int) -> None:
        self.memory = Budget(_BUDGET_SHARE * memory_bytes * media_workers)
        self._cache = cache
        self._memory_bytes = memory_bytes
        self._stop_reason = ""
        self._worker: WorkerProcess[VideoJob, PreparedImage | UnusableMediaError] = WorkerProcess(
            VideoReader, lambda: (processor,)
        )

    async def decode(self, job: VideoJob, ticket: Ticket, clock: DecodeClock, marker: Marker) -> PreparedImage:
        """Return the video as the model takes it. Cancelling this ends the work at once."""
        for share in _MEMORY_SHARES:
            memory_bytes = int(share * self._memory_bytes)
            with self.memory.account(ticket) as turn:
                await turn.take(memory_bytes)
                if cached := self._cache.get(job.key):  # another request has brought the same file meanwhile
                    return cached
                with suppress(JobMemoryError), clock.running(marker):  # a discarded attempt's time is not counted
                    video = await self._attempt(job, memory_bytes, clock)
                    self._cache.put(job.key, video)
                    return video
        raise refusal(marker, f"decoding it takes more than {self._memory_bytes >> 20} MiB (--video-memory-mb)")

    def stop(self, reason: str) -> None:
        """End the worker process. The jobs in it, and any later ones, fail with this reason."""
        self._stop_reason = reason
        self._worker.close()

    async def _attempt(self, job: VideoJob, memory_bytes: int, clock: DecodeClock) -> PreparedImage:
        seconds = clock.seconds_left
        memory_bytes += job.prepared_bytes  # which intake has taken from another budget
        limits = JobLimits(seconds * (os.cpu_count() or 1), memory_bytes, wall_seconds=seconds)
        try:
            outcome = await self._worker.run(job, limits)
        except JobTimeoutError:
            raise clock.timeout_error() from None
        except (JobCrashedError, JobRaisedError) as error:
            raise UnusableMediaError(f"it cannot be decoded: {error}") from error
        except WorkerUnavailableError as error:
            raise UnavailableError(self._stop_reason or f"the video could not be decoded: {error}") from error
        if isinstance(outcome, UnusableMediaError):
            raise outcome
        return outcome
