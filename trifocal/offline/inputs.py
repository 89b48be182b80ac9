"""The Python API's prompts, in vLLM's shapes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import TypeAdapter, ValidationError

from trifocal_router.api.openai.messages import Message, chat_prompt
from trifocal_router.errors import InvalidRequestError, describe
from trifocal_router.intake.media.fetch import is_url
from trifocal_router.intake.media.images import FORMATS
from trifocal_router.media_settings import LOW_DETAIL_PIXELS, MediaSettings, PixelLimits
from trifocal_router.request import (
    ChatPrompt,
    FileSource,
    FrameSampling,
    ImageItem,
    ImageSource,
    MediaItem,
    RawPrompt,
    VideoItem,
)

Input = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]

_MESSAGES = TypeAdapter(list[Message])


def raw_prompt(given: Input) -> RawPrompt:
    """Read a string, or vLLM's dict of `prompt`, `multi_modal_data` and `mm_processor_kwargs`."""
    if isinstance(given, str):
        return RawPrompt(given)
    if not (isinstance(given, Mapping) and isinstance(given.get("prompt"), str)):
        raise InvalidRequestError("an input must be a string, or a dict with a string under 'prompt'")
    data = given.get("multi_modal_data") or {}
    unknown = given.keys() - {"prompt", "multi_modal_data", "mm_processor_kwargs"}
    unknown |= data.keys() - {"image", "video"}
    if unknown:
        raise InvalidRequestError(
            f"{sorted(unknown)} is not supported; give 'prompt', and 'multi_modal_data' with 'image' or 'video'"
        )
    max_pixels = _read_max_pixels(given.get("mm_processor_kwargs"))

    images = data.get("image", [])
    if not isinstance(images, list | tuple):
        images = [images]
    videos = data.get("video", [])
    if not isinstance(videos, list) or any(_is_frame(item) for item in videos):  # a list of frames is one video
        videos = [videos]
    media: list[MediaItem] = [ImageItem(image_source(image)) for image in images]
    media += [_read_video(video) for video in videos]
    return MediaSettings(PixelLimits(max_pixels=max_pixels)).apply(RawPrompt(given["prompt"], media))


def conversation_prompt(messages: Conversation) -> ChatPrompt:
    """Read OpenAI's messages. A part may also be vLLM's `image_pil`, or transformers' `image` or `video`.

    Python's images and videos are no URLs, so they are taken out before the messages are validated as OpenAI's.
    """
    media: list[MediaItem] = []
    bare_messages = []
    for message in messages:
        if isinstance(message, Mapping) and isinstance(message.get("content"), list):
            message = {**message, "content": _move_media(message["content"], media)}
        bare_messages.append(message)
    try:
        validated = _MESSAGES.validate_python(bare_messages)
    except ValidationError as error:
        raise InvalidRequestError(f"messages: {describe(error)}") from None
    return replace(chat_prompt(validated), media=media)


def image_source(image: Any) -> ImageSource:
    """Return an image that was given in any of the accepted forms as a source that intake can read."""
    match image:
        case Image.Image():
            return _undecoded_file(image) or _load(image)
        case str() | bytes() | os.PathLike():
            return _file_source(image)
        case np.ndarray() if image.dtype == np.uint8 and image.shape[2:] in ((), (3,), (4,)) and image.ndim > 1:
            return Image.fromarray(image)
    kinds = "a PIL image, a path, a file's bytes, a data URI or a uint8 array [height, width, 3]"
    raise InvalidRequestError(f"an image must be {kinds}, not this {type(image).__name__}")


def _read_max_pixels(processor_kwargs: Any) -> int | None:
    if not processor_kwargs:
        return None
    if isinstance(processor_kwargs, Mapping) and processor_kwargs.keys() == {"max_pixels"}:
        max_pixels = processor_kwargs["max_pixels"]
        if max_pixels is None or (isinstance(max_pixels, int) and max_pixels > 0):
            return max_pixels
    raise InvalidRequestError("'mm_processor_kwargs' takes only 'max_pixels', a positive integer")


def _move_media(parts: list[Any], media: list[MediaItem]) -> list[Any]:
    """Append the parts' images and videos to `media`, and return the parts with empty URLs in their place."""
    bare_parts: list[Any] = []
    for part in parts:
        part_type: Any = part.get("type") if isinstance(part, Mapping) else None
        if part_type in ("video", "video_url"):
            media.append(_read_video(part.get(part_type)))
            bare_parts.append({"type": "video_url", "video_url": ""})
        elif part_type in ("image", "image_pil", "image_url"):
            given = part.get(part_type)
            fields = given if isinstance(given, Mapping) else {"url": given}
            media.append(
                ImageItem(
                    image_source(fields.get("url")),
                    PixelLimits(max_pixels=LOW_DETAIL_PIXELS if fields.get("detail") == "low" else None),
                )
            )
            bare_parts.append({"type": "image_url", "image_url": {**fields, "url": ""}})
        else:
            bare_parts.append(part)
    return bare_parts


def _file_source(file: str | bytes | os.PathLike) -> FileSource:
    """Return a file's content, a URL or a data URI as it is, and anything else as a path."""
    if isinstance(file, bytes):
        return file
    if isinstance(file, str) and (file.startswith("data:") or is_url(file)):
        return file
    return Path(file)


def _read_video(video: Any) -> VideoItem:
    match video:
        case {"url": url}:
            return replace(_read_video(url), sampling=_read_sampling(video))
        case tuple([frames, Mapping() as metadata]):
            return _with_metadata(_read_video(frames), metadata)
        case str() | bytes() | os.PathLike():
            return VideoItem(_file_source(video))
        case np.ndarray() | list() | tuple() if all(_is_frame(item) for item in video):
            return VideoItem(_LazyFrames(video))
    raise InvalidRequestError(
        "a video must be a path, a URL, a file's bytes, PIL images or a uint8 array [frames, height, width, 3]"
    )


def _with_metadata(video: VideoItem, metadata: Mapping[str, Any]) -> VideoItem:
    """Apply vLLM's metadata: `fps`, and for frames sampled from a longer video, `frames_indices` and its length."""
    video = replace(video, sampling=_read_sampling(metadata))
    fps = video.sampling.fps
    indexes = metadata.get("frames_indices")
    if indexes is None or not isinstance(video.source, _LazyFrames):
        return video
    if fps is None or len(indexes) != len(video.source) or not len(indexes):
        raise InvalidRequestError("a video's `frames_indices` must have one for each frame, and need its `fps`")
    total_frames = metadata.get("total_num_frames") or indexes[-1] + 1
    sampling = replace(video.sampling, fps=len(indexes) / total_frames * fps)
    return replace(video, sampling=sampling, times=[index / fps for index in indexes])


def _read_sampling(fields: Mapping[str, Any]) -> FrameSampling:
    return FrameSampling(
        fields.get("fps"), fields.get("min_frames"), fields.get("max_frames"), fields.get("num_frames")
    )


def _is_frame(item: Any) -> bool:
    return isinstance(item, Image.Image) or (isinstance(item, np.ndarray) and item.ndim == 3 and item.dtype == np.uint8)


class _LazyFrames(Sequence):
    """A video's frames as PIL images. Arrays become images one at a time, and only those that are used."""

    def __init__(self, frames: Any) -> None:
        self._frames = [_load(frame) if isinstance(frame, Image.Image) else frame for frame in frames]

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, index: Any) -> Any:
        frame = self._frames[index]
        return image_source(frame) if isinstance(frame, np.ndarray) else frame


def _undecoded_file(image: Image.Image) -> bytes | None:
    """Return the content of the file behind an image that is opened but not decoded, or else None.

    To decode the caller's object would leave its pixels in their list, and 10,000 photos would not fit in memory.
    """
    file = getattr(image, "fp", None)
    if file is None or getattr(file, "closed", False) or image.format not in [*FORMATS, "MPO"]:
        return None
    is_undecoded = getattr(image, "tile", None) or image.format in ("WEBP", "AVIF")
    if not is_undecoded or image.tell() != 0 or getattr(image, "decoderconfig", None):  # a later frame, or a draft
        return None
    position = file.tell()
    file.seek(0)
    content = file.read()
    file.seek(position)
    return content


def _load(image: Image.Image) -> Image.Image:
    """Decode an image now, and not on an intake thread, because several inputs may share one image."""
    try:
        image.load()
    except Exception as error:  # a damaged or closed file can make a decoder raise anything
        raise InvalidRequestError(f"invalid image: it cannot be decoded, or its file is closed: {error!r}") from error
    return image
