"""The one request type, into which every dialect and the Python API translate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from trifocal_router.fairness.ticket import Ticket
from trifocal_router.params import Params
from trifocal_router.ranges import Range
from trifocal_router.structured.tools import Tools

FileSource = str | bytes | Path  # a URL or data URI, a file's content, or a file
ImageSource = FileSource | Image.Image


@dataclass(frozen=True)
class ImageItem:
    """An image of a prompt as it was given: not yet fetched or decoded."""

    kind: ClassVar[str] = "image"

    source: ImageSource
    low_detail: bool = False  # OpenAI's `"detail": "low"`, which lowers the limit on its pixels


@dataclass(frozen=True)
class VideoItem:
    """A video of a prompt as it was given: a file to sample frames from, or frames that are sampled already."""

    kind: ClassVar[str] = "video"

    source: FileSource | Sequence[Image.Image]
    fps: float | None = None  # at which to sample the file, or at which the frames were sampled
    max_frames: int | None = None
    times: Sequence[float] | None = None  # of the sampled frames in seconds, if known

    def __post_init__(self) -> None:
        if self.fps is not None:
            object.__setattr__(self, "fps", Range(1e-6, 1e6).check("fps", self.fps, float))
        if self.max_frames is not None:
            object.__setattr__(self, "max_frames", Range(1, 1e6).check("max_frames", self.max_frames, int))


MediaItem = ImageItem | VideoItem


@dataclass(frozen=True)
class RawPrompt:
    """Text that reaches the model as it is, so control tokens work in it.

    Each image marker in the text stands for the next image in `media`, and each video marker for the next video.
    """

    text: str
    media: Sequence[MediaItem] = ()
    keep_last: int | None = None  # truncate the prompt to this many tokens
    max_pixels: int | None = None
    token_ids: Sequence[int] | None = None  # in place of the text

    def __post_init__(self) -> None:
        object.__setattr__(self, "media", _as_items(self.media))


@dataclass(frozen=True)
class ChatPrompt:
    """Messages for the chat template.

    Each part of the type `image` or `video` stands for the next item of that kind in `media`.
    """

    messages: list[dict[str, Any]]
    media: Sequence[MediaItem] = ()
    max_pixels: int | None = None
    tools: Tools | None = None
    continue_final_message: bool = False  # the answer goes on from the last message

    def __post_init__(self) -> None:
        object.__setattr__(self, "media", _as_items(self.media))


InputPrompt = RawPrompt | ChatPrompt  # what intake turns into a `Prompt` of tokens and pixels


@dataclass(frozen=True)
class Request:
    """What to generate from, and how. Nothing in it tells which dialect it came in."""

    prompt: InputPrompt
    params: Params
    ticket: Ticket = field(default_factory=Ticket, compare=False)


def map_sources(prompt: InputPrompt, convert: Callable[[Any], Any]) -> InputPrompt:
    """Return the prompt with the source of each image and video passed through `convert`."""
    return replace(prompt, media=[replace(item, source=convert(item.source)) for item in prompt.media])


def _as_items(media: Sequence[MediaItem | ImageSource]) -> list[MediaItem]:
    """Return the media as typed items. A bare source is taken to be an image."""
    return [item if isinstance(item, MediaItem) else ImageItem(item) for item in media]
