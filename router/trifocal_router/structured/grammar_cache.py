"""Takes each grammar through its trial and into the shards, and keeps it there while requests need it.

All rows under one compiled copy of a grammar share its lexer, even after llguidance's `deep_copy`. The lexer grows with
the answers, and once it has passed a limit it fails for every row. So a well-used copy is not kept without a user, and
the requests whose copy fails go on with a fresh one: at first together, and if that fails too, each with its own.
"""

import asyncio
import hashlib
import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple, Protocol

from cachetools import LRUCache

from trifocal_router.errors import GenerationError, InvalidRequestError, UnavailableError
from trifocal_router.fairness.budget import Account, Budget
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.structured.grammar import Grammar
from trifocal_router.structured.trial import GrammarTrials, TrialResult, TrialTimeoutError
from trifocal_router.worker_process import WorkerUnavailableError

QUICK_SECONDS = 0.25  # in which a usual grammar compiles
_COMPILING_SECONDS = 1.0  # a budget for three quick grammars at once, beside one of any cost
_NEEDED_BYTES = 512 << 20  # a budget for the grammars that requests need
_IDLE_BYTES = 64 << 20
_MAX_IDLE = 128
_MAX_IDLE_TOKENS = 2048  # that a copy may have served, and still be kept without a user
_TRIAL_RESULTS_BYTES = 32 << 20
_MIN_RESULT_BYTES = 16 << 10
_PLACE_BYTES = 200  # of a place, and of each of its properties


class GrammarShard(Protocol):
    async def compile(self, grammar: str, grammar_id: int) -> str: ...


class _Source(NamedTuple):
    text: str
    cache_salt: bytes  # requests with different salts share no trial and no copy


@dataclass(eq=False)
class _Entry:
    """One compiled copy of a grammar, from before its trial."""

    source: _Source
    ticket: Ticket  # of the request that brought it, in whose turns it is compiled
    memory: Account
    task: asyncio.Task[None] = field(init=False)  # which makes it ready for the current shards
    grammar: Grammar | None = None  # once it has passed its trial
    users: int = 0
    leases: int = 0  # that it has ever had
    tokens: int = 0  # that its past users have generated
    is_in_shard_call: bool = False
    successor: "_Entry | None" = None  # to which its users move after it has failed


class GrammarLease:
    """One request's use of a compiled grammar, which stays in the shards until the lease is closed."""

    def __init__(self, cache: "GrammarCache", entry: _Entry, ticket: Ticket) -> None:
        self._cache = cache
        self._ticket = ticket
        self._has_moved = False
        self._join(entry)

    @property
    def grammar(self) -> Grammar:
        assert self._entry.grammar
        return self._entry.grammar

    def share(self, until: ExitStack) -> "GrammarLease":
        """Return a lease of the same copy, for another prompt of the body. It is closed with the stack."""
        lease = GrammarLease(self._cache, self._entry, self._ticket)
        until.callback(lease.close)
        return lease

    def count_tokens(self, tokens: int) -> None:
        """Note how much the request has generated, and so may have added to the lexer."""
        self._entry.tokens += tokens

    def replace_failed_copy(self, after_drafts: bool = False) -> bool:
        """Move to a fresh copy. Return False instead if only this request's answer has used the one that failed."""
        failed = self._entry
        self._cache._withdraw(failed)
        if failed.leases == 1 and not after_drafts:
            return False
        if self._has_moved:
            self._join(self._cache._copy(failed, self._ticket))
        else:
            if not (failed.successor and failed.successor.users):
                failed.successor = self._cache._copy(failed, self._ticket)
            self._join(failed.successor)
        self._has_moved = True
        self._cache._release(failed)
        return True

    def close(self) -> None:
        self._cache._release(self._entry)

    def _join(self, entry: _Entry) -> None:
        self._entry = entry
        entry.users += 1
        entry.leases += 1


class GrammarCache:
    """Owns the grammars in the shards: those that requests need, and the latest others.

    Requests with the same grammar share its trial and its compile, which end when the last of them leaves. After a
    crash, the grammars that are still needed are compiled again, and `on_ready` or `on_failure` is called for each.
    """

    def __init__(
        self,
        trials: GrammarTrials,
        timeout_seconds: int,
        drop_from_shard: Callable[[int], None],
        on_ready: Callable[[], None],
        on_failure: Callable[[Grammar], None],
    ) -> None:
        self.compiling = Budget(_COMPILING_SECONDS)
        self.shard_calls = 0  # that there have ever been
        self._trials = trials
        self._timeout_seconds = timeout_seconds
        self._drop_from_shard = drop_from_shard
        self._on_ready = on_ready
        self._on_failure = on_failure
        self.memory = Budget(_NEEDED_BYTES)
        self._entries: dict[_Entry, None] = {}  # oldest first
        self._offered: dict[_Source, _Entry] = {}  # those that new requests may use
        self._idle: OrderedDict[_Entry, Grammar] = OrderedDict()  # offered, compiled, and with no user; oldest first
        self._trial_results: LRUCache[bytes, TrialResult] = LRUCache(_TRIAL_RESULTS_BYTES, _size)  # by digest and salt
        self._ids = count(1)
        self._shard: GrammarShard | None = None
        self._shard_changed = asyncio.Event()
        self._stop_reason = ""

    @property
    def awaits_shard(self) -> bool:
        return any(entry.is_in_shard_call for entry in self._entries)

    async def acquire(self, text: str, ticket: Ticket, until: ExitStack, cache_salt: bytes = b"") -> GrammarLease:
        """Return a lease once the shards have compiled the grammar, or refuse it. It is closed with the stack."""
        source = _Source(text, cache_salt)
        entry = self._offered.get(source)
        if entry is None:
            entry = self._add(source, ticket)
            self._offered[source] = entry
        elif self._idle.pop(entry, None):
            entry.ticket = ticket
            entry.memory = self.memory.account(ticket)
            self._start(entry)
        lease = GrammarLease(self, entry, ticket)
        until.callback(lease.close)
        await asyncio.shield(entry.task)
        return lease

    def set_shard(self, shard: GrammarShard | None) -> None:
        """Note that new shards are ready, or with None that they are lost, and all that they had compiled."""
        self._shard = shard
        self._shard_changed.set()
        if shard is not None:
            return
        for entry in list(self._entries):
            if entry.grammar and entry.grammar.is_compiled:
                entry.grammar.is_compiled = False
                if not entry.users:
                    self._remove(entry)
                elif entry.task.done():
                    self._start(entry)

    def stop(self, reason: str) -> None:
        self._stop_reason = reason
        self._shard_changed.set()
        self._trials.close()

    def _add(self, source: _Source, ticket: Ticket, grammar: Grammar | None = None) -> _Entry:
        entry = _Entry(source, ticket, self.memory.account(ticket), grammar)
        self._entries[entry] = None
        self._start(entry)
        return entry

    def _copy(self, entry: _Entry, ticket: Ticket) -> _Entry:
        """Start to compile an entry's grammar again. The copy is not offered to new requests."""
        assert entry.grammar
        return self._add(entry.source, ticket, replace(entry.grammar, id=next(self._ids), is_compiled=False))

    def _start(self, entry: _Entry) -> None:
        entry.task = asyncio.create_task(self._make_ready(entry))
        entry.task.add_done_callback(lambda task: task.cancelled() or task.exception())  # nobody may be left to ask

    async def _make_ready(self, entry: _Entry) -> None:
        try:
            if entry.grammar is None:
                result = await self._try(entry)
                entry.grammar = Grammar(next(self._ids), *result)
            if not entry.memory.held:
                await entry.memory.take(entry.grammar.memory_bytes + entry.grammar.growth_bytes)
            if not entry.grammar.is_compiled:
                await self._compile(entry, entry.grammar)
        except Exception as error:
            self._remove(entry)
            if entry.grammar:
                entry.grammar.error = error
                self._on_failure(entry.grammar)
            raise
        self._on_ready()
        if not entry.users:
            self._put_aside(entry, entry.grammar)

    async def _try(self, entry: _Entry) -> TrialResult:
        """Run a grammar's trial: first with little time, since its text does not show its cost, and then with all."""
        digest = hashlib.sha256(entry.source.text.encode()).digest() + entry.source.cache_salt
        if known := self._trial_results.get(digest):
            return known
        for seconds in QUICK_SECONDS, self._timeout_seconds:
            with self.compiling.account(entry.ticket) as turn:
                await turn.take(seconds)
                self._check_running()
                try:
                    result = await self._trials.run(entry.source.text, seconds)
                except TrialTimeoutError:
                    continue
                except WorkerUnavailableError as error:
                    raise UnavailableError(self._stop_reason or f"the grammar could not be tried: {error}") from error
            self._trial_results[digest] = result
            return result
        raise InvalidRequestError(
            f"grammar is not valid: compiling it takes more than {self._timeout_seconds} s (--grammar-timeout); "
            "many optional properties are the usual cause"
        )

    async def _compile(self, entry: _Entry, grammar: Grammar) -> None:
        """Have the shards compile a grammar.

        If they are lost meanwhile, the next ones are asked, but only once: the grammar may be the cause.
        """
        lost_shard = None
        while True:
            with self.compiling.account(entry.ticket) as turn:
                await turn.take(max(grammar.compile_seconds, QUICK_SECONDS))
                self._check_running()
                shard = self._shard
                if shard is not None and shard is not lost_shard:
                    try:
                        await self._call_shard(shard, entry, grammar)
                    except UnavailableError as loss:
                        if lost_shard:
                            message = f"the shard was lost twice while it compiled this grammar: {loss}"
                            raise GenerationError(message) from loss
                        lost_shard = shard
                    if grammar.is_compiled:
                        return
            while self._shard in (None, lost_shard) and not self._stop_reason:
                self._shard_changed.clear()
                await self._shard_changed.wait()

    async def _call_shard(self, shard: GrammarShard, entry: _Entry, grammar: Grammar) -> None:
        self.shard_calls += 1
        entry.is_in_shard_call = True
        try:
            complaint = await shard.compile(grammar.lark or entry.source.text, grammar.id)
        finally:
            entry.is_in_shard_call = False
        if complaint:
            raise InvalidRequestError(f"grammar is not valid: {complaint}")
        grammar.is_compiled = shard is self._shard

    def _check_running(self) -> None:
        if self._stop_reason:
            raise UnavailableError(self._stop_reason)

    def _release(self, entry: _Entry) -> None:
        entry.users -= 1
        if entry.users or entry.is_in_shard_call:  # a shard's compile cannot be ended, and its trial bounds it
            return
        entry.task.cancel()
        if entry.grammar and entry.grammar.is_compiled:
            self._put_aside(entry, entry.grammar)
        else:
            self._remove(entry)

    def _put_aside(self, entry: _Entry, grammar: Grammar) -> None:
        """Keep a compiled copy that has no user for later requests, unless it has failed or may have grown much."""
        may_have_grown = grammar.growth_bytes or entry.tokens > _MAX_IDLE_TOKENS
        if self._offered.get(entry.source) is not entry or may_have_grown:
            self._drop(entry, grammar)
            return
        entry.memory.close()
        self._idle[entry] = grammar
        while len(self._idle) > _MAX_IDLE or sum(each.memory_bytes for each in self._idle.values()) > _IDLE_BYTES:
            self._drop(*self._idle.popitem(last=False))

    def _withdraw(self, entry: _Entry) -> None:
        if self._offered.get(entry.source) is entry:
            del self._offered[entry.source]

    def _drop(self, entry: _Entry, grammar: Grammar) -> None:
        self._remove(entry)
        self._drop_from_shard(grammar.id)

    def _remove(self, entry: _Entry) -> None:
        entry.memory.close()
        self._withdraw(entry)
        self._idle.pop(entry, None)
        self._entries.pop(entry, None)


def _size(result: TrialResult) -> int:
    """Return roughly how many bytes a result takes, up to what the cache of them can hold."""
    places = [place for places in (result.places or {}).values() for place in places]
    steps = sum(1 + len(place.properties) for place in places)
    return min(_MIN_RESULT_BYTES + sys.getsizeof(result.lark) + steps * _PLACE_BYTES, _TRIAL_RESULTS_BYTES)
