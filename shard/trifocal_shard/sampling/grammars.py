"""Structured output: compiles grammars, and masks the tokens that they forbid."""

from collections.abc import Iterable

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from trifocal_kernels.reference import Kernels
from trifocal_proto import generate_pb2 as pb
from trifocal_proto.grammars import compile_grammar, grammar_error
from trifocal_shard.sampling.metadata import SamplingMetadata, upload_for
from trifocal_shard.state.matcher import ANY_TOKEN


class CompiledGrammars:
    """The grammars that requests may name. The router decides which are kept, and for how long."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._matchers: dict[int, LLMatcher] = {}  # by grammar id, each at its grammar's start

    def compile(self, call: pb.CompileCall) -> str:
        """Return why the grammar cannot be compiled, or an empty string. This is for threads other than the model's."""
        try:
            matcher = compile_grammar(self._tokenizer, call.grammar)
        except (
            BaseException
        ) as failure:  # the library promises not to raise, but a panic in it is not even an Exception
            return repr(failure)[:500]
        error = grammar_error(matcher)
        if not error:
            self._matchers[call.grammar_id] = matcher
        return error

    def matcher(self, grammar_id: int) -> LLMatcher:
        """Return a new matcher at the grammar's start. It shares its lexer with all others of that grammar id."""
        return self._matchers[grammar_id].deep_copy()

    def drop(self, grammar_ids: Iterable[int]) -> None:
        for grammar_id in grammar_ids:
            self._matchers.pop(grammar_id, None)


def matcher_masks(metadata: SamplingMetadata) -> dict[int, bytes]:
    """Return, by sample, the tokens that its row's matcher allows, unless it allows any. Each token has a bit."""
    drafts = metadata.samples.drafts
    masks = {}
    for index, row in metadata.rows_having("has_matcher"):
        assert row.matcher
        mask = drafts[index].masks[-1] if index in drafts else row.matcher.compute_bitmask()
        if mask != ANY_TOKEN:
            masks[index] = mask
    return masks


def apply_masks(logits: Tensor, masks: dict[int, bytes], kernels: Kernels) -> None:
    """Rule out, in place, the tokens that the masks forbid."""
    if masks:
        bits = np.frombuffer(bytearray().join(masks.values()), np.uint8).reshape(len(masks), -1)
        kernels.mask_logits(logits, upload_for(logits, list(masks), np.int32), upload_for(logits, bits, np.uint8))
