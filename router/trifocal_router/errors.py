"""The ways in which a request fails. Each dialect words and numbers them its own way."""

from pydantic import ValidationError


class RequestError(Exception):
    pass


class InvalidRequestError(RequestError, ValueError):
    """The request is at fault, and the message names the cause."""


class TooLongError(InvalidRequestError):
    def __init__(self, prompt_tokens: int, new_tokens: int | None, limit: int) -> None:
        self.prompt_tokens, self.new_tokens, self.limit = prompt_tokens, new_tokens, limit
        answer = "at least 1" if new_tokens is None else new_tokens
        super().__init__(
            f"the prompt's {prompt_tokens} tokens and the answer's {answer} exceed the limit of {limit} in all "
            "(--max-total-tokens)"
        )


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
