"""Videos that come as frames which the caller has sampled: PIL images, or the files in a `video/jpeg` data URI."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from PIL import Image

from trifocal_models.processor import Clip, UnusableMediaError
from trifocal_models.vision.frame_rule import FrameRule, evenly_spaced
from trifocal_router.intake.media.data_uri import listed_files, read_base64
from trifocal_router.intake.media.frame_sampling import most_frames
from trifocal_router.intake.media.images import open_image, upright_rgb
from trifocal_router.request import FrameSampling

_LISTED_FPS = 1.0  # vLLM's default for a data URI of frames
_ASPECT_TOLERANCE = 0.02  # codecs round their sizes


class ChosenFrames(NamedTuple):
    """Which of the given frames are used."""

    indexes: tuple[int, ...]
    times: tuple[float, ...]
    fps: float


class FrameFiles(NamedTuple):
    """The chosen frames of a data URI, as image files."""

    files: list[bytes]
    chosen: ChosenFrames


def clip_of_images(
    frames: Sequence[Image.Image],
    times: Sequence[float] | None,
    sampling: FrameSampling,
    rule: FrameRule,
    max_source_pixels: int,
    check_time: Callable[[], None],
) -> Clip:
    chosen = _choose(len(frames), times, sampling.fps or rule.fps, sampling)

    def picture(index: int) -> Image.Image:
        check_time()
        return upright_rgb(frames[index], max_source_pixels)

    return Clip(in_first_shape(map(picture, chosen.indexes)), list(chosen.times), chosen.fps)


def read_frame_files(
    uri: str, times: Sequence[float] | None, sampling: FrameSampling, check_time: Callable[[], None]
) -> FrameFiles:
    """Read a `video/jpeg` data URI. As in vLLM, `num_frames` keeps the first frames, and `fps` is their rate."""
    spans = listed_files(uri, sampling.num_frames)
    chosen = _choose(len(spans), times, sampling.fps or _LISTED_FPS, sampling)
    files = []
    for index in chosen.indexes:
        try:
            files.append(read_base64(uri, spans[index], check_time))
        except UnusableMediaError as error:
            raise _naming_frame(index, error) from error
    return FrameFiles(files, chosen)


def clip_of_files(frames: FrameFiles, max_source_pixels: int) -> Clip:
    def picture(index: int, file: bytes) -> Image.Image:
        try:
            return upright_rgb(open_image(io.BytesIO(file), max_source_pixels), max_source_pixels)
        except UnusableMediaError as error:
            raise _naming_frame(index, error) from error

    chosen = frames.chosen
    return Clip(in_first_shape(map(picture, chosen.indexes, frames.files)), list(chosen.times), chosen.fps)


def in_first_shape(frames: Iterable[Image.Image]) -> Iterator[Image.Image]:
    """Give black bars to any frame whose shape is not the first's. It would be stretched, as all get one size."""
    first_size = None

    def fitted(frame: Image.Image) -> Image.Image:
        nonlocal first_size
        first_size = first_size or frame.size
        width, height = first_size
        if math.isclose(frame.width * height, frame.height * width, rel_tol=_ASPECT_TOLERANCE):
            return frame
        scale = min(width / frame.width, height / frame.height)
        inner = frame.resize((max(1, round(frame.width * scale)), max(1, round(frame.height * scale))))
        result = Image.new("RGB", first_size)
        result.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
        return result

    return map(fitted, frames)  # which, unlike a generator, does not hold on to the latest frame


def _choose(total: int, times: Sequence[float] | None, fps: float, sampling: FrameSampling) -> ChosenFrames:
    """Choose all the frames, unless they are too many."""
    if not total:
        raise UnusableMediaError("it has no frames")
    if times is not None and len(times) != total:
        raise UnusableMediaError(f"it has {total} frames, but `frames_indices` has {len(times)}")
    indexes = evenly_spaced(total, most_frames(sampling, total))
    seconds = [index / fps if times is None else times[index] for index in indexes]
    return ChosenFrames(tuple(indexes), tuple(seconds), fps * len(indexes) / total)


def _naming_frame(index: int, error: UnusableMediaError) -> UnusableMediaError:
    return UnusableMediaError(f"frame {index + 1}: {error}")
