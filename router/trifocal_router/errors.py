"""The ways in which a request fails. Each dialect words and numbers them its own way."""

from pydantic import ValidationError


class RequestError(Exception):
    pass


class InvalidRequestError(RequestError, ValueError):
    """The request is at fault, and the message names the cause."""


class TooLongError(InvalidRequestError):
    def __init__(self, prompt_tokens: int, new_tokens: int | None, limit: int) -> None:
        """Without `new_tokens`, the limit is that of the prompt alone."""
        self.prompt_tokens, self.new_tokens, self.limit = prompt_tokens, new_tokens, limit
        self.flags = "--max-input-tokens, --max-total-tokens" if new_tokens is None else "--max-total-tokens"
        answer = "" if new_tokens is None else f" and the answer's {new_tokens}"
        super().__init__(f"the prompt's {prompt_tokens} tokens{answer} exceed the limit of {limit} ({self.flags})")


class BodyTooLargeError(InvalidRequestError):
    pass


class NotJsonError(InvalidRequestError):
    pass


class UnauthorizedError(InvalidRequestError):
    pass


class NoRouteError(InvalidRequestError):
    pass


class WrongMethodError(InvalidRequestError):
    pass


class OverloadedError(RequestError, RuntimeError):
    """As many requests as --max-concurrent-requests allows are queued or running."""


class UnavailableError(RequestError, RuntimeError):
    """The shard is not ready yet, or is gone."""


class GenerationError(RequestError, RuntimeError):
    """The request was sound, but the shard could not finish it."""


def describe(error: ValidationError) -> str:
    """The most specific of the complaints, without the input, which may be a whole image."""
    deepest = max(error.errors(include_input=False), key=lambda detail: len(detail["loc"]))
    path = ".".join(str(part) for part in deepest["loc"] if "[" not in str(part))
    return f"`{path}`: {deepest['msg']}" if path else deepest["msg"]


def internal_error(bug: Exception) -> GenerationError:
    """Its message may quote a request, so only its kind is passed on."""
    return GenerationError(f"the server met an unexpected {type(bug).__name__}; its log has the details")
