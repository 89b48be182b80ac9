"""Decodes video files in a worker process, within a budget of memory."""

from trifocal_models.processor import PreparedImage, Processor
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.intake.media.clock import DecodeClock, Subject
from trifocal_router.intake.media.media_worker import Allowance, MediaWorker
from trifocal_router.intake.media.pixel_cache import PixelCache
from trifocal_router.intake.media.video_job import VideoJob, VideoReader


class VideoDecoder(MediaWorker):
    """Owns the worker process for videos."""

    memory_flag = "--video-memory-mb"

    def __init__(self, processor: Processor, cache: PixelCache, memory_bytes: int, media_workers: int) -> None:
        super().__init__(VideoReader, processor, memory_bytes, media_workers)
        self._cache = cache

    async def decode(self, job: VideoJob, ticket: Ticket, clock: DecodeClock, subject: Subject) -> PreparedImage:
        """Return the video as the model takes it. Cancelling this ends the work at once."""

        async def attempt(allowance: Allowance) -> PreparedImage:
            if cached := self._cache.get(job.key):  # another request has brought the same file meanwhile
                return cached
            allowance = allowance.plus(job.prepared_bytes)  # which intake has taken from another budget
            video = await self._run(job, allowance, clock)
            self._cache.put(job.key, video)
            return video

        return await self._with_growing_allowance(attempt, ticket, clock, subject)
