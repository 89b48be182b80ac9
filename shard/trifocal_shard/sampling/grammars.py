"""Structured output: compiles grammars, and masks the tokens that they forbid."""

import math
from collections.abc import Iterable

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from trifocal_proto import generate_pb2 as pb
from trifocal_proto.grammars import compile_grammar, grammar_error
from trifocal_shard.sampling.metadata import SamplingMetadata, upload_for


class CompiledGrammars:
    """The grammars that requests may name. The router decides which are kept, and for how long."""

    def __init__(self, vocabulary: pb.Vocabulary, size: int) -> None:
        """Index the vocabulary. That holds the GIL for up to seconds, so it is done at warm-up."""
        self._tokenizer = LLTokenizer(vocabulary.tokenizer_json, size, list(vocabulary.eos_token_ids))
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


def apply_grammar_masks(logits: Tensor, metadata: SamplingMetadata) -> list[int]:
    """Rule out, in place, the tokens that each sample's grammar forbids. Return the indexes of those with one."""
    constrained = []
    masks = []
    for index, sample in enumerate(metadata.samples):
        if sample.row.matcher:
            constrained.append(index)
            masks.append(sample.row.matcher.compute_bitmask())
    if constrained:
        allowed_bits = np.frombuffer(b"".join(masks), np.uint8).reshape(len(masks), -1)
        forbidden = np.unpackbits(~allowed_bits, axis=1, count=logits.shape[1], bitorder="little").view(bool)
        rows = upload_for(logits, constrained, np.int64)
        logits[rows] = logits[rows].masked_fill_(upload_for(logits, forbidden, bool), -math.inf)
    return constrained
