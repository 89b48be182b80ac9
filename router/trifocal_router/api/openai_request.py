"""OpenAI's chat request, with vLLM's extras."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from trifocal_router.errors import InvalidRequestError
from trifocal_router.request import ChatPrompt, ImageSource, Params, Request, Video


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: str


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


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Annotated[TextPart | ImagePart | VideoPart, Field(discriminator="type")]] | str | None = None


def chat_prompt(messages: list[Message]) -> ChatPrompt:
    images: list[ImageSource] = []
    videos: list[Video] = []
    rendered = []
    for message in messages:
        # Content always goes as parts: some templates cannot read a plain string, and drop it without a word.
        given = message.content or ""
        parts: list[dict[str, str]] = []
        for part in [TextPart(type="text", text=given)] if isinstance(given, str) else given:
            if isinstance(part, TextPart):
                parts.append({"type": "text", "text": part.text})
            elif isinstance(part, VideoPart):
                parts.append({"type": "video"})
                video = VideoUrl(url=part.video_url) if isinstance(part.video_url, str) else part.video_url
                videos.append(Video(video.url, video.fps, video.max_frames))
            else:
                parts.append({"type": "image"})
                images.append(part.image_url if isinstance(part.image_url, str) else part.image_url.url)
        rendered.append({"role": "system" if message.role == "developer" else message.role, "content": parts})
    return ChatPrompt(rendered, images, videos)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatBody(BaseModel):
    """A null is the same as a field left out."""

    messages: list[Message] = Field(min_length=1)
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    n: int | None = None
    best_of: int | None = None
    stop: list[str] | str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    response_format: dict[str, Any] | None = None
    tools: list[Any] | None = None

    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool | None = None
    return_stages: bool | None = None

    def to_request(self, generation_config: Mapping[str, Any]) -> Request:
        self._refuse_unsupported()
        given = self.model_dump(include=set(Params.__dataclass_fields__))
        given["stop"] = [self.stop] if isinstance(self.stop, str) else self.stop
        given["prompt_logprobs"] = self.prompt_logprobs is not None
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        if self.use_beam_search:
            given["beam_width"] = next(width for width in (self.best_of, self.n, 1) if width is not None)
        params = Params(**{name: value for name, value in given.items() if value is not None})
        return Request(chat_prompt(self.messages), params.with_defaults(generation_config))

    def _refuse_unsupported(self) -> None:
        if self.tools:
            raise InvalidRequestError("`tools` are not supported")
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("`top_logprobs` needs `logprobs` to be true")
        if (self.response_format or {}).get("type", "text") != "text":
            raise InvalidRequestError("`response_format` other than text is not supported")
        if self.prompt_logprobs:
            raise InvalidRequestError("`prompt_logprobs` can only be 0, which scores the prompt's own tokens")
        if self.stream and not self.use_beam_search and (self.best_of or 0) > (self.n or 1):
            raise InvalidRequestError("`best_of` greater than `n` cannot be streamed")
