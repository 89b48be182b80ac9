"""Checks a request against the shard that is to run it, so that one that can never fit is refused at once."""

from dataclasses import replace

from trifocal_proto import generate_pb2 as pb
from trifocal_router.errors import InvalidRequestError, TooLongError
from trifocal_router.intake.prompt import Prompt
from trifocal_router.request import Params

MAX_STOP_TOKEN_IDS = 64


def check_token_ids(params: Params, vocab_size: int) -> None:
    if len(params.stop_token_ids) > MAX_STOP_TOKEN_IDS:
        raise InvalidRequestError(
            f"`stop_token_ids` takes up to {MAX_STOP_TOKEN_IDS}. Given: {len(params.stop_token_ids)}"
        )
    for name in "logit_bias", "stop_token_ids":
        for id_ in getattr(params, name):
            if id_ >= vocab_size:
                raise InvalidRequestError(f"`{name}` has the token id {id_!r}, outside the vocabulary of {vocab_size}")


def fit(prompt: Prompt, params: Params, shard: pb.ShardInfo) -> Params:
    """The parameters with `max_tokens` set."""
    if (highest := int(prompt.token_ids.max())) >= shard.vocab_size:
        raise InvalidRequestError(
            f"the prompt has the token id {highest}, outside the vocabulary of {shard.vocab_size}"
        )
    least = params.max_tokens or params.min_tokens or None
    if len(prompt) + (least or 1) > shard.max_total_tokens:
        raise TooLongError(len(prompt), least, shard.max_total_tokens)
    # The rows share the prompt's full pages, and each has its own from there on.
    shared, begun = divmod(len(prompt), shard.page_size)
    room = (shard.pages - shared) // params.rows * shard.page_size - begun
    if (least or 1) > room:
        raise InvalidRequestError(
            f"{params.rows} sequences of {least or 1} tokens after a prompt of {len(prompt)} do not fit in the cache "
            f"of {shard.pages * shard.page_size} tokens (--max-batch-total-tokens)"
        )
    return replace(params, max_tokens=params.max_tokens or min(room, shard.max_total_tokens - len(prompt)))
