"""A grammar's trial, as the worker process runs it: translate and compile it, and walk through a few random answers."""

import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
from llguidance import LLMatcher, LLTokenizer

from trifocal_proto.grammars import compile_grammar, grammar_error
from trifocal_router.errors import InvalidRequestError
from trifocal_router.structured.repeats import Places
from trifocal_router.structured.translation import translate
from trifocal_router.worker_process import private_bytes

_STACK_BYTES = 4 << 20  # less than a shard compiles with, so that what passes here cannot overflow there
_MIN_MEMORY_BYTES = 64 << 10
_WALKS = 2
_STEPS_PER_WALK = 80
_MAX_WALK_SECONDS = 1.0
# A lexer that the walks have grown by more than this is taken to go on growing, as under a counted `\w` or `.`.
_USUAL_GROWTH_BYTES = 1 << 20
_GROWTH_FACTOR = 8
_MAX_GROWTH_BYTES = 250 << 20  # about, at llguidance's limit of states

# A walk often takes one of these, by its weight, so that it leaves strings and goes deeper rather than ending.
_PUNCTUATION_WEIGHTS = {b'"': 12, b",": 4, b"{": 3, b"[": 3, b":": 1, b"}": 1, b"]": 1}
_PUNCTUATION_SHARE = 0.7

# These are llguidance's errors for its limits. Any other is a dead end, which a sensible answer need not come to.
_LIMIT_ERROR = re.compile(r"too many|max is|fuel", re.IGNORECASE)


class TrialJob(NamedTuple):
    """A grammar, and the CPU time after which its trial is killed."""

    grammar: str
    cpu_seconds: float


class TrialResult(NamedTuple):
    """What a grammar that passed its trial will cost a shard."""

    compile_seconds: float  # CPU time of compiling, with the first mask
    mask_seconds: float  # mean CPU time of a later mask, with consuming its token
    memory_bytes: int  # roughly what the compiled grammar keeps
    growth_bytes: int = 0  # roughly what answers will add to that; 0 if it is little
    lark: str = ""  # the grammar's translation, if that differs from it
    places: Places | None = None


class GrammarTester:
    """Holds the indexed vocabulary. The helper process builds it once, and each job's process calls it once."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: list[int]) -> None:
        self._tokenizer = LLTokenizer(tokenizer_json, vocab_size, eos_token_ids)
        self._punctuation: dict[int, int] = {}  # weights, by token id
        self._avoided = sum(1 << token_id for token_id in set(eos_token_ids))  # a bit for each, and for white space
        for token_id in range(vocab_size):
            text = self._tokenizer.decode_bytes([token_id])
            if text in _PUNCTUATION_WEIGHTS:
                self._punctuation[token_id] = _PUNCTUATION_WEIGHTS[text]
            elif text.isspace():
                self._avoided |= 1 << token_id

    def __call__(self, job: TrialJob) -> TrialResult | str:
        """Return what the grammar costs, or why it is refused."""
        threading.stack_size(_STACK_BYTES)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._try, job).result()

    def _try(self, job: TrialJob) -> TrialResult | str:
        try:
            translation = translate(job.grammar, self._tokenizer)
        except InvalidRequestError as refusal:
            return str(refusal)

        process = psutil.Process()
        memory_before = private_bytes(process)
        started = time.thread_time()  # the process's clock moves only in ticks while a CPU timer runs
        compiled = compile_grammar(self._tokenizer, translation.lark)
        compile_seconds = time.thread_time() - started
        memory_compiled = private_bytes(process)
        if compiled.is_error():
            return translation.explain(grammar_error(compiled))

        # The walks stop well before the job's limit, so that a slow grammar is measured rather than killed.
        seconds_left = job.cpu_seconds - time.process_time()
        deadline = time.thread_time() + min(seconds_left / 2, _MAX_WALK_SECONDS)
        rng = random.Random(0)
        step_seconds: list[float] = []
        walked_share = 1.0
        for _ in range(_WALKS):
            matcher = compiled.deep_copy()
            step_seconds += self._walk(matcher, rng, deadline)
            error = grammar_error(matcher)
            if _LIMIT_ERROR.search(error):
                return f"it is too complex to follow to the end of an answer: {error}"
            if time.thread_time() > deadline:
                walked_share = len(step_seconds) / (_WALKS * _STEPS_PER_WALK)
                break
        return TrialResult(
            compile_seconds,
            mask_seconds=sum(step_seconds) / len(step_seconds),
            memory_bytes=max(memory_compiled - memory_before, _MIN_MEMORY_BYTES),
            growth_bytes=_expected_growth(private_bytes(process) - memory_compiled, walked_share),
            lark="" if translation.lark == job.grammar else translation.lark,
            places=translation.places or None,
        )

    def _walk(self, matcher: LLMatcher, rng: random.Random, deadline: float) -> list[float]:
        """Feed the matcher at least one random token that it allows. Return the CPU time of each step."""
        step_seconds = []
        mask = matcher.compute_bitmask()
        for _ in range(_STEPS_PER_WALK):
            token_id = self._choose(int.from_bytes(mask, "little"), rng)
            started = time.thread_time()
            matcher.consume_token(token_id)
            mask = matcher.compute_bitmask()
            step_seconds.append(time.thread_time() - started)
            if matcher.is_stopped() or time.thread_time() > deadline:
                break
        return step_seconds

    def _choose(self, allowed: int, rng: random.Random) -> int:
        """Return one of the tokens whose bits are set. It is white space or the end only if nothing else is allowed."""
        punctuation = [token_id for token_id in self._punctuation if allowed >> token_id & 1]
        if punctuation and rng.random() < _PUNCTUATION_SHARE:
            weights = [self._punctuation[token_id] for token_id in punctuation]
            return rng.choices(punctuation, weights)[0]
        candidates = (allowed & ~self._avoided) or allowed
        lowest_id = (candidates & -candidates).bit_length() - 1
        cutoff = rng.randrange(lowest_id, candidates.bit_length())
        up_to_cutoff = candidates & ((2 << cutoff) - 1)
        return up_to_cutoff.bit_length() - 1


def _expected_growth(grown_bytes: int, walked_share: float) -> int:
    """Return what answers will add to a lexer, from what the walks added before they ended or ran out of time."""
    if grown_bytes <= _USUAL_GROWTH_BYTES:
        return 0
    return min(int(_GROWTH_FACTOR * grown_bytes / walked_share), _MAX_GROWTH_BYTES)
