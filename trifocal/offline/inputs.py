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
from trifocal_router.request import ChatPrompt, ImageItem, ImageSource, MediaItem, RawPrompt, Video

Input = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]

_MESSAGES = TypeAdapter(list[Message])


def raw_prompt(given: Input) -> RawPrompt:
    if isinstance(given, str):
        return RawPrompt(given)
    if not (isinstance(given, Mapping) and isinstance(given.get("prompt"), str)):
        raise InvalidRequestError("an input must be a string, or a dict with a string under 'prompt'")
    media = given.get("multi_modal_data") or {}
    if unknown := (given.keys() - {"prompt", "multi_modal_data", "mm_processor_kwargs"}) | (
        media.keys() - {"image", "video"}
    ):
        raise InvalidRequestError(
            f"{sorted(unknown)} is not supported; give 'prompt', and 'multi_modal_data' with 'image' or 'video'"
        )
    images, videos = media.get("image", []), media.get("video", [])
    images = images if isinstance(images, list | tuple) else [images]
    videos = videos if isinstance(videos, list) and not any(map(_is_frame, videos)) else [videos]
    match given.get("mm_processor_kwargs") or {"max_pixels": None}:
        case {"max_pixels": int() | None as max_pixels, **others} if not others and (
            max_pixels is None or max_pixels > 0
        ):
            items: list[MediaItem] = [ImageItem(image_source(image)) for image in images]
            items += map(video_source, videos)
            return RawPrompt(given["prompt"], items, max_pixels=max_pixels)
    raise InvalidRequestError("'mm_processor_kwargs' takes only 'max_pixels', a positive integer")


def conversation_prompt(messages: Conversation) -> ChatPrompt:
    """OpenAI's messages. A part may also be vLLM's `image_pil`, or transformers' `image` or `video`."""
    media: list[MediaItem] = []

    def without_image(part: Any) -> Any:
        if isinstance(part, Mapping) and part.get("type") in ("video", "video_url"):
            media.append(video_source(part.get(part["type"])))
            return {"type": "video_url", "video_url": ""}
        if not isinstance(part, Mapping) or part.get("type") not in ("image", "image_pil", "image_url"):
            return part
        image = given if isinstance(given := part.get(part["type"]), Mapping) else {"url": given}
        media.append(ImageItem(image_source(image.get("url")), low_detail=image.get("detail") == "low"))
        return {"type": "image_url", "image_url": {**image, "url": ""}}

    def without_images(message: Any) -> Any:
        if isinstance(message, Mapping) and isinstance(message.get("content"), list):
            return {**message, "content": list(map(without_image, message["content"]))}
        return message

    try:
        return replace(chat_prompt(_MESSAGES.validate_python(list(map(without_images, messages)))), media=media)
    except ValidationError as error:
        raise InvalidRequestError(f"messages: {describe(error)}") from None


def image_source(image: Any) -> ImageSource:
    match image:
        case Image.Image():
            return _file_content(image) or _loaded(image)
        case str() if image.startswith("data:") or is_url(image):
            return image
        case str() | os.PathLike():
            return Path(image)
        case bytes():
            return image
        case np.ndarray() if image.dtype == np.uint8 and image.shape[2:] in ((), (3,), (4,)) and image.ndim > 1:
            return Image.fromarray(image)
    kinds = "a PIL image, a path, a file's bytes, a data URI or a uint8 array [height, width, 3]"
    raise InvalidRequestError(f"an image must be {kinds}, not this {type(image).__name__}")


def video_source(video: Any) -> Video:
    match video:
        case {"url": url}:
            return replace(video_source(url), fps=video.get("fps"), max_frames=video.get("max_frames"))
        case tuple([frames, Mapping() as metadata]):
            return _with_metadata(video_source(frames), metadata)
        case str() | bytes() | os.PathLike():
            return Video(image_source(video))  # type: ignore[arg-type]
        case np.ndarray() | list() | tuple() if all(map(_is_frame, video)):
            return Video(_Frames(video))
    raise InvalidRequestError(
        "a video must be a path, a URL, a file's bytes, PIL images or a uint8 array [frames, height, width, 3]"
    )


def _with_metadata(video: Video, metadata: Mapping[str, Any]) -> Video:
    """vLLM's: `fps`, and if the frames were sampled from a longer video, `frames_indices` and `total_num_frames`."""
    video = replace(video, fps=metadata.get("fps"), max_frames=metadata.get("max_frames"))
    if (indexes := metadata.get("frames_indices")) is None or not isinstance(video.source, _Frames):
        return video
    if video.fps is None or len(indexes) != len(video.source) or not len(indexes):
        raise InvalidRequestError("a video's `frames_indices` must have one for each frame, and need its `fps`")
    sampled_fps = len(indexes) / (metadata.get("total_num_frames") or indexes[-1] + 1) * video.fps
    return replace(video, fps=sampled_fps, times=[index / video.fps for index in indexes])


def _is_frame(item: Any) -> bool:
    return isinstance(item, Image.Image) or (isinstance(item, np.ndarray) and item.ndim == 3 and item.dtype == np.uint8)


class _Frames(Sequence):
    """Arrays become images one at a time, and only those that are used."""

    def __init__(self, frames: Any) -> None:
        self._frames = [_loaded(frame) if isinstance(frame, Image.Image) else frame for frame in frames]

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, index: Any) -> Any:
        return image_source(self._frames[index]) if isinstance(self._frames[index], np.ndarray) else self._frames[index]


def _file_content(image: Image.Image) -> bytes | None:
    """The file behind an image that is opened but not decoded.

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


def _loaded(image: Image.Image) -> Image.Image:
    """Here and not in a worker thread, because several inputs may share one image."""
    try:
        image.load()
    except Exception as error:  # a damaged or closed file can make a decoder raise anything
        raise InvalidRequestError(f"invalid image: it cannot be decoded, or its file is closed: {error!r}") from error
    return image
