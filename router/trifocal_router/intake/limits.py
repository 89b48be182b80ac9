"""Checks a request against the shard that is to run it, so that one that can never fit is refused at once."""

from collections.abc import Iterable, Sequence

from trifocal_proto import generate_pb2 as pb
from trifocal_router.errors import InvalidRequestError, TooLongError
from trifocal_router.intake.prompt import Prompt
from trifocal_router.options import Options
from trifocal_router.params import Params
from trifocal_router.request import RawPrompt, Request

MAX_STOP_TOKEN_IDS = 64


def check_counts(requests: Sequence[Request], options: Options, vocab_size: int) -> None:
    """Refuse what can be refused before any work is done. The requests share the limit on media."""
    media_count = sum(len(request.prompt.media) for request in requests)
    if media_count > options.max_images:
        raise InvalidRequestError(
            f"the request has {media_count} images, and the limit is {options.max_images} (--max-images)"
        )
    for request in requests:
        _check_stop_counts(request.params, options.max_stop_sequences)
        _check_token_ids("logit_bias", request.params.logit_bias, vocab_size)
        _check_token_ids("stop_token_ids", request.params.stop_token_ids, vocab_size)
        if isinstance(request.prompt, RawPrompt):
            _check_token_ids("prompt", request.prompt.token_ids or (), vocab_size)


def _check_stop_counts(params: Params, max_stop_sequences: int) -> None:
    if len(params.stop) > max_stop_sequences:
        raise InvalidRequestError(
            f"`stop` supports up to {max_stop_sequences} stop sequences. Given: {len(params.stop)} "
            "(--max-stop-sequences)"
        )
    if len(params.stop_token_ids) > MAX_STOP_TOKEN_IDS:
        raise InvalidRequestError(
            f"`stop_token_ids` takes up to {MAX_STOP_TOKEN_IDS}. Given: {len(params.stop_token_ids)}"
        )


def _check_token_ids(name: str, token_ids: Iterable[int], vocab_size: int) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            raise InvalidRequestError(f"`{name}` has the token id {token_id!r}, outside the vocabulary of {vocab_size}")


def longest_prompt(shard: pb.ShardInfo, max_input_tokens: int | None) -> int:
    """Return the most tokens that a prompt may have. At least one is left for the answer."""
    return min(shard.max_total_tokens - 1, max_input_tokens or shard.max_total_tokens)


def fit(prompt: Prompt, params: Params, shard: pb.ShardInfo, max_input_tokens: int | None = None) -> Params:
    """Return the parameters with `max_tokens` set, or refuse a request that would not fit even in an empty shard."""
    highest_id = int(prompt.token_ids.max())
    if highest_id >= shard.vocab_size:
        raise InvalidRequestError(
            f"the prompt has the token id {highest_id}, outside the vocabulary of {shard.vocab_size}"
        )
    asked_tokens = params.max_tokens or params.min_tokens
    if asked_tokens and len(prompt) + asked_tokens > shard.max_total_tokens:
        raise TooLongError(len(prompt), asked_tokens, shard.max_total_tokens)
    prompt_limit = longest_prompt(shard, max_input_tokens)
    if len(prompt) > prompt_limit:
        raise TooLongError(len(prompt), None, prompt_limit)

    # The rows share the prompt's full pages, and each has its own from there on.
    shared_pages, tokens_in_last_page = divmod(len(prompt), shard.page_size)
    pages_per_row = (shard.pages - shared_pages) // params.rows
    room_in_cache = pages_per_row * shard.page_size - tokens_in_last_page
    needed_tokens = asked_tokens or 1
    if needed_tokens > room_in_cache:
        raise InvalidRequestError(
            f"{params.rows} sequences of {needed_tokens} tokens after a prompt of {len(prompt)} do not fit in the "
            f"cache of {shard.pages * shard.page_size} tokens (--max-batch-total-tokens)"
        )
    room_in_context = shard.max_total_tokens - len(prompt)
    return params.model_copy(update={"max_tokens": params.max_tokens or min(room_in_cache, room_in_context)})
