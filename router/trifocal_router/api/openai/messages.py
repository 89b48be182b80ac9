"""OpenAI's messages, and the prompt that they make."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from trifocal_router.api.fields import Items, Json
from trifocal_router.media_settings import LOW_DETAIL_PIXELS, PixelLimits
from trifocal_router.request import ChatPrompt, FrameSampling, ImageItem, MediaItem, VideoItem


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl | str

    def to_item(self) -> ImageItem:
        if isinstance(self.image_url, str):
            return ImageItem(self.image_url)
        return ImageItem(
            self.image_url.url, PixelLimits(max_pixels=LOW_DETAIL_PIXELS if self.image_url.detail == "low" else None)
        )


class VideoUrl(BaseModel):
    url: str
    fps: float | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    num_frames: int | None = None


class VideoPart(BaseModel):
    type: Literal["video_url"]
    video_url: VideoUrl | str

    def to_item(self) -> VideoItem:
        if isinstance(self.video_url, str):
            return VideoItem(self.video_url)
        return VideoItem(
            self.video_url.url,
            FrameSampling(
                self.video_url.fps, self.video_url.min_frames, self.video_url.max_frames, self.video_url.num_frames
            ),
        )


Part = TextPart | ImagePart | VideoPart


class FunctionCall(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(BaseModel):
    function: FunctionCall

    def for_template(self) -> Json:
        """Return the call as chat templates expect it: with its arguments as an object, if they can be parsed."""
        arguments = self.function.arguments
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        return {"type": "function", "function": {"name": self.function.name, "arguments": arguments}}


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[Annotated[Part, Field(discriminator="type")]] | str | None = None
    tool_calls: Items[ToolCall] | None = None

    @property
    def parts(self) -> list[Part]:
        """The content as a list of parts, which is empty only in a message that has nothing but tool calls."""
        if not self.content:
            return [] if self.tool_calls else [TextPart(type="text", text="")]
        if isinstance(self.content, str):
            return [TextPart(type="text", text=self.content)]
        return self.content


def chat_prompt(messages: list[Message]) -> ChatPrompt:
    """Return the messages as chat templates expect them, with their images and videos moved to the list of media."""
    template_messages = []
    media: list[MediaItem] = []
    for message in messages:
        # Content always goes as parts: some templates cannot read a plain string, and drop it without a word.
        content = []
        for part in message.parts:
            if isinstance(part, TextPart):
                content.append({"type": "text", "text": part.text})
            else:
                item = part.to_item()
                media.append(item)
                content.append({"type": item.kind})
        role = "system" if message.role == "developer" else message.role
        template_message: Json = {"role": role, "content": content}
        if message.tool_calls:
            template_message["tool_calls"] = [call.for_template() for call in message.tool_calls]
        template_messages.append(template_message)
    return ChatPrompt(template_messages, media)
