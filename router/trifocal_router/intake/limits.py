"""Checks a request against the shard that is to run it, so that one that can never fit is refused at once."""

from collections.abc import Sequence
from dataclasses import replace

from trifocal_proto import generate_pb2 as pb
from trifocal_router.errors import InvalidRequestError, TooLongError
from trifocal_router.intake.prompt import Prompt
from trifocal_router.options import Options
from trifocal_router.params import Params
from trifocal_router.request import ChatPrompt, RawPrompt, Request

MAX_STOP_TOKEN_IDS = 64


def check_counts(requests: Sequence[Request], options: Options, vocab_size: int) -> None:
    """What can be refused before any work is done."""
    if (count := sum(len(each.prompt.media) for each in requests)) > options.max_images:
        raise InvalidRequestError(
            f"the request has {count} images, and the limit is {options.max_images} (--max-images)"
        )
    for request in requests:
        _check_stops_and_ids(request.prompt, request.params, options, vocab_size)


def _check_stops_and_ids(prompt: RawPrompt | ChatPrompt, params: Params, options: Options, vocab_size: int) -> None:
    if len(params.stop) > (limit := options.max_stop_sequences):
        raise InvalidRequestError(
            f"`stop` supports up to {limit} stop sequences. Given: {len(params.stop)} (--max-stop-sequences)"
        )
    if len(params.stop_token_ids) > MAX_STOP_TOKEN_IDS:
        raise InvalidRequestError(
            f"`stop_token_ids` takes up to {MAX_STOP_TOKEN_IDS}. Given: {len(params.stop_token_ids)}"
        )
    given = prompt.token_ids if isinstance(prompt, RawPrompt) else None
    for name, ids in ("logit_bias", params.logit_bias), ("stop_token_ids", params.stop_token_ids), ("prompt", given):
        for id_ in ids or ():
            if not 0 <= id_ < vocab_size:
                raise InvalidRequestError(f"`{name}` has the token id {id_!r}, outside the vocabulary of {vocab_size}")


def longest_prompt(shard: pb.ShardInfo, max_input_tokens: int | None) -> int:
    return min(shard.max_total_tokens - 1, max_input_tokens or shard.max_total_tokens)


def fit(prompt: Prompt, params: Params, shard: pb.ShardInfo, max_input_tokens: int | None = None) -> Params:
    """The parameters with `max_tokens` set."""
    if (highest := int(prompt.token_ids.max())) >= shard.vocab_size:
        raise InvalidRequestError(
            f"the prompt has the token id {highest}, outside the vocabulary of {shard.vocab_size}"
        )
    least = params.max_tokens or params.min_tokens or None
    if least and len(prompt) + least > shard.max_total_tokens:
        raise TooLongError(len(prompt), least, shard.max_total_tokens)
    if len(prompt) > (longest := longest_prompt(shard, max_input_tokens)):
        raise TooLongError(len(prompt), None, longest)
    # The rows share the prompt's full pages, and each has its own from there on.
    shared, begun = divmod(len(prompt), shard.page_size)
    room = (shard.pages - shared) // params.rows * shard.page_size - begun
    if (least or 1) > room:
        raise InvalidRequestError(
            f"{params.rows} sequences of {least or 1} tokens after a prompt of {len(prompt)} do not fit in the cache "
            f"of {shard.pages * shard.page_size} tokens (--max-batch-total-tokens)"
        )
    return replace(params, max_tokens=params.max_tokens or min(room, shard.max_total_tokens - len(prompt)))
