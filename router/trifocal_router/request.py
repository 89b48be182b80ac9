"""The one request type, into which every dialect and the Python API translate."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from trifocal_router.params import Params, checked_number
from trifocal_router.structured.tools import Tools

ImageSource = str | bytes | Path | Image.Image  # a URL or data URI, a file's content, a file or an image


@dataclass(frozen=True)
class Video:
    source: str | bytes | Path | Sequence[Image.Image]  # a file, as for an image; or frames that are sampled already
    fps: float | None = None  # at which to sample the file, or at which the frames were
    max_frames: int | None = None
    times: Sequence[float] | None = None  # of those frames, if known

    def __post_init__(self) -> None:
        for name, kind, low in ("fps", float, 1e-6), ("max_frames", int, 1):
            if (value := getattr(self, name)) is not None:
                self.__dict__[name] = checked_number(name, value, kind, low, 1e6)


@dataclass(frozen=True)
class RawPrompt:
    """Text that reaches the model as it is: control tokens work, and each image marker stands for an image."""

    text: str
    images: Sequence[ImageSource] = ()
    keep_last: int | None = None  # tokens
    videos: Sequence[Video] = ()
    max_pixels: int | None = None
    token_ids: Sequence[int] | None = None  # in place of the text


@dataclass(frozen=True)
class ChatPrompt:
    """Messages for the chat template, in which a part of the type `image` or `video` stands for the next of those."""

    messages: list[dict[str, Any]]
    images: Sequence[ImageSource] = ()
    videos: Sequence[Video] = ()
    max_pixels: int | None = None
    low_detail: frozenset[int] = frozenset()  # indexes of images
    tools: Tools | None = None
    continues: bool = False  # the answer goes on from the last message


@dataclass(frozen=True)
class Request:
    prompt: RawPrompt | ChatPrompt
    params: Params
