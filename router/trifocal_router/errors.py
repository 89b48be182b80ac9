"""The ways in which a request fails. Each dialect words and numbers them its own way."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a shard is started before pydantic is imported
    from pydantic import ValidationError
    from pydantic_core import ErrorDetails


class RequestError(Exception):
    """A failure that is reported to the request's client."""


class InvalidRequestError(RequestError, ValueError):
    """The request is at fault, and the message names the cause."""


class TooLongError(InvalidRequestError):
    """The prompt and `new_tokens` exceed the limit. If `new_tokens` is None, the limit is that of the prompt alone."""

    def __init__(self, prompt_tokens: int | str, new_tokens: int | None, limit: int) -> None:
        self.prompt_tokens = prompt_tokens
        self.new_tokens = new_tokens
        self.limit = limit
        self.flags = "--max-input-tokens, --max-total-tokens" if new_tokens is None else "--max-total-tokens"
        answer = "" if new_tokens is None else f" and the answer's {new_tokens}"
        super().__init__(f"the prompt's {prompt_tokens} tokens{answer} exceed the limit of {limit} ({self.flags})")


class FarTooLongError(TooLongError):
    """The prompt is so far over the limit that its tokens were not counted to the end."""

    def __init__(self, counted_tokens: int, limit: int) -> None:
        super().__init__(f"{counted_tokens} or more", None, limit)


class BodyTimeoutError(InvalidRequestError):
    """The HTTP body stopped arriving."""


class BodyTooLargeError(InvalidRequestError):
    """The HTTP body has too many bytes or too many items."""


class NotJsonError(InvalidRequestError):
    """The HTTP body cannot be parsed as JSON."""


class UnauthorizedError(InvalidRequestError):
    """The API key is missing or wrong."""


class ForbiddenOriginError(InvalidRequestError):
    """The request comes from a web page whose origin --cors-allow-origin does not name."""


class NoRouteError(InvalidRequestError):
    """The path names no route, or a model that is not served."""


class UnknownModelError(NoRouteError):
    """The server has adapters, and the request names neither one of them nor the base model."""


class WrongMethodError(InvalidRequestError):
    """The route exists, but not for this HTTP method."""


class OriginError(RequestError, ValueError):
    """The host of an image or a video kept failing. The request may be sound, and may succeed later.

    To a caller in Python it is a `ValueError`, like every other failure of one input.
    """


class OverloadedError(RequestError, RuntimeError):
    """As many requests as --max-concurrent-requests allows are queued or running."""


class UnavailableError(RequestError, RuntimeError):
    """The shard is not ready yet, or is gone."""


class GenerationError(RequestError, RuntimeError):
    """The request was sound, but the shard could not finish it."""


def describe(error: "ValidationError") -> str:
    """Return the most specific of pydantic's complaints, without the input, which may be a whole image."""
    deepest = max(error.errors(include_input=False), key=lambda detail: (_is_ours(detail), len(detail["loc"])))
    path = ".".join(str(part) for part in deepest["loc"] if "[" not in str(part))  # omit types: `list[str]`
    if _is_ours(deepest):  # which begins with the name of a field of the object at the path
        message = str(deepest["ctx"]["error"])
        return f"`{path}.{message[1:]}" if path and message.startswith("`") else message
    return f"`{path}`: {deepest['msg']}" if path else deepest["msg"]


def _is_ours(detail: "ErrorDetails") -> bool:
    return isinstance(detail.get("ctx", {}).get("error"), InvalidRequestError)


def internal_error(bug: Exception) -> GenerationError:
    """Return the error to send for a bug. It names only the exception's type, as its message may quote a request."""
    return GenerationError(f"the server met an unexpected {type(bug).__name__}; its log has the details")
