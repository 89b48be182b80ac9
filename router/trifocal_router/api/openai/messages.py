"""OpenAI's messages, and the prompt that they make."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from trifocal_router.api.fields import Items
from trifocal_router.request import ChatPrompt, ImageItem, MediaItem, Video


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class VideoUrl(BaseModel):
    url: str
    fps: float | None = None
    max_frames: int | None = None


class VideoPart(BaseModel):
    type: Literal["video_url"]
    video_url: VideoUrl | str


class FunctionCall(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(BaseModel):
    function: FunctionCall


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[Annotated[TextPart | ImagePart | VideoPart, Field(discriminator="type")]] | str | None = None
    tool_calls: Items[ToolCall] | None = None

    @property
    def parts(self) -> list[TextPart | ImagePart | VideoPart]:
        if self.content and isinstance(self.content, list):
            return self.content
        return [TextPart(type="text", text=str(self.content or ""))] if self.content or not self.tool_calls else []


def chat_prompt(messages: list[Message]) -> ChatPrompt:
    media: list[MediaItem] = []
    rendered = []
    for message in messages:
        # Content always goes as parts: some templates cannot read a plain string, and drop it without a word.
        parts: list[dict[str, str]] = []
        for part in message.parts:
            if isinstance(part, TextPart):
                parts.append({"type": "text", "text": part.text})
            elif isinstance(part, VideoPart):
                parts.append({"type": "video"})
                video = VideoUrl(url=part.video_url) if isinstance(part.video_url, str) else part.video_url
                media.append(Video(video.url, video.fps, video.max_frames))
            else:
                parts.append({"type": "image"})
                image = ImageUrl(url=part.image_url) if isinstance(part.image_url, str) else part.image_url
                media.append(ImageItem(image.url, low_detail=image.detail == "low"))
        turn: dict[str, Any] = {"role": "system" if message.role == "developer" else message.role, "content": parts}
        rendered.append(turn | ({"tool_calls": list(map(_call, message.tool_calls))} if message.tool_calls else {}))
    return ChatPrompt(rendered, media)


def _call(call: ToolCall) -> dict[str, Any]:
    """Templates expect the arguments as an object."""
    arguments = call.function.arguments
    with suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)  # type: ignore[arg-type]
    return {"type": "function", "function": {"name": call.function.name, "arguments": arguments}}
