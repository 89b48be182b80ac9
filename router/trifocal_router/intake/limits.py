"""Checks a request against the shard that is to run it, so that one that can never fit is refused at once."""

from dataclasses import replace

from trifocal_proto import generate_pb2 as pb
from trifocal_router.errors import InvalidRequestError, TooLongError
from trifocal_router.intake.grammar import check_depth
from trifocal_router.intake.prompt import Prompt
from trifocal_router.options import Options
from trifocal_router.request import ChatPrompt, Params, RawPrompt, Request
from trifocal_router.tokenizer import Tokenizer

MAX_STOP_TOKEN_IDS = 64


def check_counts(request: Request, options: Options, vocab_size: int) -> None:
    """What can be refused before any work is done."""
    prompt, params = request.prompt, request.params
    if (count := len(prompt.images) + len(prompt.videos)) > options.max_images:
        raise InvalidRequestError(
            f"the request has {count} images, and the limit is {options.max_images} (--max-images)"
        )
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


def grammar_of(request: Request, options: Options, tokenizer: Tokenizer) -> str:
    """Empty if the answer is free."""
    params, tools = request.params, request.prompt.tools if isinstance(request.prompt, ChatPrompt) else None
    for tool in tools.offered if tools else ():
        check_depth(tool["function"].get("parameters", {}), options.max_json_depth)
    if tools and tools.required:
        grammar = tools.grammar(tokenizer.encode, options.max_json_depth)
    elif tools and params.format:
        raise InvalidRequestError("`response_format` would rule out every tool call; set `tool_choice` to none")
    else:
        grammar = params.format.grammar(options.max_json_depth) if params.format else ""
    if grammar and options.disable_grammar_support:
        raise InvalidRequestError("grammar is not supported (--disable-grammar-support)")
    if grammar and (params.ignore_eos or params.min_tokens):
        raise InvalidRequestError(
            "`ignore_eos` and `min_tokens` cannot be combined with a grammar, which ends the answer"
        )
    return grammar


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
