"""Decides which grammar, if any, a request's format and tools impose on its answer."""

from trifocal_router.errors import InvalidRequestError
from trifocal_router.options import Options
from trifocal_router.request import ChatPrompt, Request
from trifocal_router.structured.formats import check_depth
from trifocal_router.text.tokenizer import Tokenizer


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
