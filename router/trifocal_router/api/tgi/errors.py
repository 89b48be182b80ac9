"""Errors as TGI words and numbers them."""

from trifocal_router import errors
from trifocal_router.api.transport import ErrorReply


def error_reply(error: errors.RequestError) -> ErrorReply:
    match error:
        case errors.UnauthorizedError():
            return _reply(401, "unauthorized", str(error))
        case errors.ForbiddenOriginError():
            return _reply(403, "forbidden", str(error))
        case errors.NoRouteError():
            return _reply(404, "not_found", str(error))
        case errors.WrongMethodError():
            return _reply(405, "not_found", str(error))
        case errors.NotJsonError():
            return _validation_reply(400, str(error))
        case errors.BodyTimeoutError():
            return _validation_reply(408, str(error))
        case errors.BodyTooLargeError():
            return _validation_reply(413, str(error))
        case errors.TooLongError():
            return _validation_reply(422, _too_long_message(error))
        case errors.InvalidRequestError():
            return _validation_reply(422, str(error))
        case errors.OverloadedError():
            return _reply(429, "overloaded", "Model is overloaded")
        case errors.OriginError():
            return _reply(502, "fetch", str(error))
        case errors.UnavailableError():
            return _reply(503, "healthcheck", f"unhealthy: {error}")
    return _reply(424, "generation", f"Request failed during generation: {error}")


def _reply(status: int, error_type: str, message: str) -> ErrorReply:
    return ErrorReply(status, {"error": message, "error_type": error_type})


def _validation_reply(status: int, message: str) -> ErrorReply:
    return _reply(status, "validation", f"Input validation error: {message}")


def _too_long_message(error: errors.TooLongError) -> str:
    if error.new_tokens is None:
        return f"`inputs` must have less than {error.limit} tokens. Given: {error.prompt_tokens} ({error.flags})"
    return (
        f"`inputs` tokens + `max_new_tokens` must be <= {error.limit}. "
        f"Given: {error.prompt_tokens} `inputs` tokens and {error.new_tokens} `max_new_tokens` ({error.flags})"
    )
