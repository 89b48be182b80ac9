"""The Python API's prompts, in vLLM's shapes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import TypeAdapter, ValidationError

from trifocal_router.api.openai_request import Message, chat_prompt
from trifocal_router.errors import InvalidRequestError, describe
from trifocal_router.intake.images import FORMATS
from trifocal_router.request import ChatPrompt, ImageSource, RawPrompt

Input = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]

_MESSAGES = TypeAdapter(list[Message])


def raw_prompt(given: Input) -> RawPrompt:
    if isinstance(given, str):
        return RawPrompt(given)
    if not (isinstance(given, Mapping) and isinstance(given.get("prompt"), str)):
        raise InvalidRequestError("an input must be a string, or a dict with a string under 'prompt'")
    media = given.get("multi_modal_data") or {}
    if unknown := (given.keys() - {"prompt", "multi_modal_data"}) | (media.keys() - {"image"}):
        raise InvalidRequestError(f"{sorted(unknown)} is not supported; give 'prompt' and 'multi_modal_data': 'image'")
    images = media.get("image", [])
    return RawPrompt(given["prompt"], list(map(image_source, images if isinstance(images, list | tuple) else [images])))


def conversation_prompt(messages: Conversation) -> ChatPrompt:
    """OpenAI's messages. A part may also be vLLM's `image_pil`, or transformers' `image`."""
    images: list[ImageSource] = []

    def without_image(part: Any) -> Any:
        if not isinstance(part, Mapping) or part.get("type") not in ("image", "image_pil", "image_url"):
            return part
        image = part.get(part["type"])
        images.append(image_source(image.get("url") if isinstance(image, Mapping) else image))
        return {"type": "image_url", "image_url": ""}

    def without_images(message: Any) -> Any:
        if isinstance(message, Mapping) and isinstance(message.get("content"), list):
            return {**message, "content": list(map(without_image, message["content"]))}
        return message

    try:
        return ChatPrompt(chat_prompt(_MESSAGES.validate_python(list(map(without_images, messages)))).messages, images)
    except ValidationError as error:
        raise InvalidRequestError(f"messages: {describe(error)}") from None


def image_source(image: Any) -> ImageSource:
    match image:
        case Image.Image():
            return _file_content(image) or _loaded(image)
        case str() if image.startswith(("data:", "http:", "https:")):
            return image
        case str() | os.PathLike():
            return Path(image)
        case bytes():
            return image
        case np.ndarray() if image.dtype == np.uint8 and image.shape[2:] in ((), (3,), (4,)) and image.ndim > 1:
            return Image.fromarray(image)
    kinds = "a PIL image, a path, a file's bytes, a data URI or a uint8 array [height, width, 3]"
    raise InvalidRequestError(f"an image must be {kinds}, not this {type(image).__name__}")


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
