"""The Python API's prompts, in vLLM's shapes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image
from pydantic import TypeAdapter, ValidationError

from trifocal.offline.snapshots import snapshot_array, snapshot_image, undecoded_file
from trifocal_router.api.openai.media_fields import ProcessorKwargs, VideoIoKwargs
from trifocal_router.api.openai.messages import Message, chat_prompt, file_data_url
from trifocal_router.errors import InvalidRequestError, describe
from trifocal_router.media_settings import MediaSettings
from trifocal_router.pages import PageChoice
from trifocal_router.request import (
    ChatPrompt,
    FileSource,
    ImageItem,
    ImageSource,
    InputPrompt,
    MediaItem,
    RawPrompt,
    VideoItem,
    is_url,
    salt_digest,
)

T = TypeVar("T")
Input = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]

_MESSAGES = TypeAdapter(list[Message])
_PROCESSOR_KWARGS = TypeAdapter(ProcessorKwargs)
_VIDEO_METADATA = TypeAdapter(VideoIoKwargs)
_KIND_BY_PART_TYPE = {
    "image": "image",
    "image_pil": "image",
    "image_url": "image",
    "video": "video",
    "video_url": "video",
}
_DESCRIPTIVE_METADATA = {"do_sample_frames", "width", "height", "video_backend"}  # of how vLLM loaded a video


def read_any_prompt(given: Any) -> InputPrompt:
    return conversation_prompt(given) if isinstance(given, list | tuple) else raw_prompt(given)


def raw_prompt(given: Input) -> RawPrompt:
    """Read a string, or vLLM's dict of `prompt`, `multi_modal_data`, `mm_processor_kwargs` and `cache_salt`."""
    if isinstance(given, str):
        return RawPrompt(given)
    if not (isinstance(given, Mapping) and isinstance(given.get("prompt"), str)):
        raise InvalidRequestError("an input must be a string, or a dict with a string under 'prompt'")
    data = given.get("multi_modal_data") or {}
    unknown = given.keys() - {"prompt", "multi_modal_data", "mm_processor_kwargs", "cache_salt"}
    unknown |= data.keys() - {"image", "video"}
    if unknown:
        raise InvalidRequestError(
            f"{sorted(unknown)} is not supported; give 'prompt', and 'multi_modal_data' with 'image' or 'video'"
        )
    settings = processor_settings(given.get("mm_processor_kwargs"))

    images = data.get("image", [])
    if not isinstance(images, list | tuple):
        images = [images]
    videos = data.get("video", [])
    if not isinstance(videos, list) or any(_is_frame(item) for item in videos):  # a list of frames is one video
        videos = [videos]
    media: list[MediaItem] = [_image_item(image) for image in images]
    media += [_read_video(video) for video in videos]
    return settings.apply(RawPrompt(given["prompt"], media, cache_salt=salt_digest(given.get("cache_salt"))))


def conversation_prompt(messages: Conversation) -> ChatPrompt:
    """Read OpenAI's messages. A part may also be vLLM's `image_pil`, or transformers' `image` or `video`.

    Python's images, files and videos are no URLs, so they are taken out before the messages are validated as OpenAI's.
    """
    items: list[MediaItem] = []
    bare_messages = []
    for message in messages:
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
            message = {**message, "content": [_without_media(part, items) for part in message["content"]]}
        bare_messages.append(message)
    prompt = chat_prompt(_validated("messages", _MESSAGES, bare_messages))
    return replace(prompt, media=[_with_settings(item, bare) for item, bare in zip(items, prompt.media, strict=True)])


def processor_settings(processor_kwargs: Any) -> MediaSettings:
    """Read vLLM's `mm_processor_kwargs`. Unlike HTTP, Python refuses a key that it does not know."""
    kwargs = processor_kwargs or {}
    known = {*ProcessorKwargs.model_fields, *ProcessorKwargs.refused, *ProcessorKwargs.harmless}
    if isinstance(kwargs, Mapping) and (unknown := kwargs.keys() - known):
        raise InvalidRequestError(f"mm_processor_kwargs: {sorted(map(str, unknown))} is not supported")
    return _validated("mm_processor_kwargs", _PROCESSOR_KWARGS, kwargs).media_settings()


def file_source(file: str | bytes | os.PathLike) -> FileSource:
    """Return a file's content, a URL or a data URI as it is, and anything else as a path."""
    if isinstance(file, bytes):
        return file
    if isinstance(file, str) and (file.startswith("data:") or is_url(file)):
        return file
    return Path(file)


def _validated(name: str, adapter: TypeAdapter[T], given: Any) -> T:
    try:
        return adapter.validate_python(given)
    except ValidationError as error:
        raise InvalidRequestError(f"{name}: {describe(error)}") from None


def _without_media(part: Any, items: list[MediaItem]) -> Any:
    """Append a part's image or video to `items`, and return it as OpenAI's part, with its settings and an empty URL."""
    part_type = part.get("type") if isinstance(part, Mapping) else None
    if part_type == "file":
        return _without_file(part, items)
    if not isinstance(part_type, str) or part_type not in _KIND_BY_PART_TYPE:
        return part
    kind = _KIND_BY_PART_TYPE[part_type]
    source_key = next((key for key in (part_type, "url", "path") if key in part), part_type)
    given = part.get(source_key)
    fields = given if isinstance(given, Mapping) else {"url": given}
    items.append(ImageItem(_read_image(fields.get("url"))) if kind == "image" else _read_video(fields.get("url")))
    settings = {key: value for key, value in part.items() if key != source_key}
    return settings | {"type": f"{kind}_url", f"{kind}_url": {**fields, "url": ""}}


def _without_file(part: Mapping[str, Any], items: list[MediaItem]) -> Any:
    """Move the source of OpenAI's `file` part to `items`. Its `file`, or the `file_data` in that, may be a path."""
    given = part.get("file")
    fields = given if isinstance(given, Mapping) else {"file_data": given}
    data = fields.get("file_data")
    if data is None:
        return part  # which validation refuses
    is_openai_form = isinstance(given, Mapping) and isinstance(data, str)
    items.append(ImageItem(_read_image(file_data_url(data) if is_openai_form else data)))
    return {**part, "file": {**fields, "file_data": ""}}


def _with_settings(item: MediaItem, bare: MediaItem) -> MediaItem:
    """Return an item with what was said in its part, from which it had been taken out."""
    if isinstance(item, ImageItem) and isinstance(bare, ImageItem) and bare.pages:
        item = replace(item, pages=bare.pages)
    return MediaSettings.of(bare).apply_to_item(item)


def _image_item(given: Any) -> ImageItem:
    """Read an image of `multi_modal_data`, or a dict with one under `url` and a choice of its `pages`."""
    if not isinstance(given, Mapping):
        return ImageItem(_read_image(given))
    if unknown := given.keys() - {"url", "pages"}:
        raise InvalidRequestError(f"an image's {sorted(map(str, unknown))} is not supported; give 'url' and 'pages'")
    pages = None if given.get("pages") is None else PageChoice.read(given["pages"])
    return ImageItem(_read_image(given.get("url")), pages=pages)


def _read_image(image: Any) -> ImageSource:
    """Return an image that was given in any of the accepted forms as a source that intake can read."""
    match image:
        case Image.Image():
            return undecoded_file(image) or snapshot_image(image)
        case str() | bytes() | os.PathLike():
            return file_source(image)
        case np.ndarray():
            return _array_image(snapshot_array(image))
    raise _not_an_image(image)


def _array_image(array: np.ndarray) -> Image.Image:
    """Return an image that may share the array's memory."""
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise _not_an_image(array)
    return Image.fromarray(array)


def _not_an_image(given: Any) -> InvalidRequestError:
    kinds = "a PIL image, a path, a file's bytes, a data URI or a uint8 array [height, width, 3]"
    return InvalidRequestError(f"an image must be {kinds}, not this {type(given).__name__}")


def _read_video(video: Any) -> VideoItem:
    match video:
        case {"url": url}:
            return _with_metadata(_read_video(url), {key: value for key, value in video.items() if key != "url"})
        case tuple([frames, Mapping() as metadata]):
            return _with_metadata(_read_video(frames), metadata)
        case str() | bytes() | os.PathLike():
            return VideoItem(file_source(video))
        case np.ndarray() | list() | tuple() if all(_is_frame(item) for item in video):
            return VideoItem(_LazyFrames(video))
    raise InvalidRequestError(
        "a video must be a path, a URL, a file's bytes, PIL images or a uint8 array [frames, height, width, 3]"
    )


def _with_metadata(video: VideoItem, metadata: Mapping[str, Any]) -> VideoItem:
    """Apply vLLM's metadata: `fps`, and for frames sampled from a longer video, `frames_indices` and its length."""
    if metadata.get("do_sample_frames") and isinstance(video.source, _LazyFrames):
        raise InvalidRequestError("a video's `do_sample_frames` is not supported: frames are taken as already sampled")
    settings = {key: value for key, value in metadata.items() if key not in _DESCRIPTIVE_METADATA}
    return _validated("a video's metadata", _VIDEO_METADATA, settings).apply_to(video)


def _is_frame(item: Any) -> bool:
    return isinstance(item, Image.Image) or (isinstance(item, np.ndarray) and item.ndim == 3 and item.dtype == np.uint8)


class _LazyFrames(Sequence):
    """A video's frames as PIL images. Arrays become images one at a time, and only those that are used."""

    def __init__(self, frames: Any) -> None:
        self._frames: Any
        if isinstance(frames, np.ndarray):
            self._frames = snapshot_array(frames)
        else:
            self._frames = [snapshot_array(f) if isinstance(f, np.ndarray) else snapshot_image(f) for f in frames]

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, index: Any) -> Any:
        frame = self._frames[index]
        return _array_image(frame) if isinstance(frame, np.ndarray) else frame
