"""Structured output: compiles grammars, and masks the tokens that they forbid."""

import math
import re
import threading

import numpy as np
from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from trifocal_proto import generate_pb2 as pb
from trifocal_shard.sampling.metadata import SamplingMetadata, upload_for

_CACHED_GRAMMARS = 128
_LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error would quote the answer
_LISTING = re.compile(r"\n\s+\d+ \| ")  # where llguidance's error goes on to print the grammar


class GrammarCompiler:
    """Compiles grammars for one vocabulary, and remembers the latest. It is safe to call from several threads."""

    def __init__(self, vocabulary: pb.Vocabulary, size: int) -> None:
        """Index the vocabulary. That holds the GIL for up to seconds, so it is done at warm-up."""
        self._tokenizer = LLTokenizer(vocabulary.tokenizer_json, size, list(vocabulary.eos_token_ids))
        self._compiled: LRUCache[str, LLMatcher] = LRUCache(_CACHED_GRAMMARS)
        self._lock = threading.Lock()

    def check(self, grammar: str) -> str:
        """Return why the grammar cannot be compiled, or an empty string."""
        try:
            error = self.matcher(grammar).get_error()
        except Exception as failure:  # although the library promises not to raise
            error = repr(failure)
        reason, *_ = _LISTING.split(error)
        return " ".join(reason.split())[-500:]

    def matcher(self, grammar: str) -> LLMatcher:
        """Return a new matcher at the grammar's start. For a grammar that is wrong, it is in an error state."""
        with self._lock:
            compiled = self._compiled.get(grammar)
        if compiled is None:
            compiled = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)  # which releases the GIL
            compiled.compute_bitmask()  # the first is the slowest, and shows a grammar that nothing can satisfy
        with self._lock:
            self._compiled[grammar] = compiled
            return compiled.deep_copy()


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
