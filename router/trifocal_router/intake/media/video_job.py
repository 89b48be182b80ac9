"""The decoding of one video, as the worker process runs it."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from trifocal_models.processor import PixelLimits, PreparedImage, Processor, UnusableMediaError
from trifocal_router.intake.media.files import PixelKey, open_content
from trifocal_router.intake.media.frame_lists import FrameFiles, clip_of_files
from trifocal_router.request import FrameSampling

_REUSED_BLOCKS = 10  # of 16 MiB, which hold a picture in 8K


class VideoJob(NamedTuple):
    """A video file or the files of its frames, and how to sample and resize it."""

    content: bytes | Path | FrameFiles
    key: PixelKey
    sampling: FrameSampling
    limits: PixelLimits  # the request's, for each frame
    max_tokens: int
    max_source_pixels: int
    prepared_bytes: int  # at most


class VideoReader:
    """Holds the model's processor. The helper process builds it once, and each job's process calls it once."""

    def __init__(self, processor: Processor) -> None:
        import trifocal_router.intake.media.video  # noqa: F401 (loaded once here, and not by every job)

        Image.MAX_IMAGE_PIXELS = None  # a job has its own limit, which may be above Pillow's
        Image.core.set_blocks_max(_REUSED_BLOCKS)  # or the system would clear new pages for every frame
        self._processor = processor

    def __call__(self, job: VideoJob) -> PreparedImage | UnusableMediaError:
        try:
            return read_video(self._processor, job)
        except UnusableMediaError as error:
            return error


def read_video(processor: Processor, job: VideoJob) -> PreparedImage:
    # Here, since FFmpeg takes memory and time that the router's own process should not pay.
    from trifocal_router.intake.media.video import read_clip

    prepare = partial(processor.prepare_video, max_tokens=job.max_tokens, limits=job.limits)
    if isinstance(job.content, FrameFiles):
        return prepare(clip_of_files(job.content, job.max_source_pixels))
    with open_content(job.content) as file:
        return read_clip(file, job.sampling, processor.frame_rule, job.max_source_pixels, prepare)
