"""Errors as OpenAI words and numbers them."""

from typing import NamedTuple

from trifocal_router import errors
from trifocal_router.api.transport import ErrorReply


class _ErrorKind(NamedTuple):
    status: int
    type: str
    code: str | None = None


# The first class that an error is an instance of decides.
_KINDS: dict[type[errors.RequestError], _ErrorKind] = {
    errors.TooLongError: _ErrorKind(400, "invalid_request_error", "context_length_exceeded"),
    errors.UnauthorizedError: _ErrorKind(401, "invalid_request_error", "invalid_api_key"),
    errors.ForbiddenOriginError: _ErrorKind(403, "invalid_request_error", "origin_not_allowed"),
    errors.UnknownModelError: _ErrorKind(404, "invalid_request_error", "model_not_found"),
    errors.NoRouteError: _ErrorKind(404, "invalid_request_error"),
    errors.WrongMethodError: _ErrorKind(405, "invalid_request_error"),
    errors.BodyTimeoutError: _ErrorKind(408, "invalid_request_error"),
    errors.BodyTooLargeError: _ErrorKind(413, "invalid_request_error"),
    errors.InvalidRequestError: _ErrorKind(400, "invalid_request_error"),
    errors.OverloadedError: _ErrorKind(429, "rate_limit_error", "rate_limit_exceeded"),
    errors.OriginError: _ErrorKind(502, "server_error", "media_fetch_failed"),
    errors.UnavailableError: _ErrorKind(503, "server_error"),
    errors.RequestError: _ErrorKind(500, "server_error"),
}


def error_reply(error: errors.RequestError) -> ErrorReply:
    kind = next(kind for error_type, kind in _KINDS.items() if isinstance(error, error_type))
    message = str(error)
    param = message.split("`")[1] if message.startswith("`") else None  # a message about a field begins with its name
    body = {"error": {"message": message, "type": kind.type, "param": param, "code": kind.code}}
    return ErrorReply(kind.status, body)
