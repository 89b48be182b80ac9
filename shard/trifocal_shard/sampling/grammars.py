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


def apply_grammar_masks(logits: Tensor, metadata: SamplingMetadata, kernels: Kernels) -> None:
    """Rule out, in place, the tokens that each sample's matcher forbids. The masks travel as a bit for each token."""
    drafts = metadata.samples.drafts
    masked = []
    masks = bytearray()
    for index, row in metadata.rows_having("has_matcher"):
        assert row.matcher
        mask = drafts[index].masks[-1] if index in drafts else row.matcher.compute_bitmask()
        if mask != ANY_TOKEN:
            masked.append(index)
            masks += mask
    if masked:
        allowed = upload_for(logits, np.frombuffer(masks, np.uint8).reshape(len(masked), -1), np.uint8)
        kernels.mask_logits(logits, upload_for(logits, masked, np.int32), allowed)
