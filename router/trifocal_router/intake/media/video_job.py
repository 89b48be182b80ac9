"""The decoding of one video file, as the worker process runs it."""

from pathlib import Path
from typing import NamedTuple

from trifocal_models.processor import PixelLimits, PreparedImage, Processor, UnusableMediaError
from trifocal_router.intake.media.files import PixelKey, open_content
from trifocal_router.intake.media.video import open_clip


class VideoJob(NamedTuple):
    """A video file, and how to sample and resize it."""

    content: bytes | Path
    key: PixelKey
    fps: float
    max_frames: int
    limits: PixelLimits  # the request's, for each frame
    max_tokens: int
    max_source_pixels: int
    prepared_bytes: int  # at most


class VideoReader:
    """Holds the model's processor. The helper process builds it once, and each job's process calls it once."""

    def __init__(self, processor: Processor) -> None:
        import av  # noqa: F401 (loaded once here, and not by every job)

        self._processor = processor

    def __call__(self, job: VideoJob) -> PreparedImage | UnusableMediaError:
        try:
            return read_video(self._processor, job)
        except UnusableMediaError as error:
            return error


def read_video(processor: Processor, job: VideoJob) -> PreparedImage:
    with open_content(job.content) as file, open_clip(file, job.fps, job.max_frames, job.max_source_pixels) as clip:
        return processor.prepare_video(clip, job.max_tokens, job.limits)
