"""Checks a request against the shard that is to run it, so that one that can never fit is refused at once."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from trifocal_proto import generate_pb2 as pb
from trifocal_router.document import Page
from trifocal_router.errors import InvalidRequestError, TooLongError
from trifocal_router.intake.pieces import Prompt
from trifocal_router.options import Options
from trifocal_router.options.objects import MediaCounts
from trifocal_router.params import Params
from trifocal_router.request import FIT_CONTEXT, InputPrompt, RawPrompt, Request
from trifocal_router.scheduling.usage import rows_within
from trifocal_router.structured.grammar import Grammar

MAX_STOP_TOKEN_IDS = 64
_MAX_BEAM_STOPS = 256  # beams times stop tokens: each beam proposes so many tokens at every step
_BEAM_TOKEN_WEIGHT = 16  # in --max-answer-tokens, since all of a search's tokens reach the router in one reply
_MAX_MASK_SECONDS = 0.5  # for all of a request's rows, in one step


def check_counts(requests: Sequence[Request], options: Options, vocab_size: int) -> None:
    """Refuse what can be refused before any work is done. The requests share the limit on media."""
    check_media_count(sum(len(request.prompt.media) for request in requests), options.max_images)
    for params in {id(request.params): request.params for request in requests}.values():
        _check_stop_counts(params, options.max_stop_sequences)
        _check_token_ids("logit_bias", params.logit_bias, vocab_size)
        _check_token_ids("allowed_token_ids", params.allowed_token_ids or (), vocab_size)
        _check_token_ids("stop_token_ids", params.stop_token_ids, vocab_size)
    for request in requests:
        if isinstance(request.prompt, RawPrompt):
            _check_token_ids("prompt", request.prompt.token_ids or (), vocab_size)


def check_media_count(count: int, limit: int) -> None:
    if count > limit:
        raise InvalidRequestError(f"the request has {count} images, and the limit is {limit} (--max-images)")


def check_kinds(prompt: InputPrompt, limits: MediaCounts) -> None:
    """Refuse a prompt with more images or videos than --limit-mm-per-prompt allows."""
    for kind, limit in ("image", limits.image), ("video", limits.video):
        count = sum(item.kind == kind for item in prompt.media)
        if limit is not None and count > limit:
            has_pages = any(isinstance(item.source, Page) for item in prompt.media)
            pages = ", with its documents' pages" if has_pages and kind == "image" else ""
            raise InvalidRequestError(
                f"a prompt may have at most {limit} {kind}(s), and this one has {count}{pages} (--limit-mm-per-prompt)"
            )


def check_page_count(count: int, limit: int) -> None:
    """Refuse too many images. `count` includes the pages of the documents that have been opened so far."""
    if count > limit:
        raise InvalidRequestError(
            f"the request has {count} images with its documents' pages, and the limit is {limit} (--max-images); "
            "choose some with `pages`"
        )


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


def _check_token_ids(name: str, token_ids: Collection[int], vocab_size: int) -> None:
    for token_id in min(token_ids, default=0), max(token_ids, default=0):
        if not 0 <= token_id < vocab_size:
            raise InvalidRequestError(f"`{name}` has the token id {token_id!r}, outside the vocabulary of {vocab_size}")


def check_rows(params: Params, shard: pb.ShardInfo, options: Options) -> None:
    row_limit = options.row_limit(shard.device)
    max_rows = rows_within(shard, row_limit)
    if params.rows > max_rows:
        flag = "--max-batch-rows" if max_rows == row_limit else "--state-cache-mb"
        raise InvalidRequestError(
            f"the request has {params.rows} choices or beams, and at most {max_rows} run at once ({flag})"
        )
    stop_count = len(params.stop_token_ids)
    if (params.beam_width or 0) * stop_count > _MAX_BEAM_STOPS:
        raise InvalidRequestError(
            f"`stop_token_ids` takes up to {_MAX_BEAM_STOPS // params.rows} with {params.rows} beams. "
            f"Given: {stop_count}"
        )


def check_masks(grammar: Grammar, params: Params) -> None:
    """Refuse a grammar whose masks, for all the request's rows, would hold up every step."""
    if params.rows * grammar.mask_seconds > _MAX_MASK_SECONDS:
        raise InvalidRequestError(
            f"the grammar takes {1000 * grammar.mask_seconds:.0f} ms for each token of {params.rows} choices or beams, "
            f"and the limit is {1000 * _MAX_MASK_SECONDS:.0f} ms for all; ask for fewer, or simplify the grammar"
        )


def answer_room(prompt_tokens: int, params: Params, prompt_count: int, max_answer_tokens: int) -> int:
    """Return the most tokens that each choice may have, or refuse a request that asks for more.

    The router holds every token of a request's answers until its end, so all that multiplies them counts together.
    """
    listed_prompt = prompt_tokens * params.listed_per_prompt_token
    per_token = (1 + params.top_logprobs) * (_BEAM_TOKEN_WEIGHT if params.beam_width else 1)
    choices = prompt_count * (params.n if params.beam_width else params.rows)
    asked_tokens = params.max_tokens or params.min_tokens or 1
    total = choices * (listed_prompt + asked_tokens * per_token)
    if total > max_answer_tokens:
        raise InvalidRequestError(
            f"{choices} answers of {asked_tokens} tokens count as {total}, with what log-probabilities and beams add, "
            f"and the limit is {max_answer_tokens} (--max-answer-tokens)"
        )
    return (max_answer_tokens // choices - listed_prompt) // per_token


def longest_prompt(shard: pb.ShardInfo, max_input_tokens: int | None) -> int:
    """Return the most tokens that a prompt may have. At least one is left for the answer."""
    return min(shard.max_total_tokens - 1, max_input_tokens or shard.max_total_tokens)


def with_truncation(prompt: InputPrompt, params: Params, shard: pb.ShardInfo, options: Options) -> InputPrompt:
    """Return the prompt with a number as its `keep_last`, if it asks for as many tokens as fit."""
    if prompt.keep_last != FIT_CONTEXT:
        return prompt
    answer_tokens = params.max_tokens or params.min_tokens
    room = min(shard.max_total_tokens - answer_tokens, longest_prompt(shard, options.max_input_tokens))
    if room < 1:
        raise TooLongError("truncated", answer_tokens, shard.max_total_tokens)
    return replace(prompt, keep_last=room)


def fit(prompt: Prompt, params: Params, shard: pb.ShardInfo, options: Options, prompt_count: int = 1) -> Params:
    """Return the parameters with `max_tokens` set, or refuse a request that would not fit even in an empty shard."""
    highest_id = int(prompt.token_ids.max())
    if highest_id >= shard.vocab_size:
        raise InvalidRequestError(
            f"the prompt has the token id {highest_id}, outside the vocabulary of {shard.vocab_size}"
        )
    room_in_context = shard.max_total_tokens - len(prompt)
    if params.may_end_at_context and params.max_tokens and params.max_tokens > room_in_context:
        params = params.model_copy(update={"max_tokens": max(room_in_context, params.min_tokens, 1)})
    asked_tokens = params.max_tokens or params.min_tokens
    if asked_tokens and len(prompt) + asked_tokens > shard.max_total_tokens:
        raise TooLongError(len(prompt), asked_tokens, shard.max_total_tokens)
    prompt_limit = longest_prompt(shard, options.max_input_tokens)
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
    room_in_answer = answer_room(len(prompt), params, prompt_count, options.max_answer_tokens)
    max_tokens = params.max_tokens or min(room_in_cache, room_in_context, room_in_answer)
    return params.model_copy(update={"max_tokens": max_tokens})
