"""Compiles the grammars that constrain answers."""

import re
import threading

from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from trifocal_proto import generate_pb2 as pb

_REMEMBERED = 128
_LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error would quote the answer


class Grammars:
    """Safe to call from several threads."""

    def __init__(self, vocabulary: pb.Vocabulary, size: int) -> None:
        """This holds the GIL for up to seconds, so it is done at warm-up and not for the first grammar."""
        self._tokenizer = LLTokenizer(vocabulary.tokenizer_json, size, list(vocabulary.eos_token_ids))
        self._compiled: LRUCache[str, LLMatcher] = LRUCache(_REMEMBERED)
        self._lock = threading.Lock()

    def check(self, grammar: str) -> str:
        """Empty if it is sound."""
        try:
            error = self.matcher(grammar).get_error()
        except Exception as failure:  # the library promises not to raise
            error = repr(failure)
        return " ".join(re.split(r"\n\s+\d+ \| ", error)[0].split())[-500:]  # without its listing of our grammar

    def matcher(self, grammar: str) -> LLMatcher:
        """One of the caller's own, at the grammar's start. A grammar that is wrong gives one in an error state."""
        with self._lock:
            compiled = self._compiled.get(grammar)
        if compiled is None:
            compiled = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)  # which releases the GIL
            compiled.compute_bitmask()  # the first is the slowest, and shows a grammar that nothing can satisfy
        with self._lock:
            self._compiled[grammar] = compiled
            return compiled.deep_copy()
