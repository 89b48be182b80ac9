"""Compiles grammars. The router's trial and the shard both do it here, so that both apply the same limits."""

import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# A matcher that passes one of these stops with an error, even in the middle of an answer.
_LIMITS = LLParserLimits(
    max_items_in_row=4500,  # an object needs about four for each optional property
    step_max_items=200_000,  # bounds the time of one mask
    max_lexer_states=250_000,  # about 1 KB each. A string with a `maxLength` adds some for each of its tokens.
    verbose_errors=False,  # a verbose error would quote the answer
)
_LISTING = re.compile(r"\n\s+\d+ \| ")  # where llguidance's error goes on to print the grammar
_MAX_ERROR_CHARACTERS = 500


def compile_grammar(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Return a matcher at the grammar's start. For a grammar that is wrong, it is in an error state."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)  # which releases the GIL
    matcher.compute_bitmask()  # the first is the slowest, and shows a grammar that nothing can satisfy
    return matcher


def grammar_error(matcher: LLMatcher) -> str:
    """Return, on one line, why the matcher is in an error state, or an empty string if it is not."""
    return one_line(matcher.get_error())


def one_line(error: str) -> str:
    """Return one of llguidance's errors without its listing of the grammar."""
    reason, *_ = _LISTING.split(error)
    return " ".join(reason.split())[-_MAX_ERROR_CHARACTERS:]
