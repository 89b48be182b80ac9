"""The items of a response's `input`, and the parts of their content."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from trifocal_router.api.fields import Fields, Items
from trifocal_router.api.openai.messages import (
    CACHE_HINTS,
    FilePart,
    ImagePart,
    ImageSettings,
    ImageUrl,
    MediaPart,
    Message,
    Part,
    RefusalPart,
    TextPart,
    VideoPart,
    file_data_url,
)
from trifocal_router.api.responses.kinds import check_type
from trifocal_router.errors import InvalidRequestError

_PART_TYPES = "input_text", "input_image", "input_file", "output_text", "refusal"
_CHAT_PART_TYPES = "text", "image_url", "video_url", "file"  # as in vLLM. Only these have a video.
_ITEM_TYPES = "message", "function_call", "function_call_output", "reasoning"
_ITEM_ADVICE = {"item_reference": "nothing is stored here, so send the item itself, as clients do with `store` false"}
_BOOKKEEPING = frozenset({"id", "status", "created_by"})  # which an item has when it is sent back


class InputText(Fields):
    refused = TextPart.refused
    harmless = CACHE_HINTS | {"annotations", "logprobs", "parsed"}

    type: Literal["input_text", "output_text"]
    text: str

    def to_chat(self) -> TextPart:
        return TextPart(type="text", text=self.text)


class _InputMedia(ImageSettings):
    refused = ImagePart.refused | {"file_id": ()}
    harmless = CACHE_HINTS | {"filename"}

    def _part_with(self, url: ImageUrl | str) -> ImagePart:
        settings = {name: getattr(self, name) for name in ImageSettings.model_fields}
        return ImagePart(type="image_url", image_url=url, **settings)


class InputImage(_InputMedia):
    advice = {"file_id": "no files are stored here, so send `image_url`"}  # noqa: RUF012

    type: Literal["input_image"]
    image_url: ImageUrl | str | None = None

    def to_chat(self) -> ImagePart:
        if not self.image_url:
            raise InvalidRequestError("a part of the type `input_image` needs `image_url`")
        return self._part_with(self.image_url)


class InputFile(_InputMedia):
    """A document or an image."""

    advice = {"file_id": "no files are stored here, so send `file_data` or `file_url`"}  # noqa: RUF012

    type: Literal["input_file"]
    file_data: str | None = None
    file_url: str | None = None

    def to_chat(self) -> ImagePart:
        if self.file_data and not self.file_url:
            return self._part_with(file_data_url(self.file_data))
        if self.file_url and not self.file_data:
            return self._part_with(self.file_url)
        raise InvalidRequestError("a part of the type `input_file` needs either `file_data` or `file_url`")


def _check_part(part: Any) -> Any:
    return check_type(part, _PART_TYPES + _CHAT_PART_TYPES)


_Part = InputText | InputImage | InputFile | TextPart | RefusalPart | ImagePart | FilePart | VideoPart
_MEDIA_PARTS = InputImage | InputFile | MediaPart
Content = Items[Annotated[_Part, Field(discriminator="type"), BeforeValidator(_check_part)]] | str


def chat_content(content: Content) -> list[Part] | str:
    """Return the content as a chat's message has it."""
    if isinstance(content, str):
        return content
    return [part.to_chat() if isinstance(part, InputText | InputImage | InputFile) else part for part in content]


class MessageItem(Fields):
    advice = {  # noqa: RUF012
        **dict.fromkeys(["tool_calls", "function_call"], "send each call as an item of the type function_call"),
        **dict.fromkeys(["reasoning_content", "reasoning"], "send the thought as an item of the type reasoning"),
        "tool_call_id": "send the result as an item of the type function_call_output",
        "refusal": "send it as a part of the type refusal",
    }
    refused = Message.refused | dict.fromkeys(advice, ())
    harmless = Message.harmless | {"id", "phase"}

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    name: str | None = None  # as in a chat
    status: Literal["in_progress", "completed", "incomplete"] | None = None

    @property
    def is_unfinished_answer(self) -> bool:
        return self.role == "assistant" and self.status in ("in_progress", "incomplete")


class FunctionCallItem(Fields):
    refused = {"namespace": ()}  # noqa: RUF012
    harmless = _BOOKKEEPING | {"caller", "async", "async_", "parsed_arguments"}

    type: Literal["function_call"]
    call_id: str | None = None
    name: str
    arguments: str | dict[str, Any] = "{}"


class FunctionOutputItem(Fields):
    refused = {"namespace": ()}  # noqa: RUF012
    harmless = _BOOKKEEPING | {"caller"}

    type: Literal["function_call_output"]
    call_id: str | None = None
    name: str | None = None
    output: Content


class ReasoningText(Fields):
    type: Literal["reasoning_text", "summary_text"] = "reasoning_text"
    text: str


class ReasoningItem(Fields):
    harmless = _BOOKKEEPING

    type: Literal["reasoning"]
    content: Items[ReasoningText] | None = None
    summary: Items[ReasoningText] | None = None
    encrypted_content: str | None = None

    @property
    def thought(self) -> str:
        """The thought itself, or else its summary, which is all that some clients keep."""
        if self.content:
            return "".join(part.text for part in self.content)
        return "\n\n".join(part.text for part in self.summary or ())


def _check_item(item: Any) -> Any:
    """Refuse an item of a kind that we cannot honour. A message and a reference may leave their type out."""
    if isinstance(item, dict) and item.get("type") is None:
        is_reference = "id" in item and "role" not in item
        item = item | {"type": "item_reference" if is_reference else "message"}
    return check_type(item, _ITEM_TYPES, _ITEM_ADVICE)


Item = MessageItem | FunctionCallItem | FunctionOutputItem | ReasoningItem
CheckedItem = Annotated[Item, Field(discriminator="type"), BeforeValidator(_check_item)]


def count_media(items: list[Item]) -> int:
    count = 0
    for item in items:
        if isinstance(item, MessageItem | FunctionOutputItem):
            content = item.content if isinstance(item, MessageItem) else item.output
            if not isinstance(content, str):
                count += sum(isinstance(part, _MEDIA_PARTS) for part in content)
    return count
