"""Gives rows their pages of the KV cache, from the prefix cache where it can."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from trifocal_shard.cache.page_pool import PAGE_SIZE, PagePool, pages_for
from trifocal_shard.cache.prefix_keys import prefix_key
from trifocal_shard.speculation.draft import Draft
from trifocal_shard.state.row import Row
from trifocal_shard.state.slots import SlotTable


class Copy(NamedTuple):
    source: int
    destination: int


@dataclass(slots=True)
class Copies:
    """What must be copied, in this order, before a forward pass writes to it."""

    pages: list[Copy] = field(default_factory=list)
    states: list[Copy] = field(default_factory=list)

    @classmethod
    def joined(cls, parts: Iterable["Copies"]) -> "Copies":
        whole = cls()
        for part in parts:
            whole.pages += part.pages
            whole.states += part.states
        return whole


class KvCacheManager:
    """Owns the rows' page tables. It handles page numbers only: the keys and values are the `ModelRunner`'s.

    A row writes only to pages that no other row uses, and only pages full of kept tokens enter the prefix cache.
    `HybridCacheManager` puts the states of recurrent layers behind the same methods.
    """

    has_states = False

    def __init__(self, pool: PagePool, slots: SlotTable, prefix_caching: bool) -> None:
        self.pool = pool
        self._slots = slots
        self._prefix_caching = prefix_caching

    def pages(self, row: Row) -> list[int]:
        return self._slots.page_table[row.slot, : row.page_count].tolist()

    def reserve(self, row: Row, stop: int, copies: Copies) -> None:
        """Give the row pages of its own for its tokens up to `stop`. After `OutOfPagesError` it may be called again.

        A partly filled page that other rows share is copied on write: the copy to make is added to `copies`.
        """
        current = row.computed // PAGE_SIZE
        if current < row.page_count:
            page = self._page(row, current)
            if self.pool.ref_counts[page] > 1:
                own = self.pool.allocate()
                self._slots.set_page(row.slot, current, own)
                self.pool.release(page)
                copies.pages.append(Copy(page, own))
        while row.page_count * PAGE_SIZE < stop:
            self._append_page(row, self.pool.allocate())
        row.reserved = row.page_count * PAGE_SIZE

    def reserve_prompt_snapshots(self, row: Row, stop: int) -> None:
        """Make room for the states to keep of a prompt's next chunk. Pages alone can be resumed from without any."""

    def reserve_answer_snapshots(self, rows: list[Row], drafts: dict[int, Draft]) -> None:
        """Do that for a step's running rows, some of which, by their indexes, bring drafts."""

    def commit(self, row: Row, stop: int) -> None:
        """Note that the row is computed up to `stop`, and put the pages that this filled in the prefix cache."""
        if self._prefix_caching:
            for index in range(row.computed // PAGE_SIZE, stop // PAGE_SIZE):
                self.pool.add_to_prefix_cache(self._page(row, index), prefix_key(row, index))
        row.computed = stop

    def commit_one_token(self, rows: list[Row]) -> None:
        """Do that for the next token of each row, which seldom fills a page."""
        for row in rows:
            stop = row.computed + 1
            if stop % PAGE_SIZE:
                row.computed = stop
            else:
                self.commit(row, stop)

    def next_prefix_keys(self, row: Row) -> set[bytes]:
        """Return the keys of what the row adds to the prefix cache next, and could as well take from another row."""
        key = self._key_to_match(row, row.computed // PAGE_SIZE + len(self._cached_keys(row)))
        return {key} if key else set()

    def match_prefix(self, row: Row) -> int:
        """Move the row past the pages that the prefix cache has, and return how many tokens that saved."""
        before = row.computed
        self._take_pages(row, self._cached_keys(row))
        return row.computed - before

    def fork(self, parent: Row) -> None:
        """Count the references of a new row that has copied the parent's page table."""
        parent.reserved = 0
        for page in self.pages(parent):
            self.pool.share(page)

    def trim(self, row: Row) -> None:
        """Release the pages that were reserved for tokens that the row did not keep."""
        self._truncate(row, pages_for(row.computed))

    def release(self, row: Row) -> None:
        self._truncate(row, 0)

    def _key_to_match(self, row: Row, index: int) -> bytes | None:
        """Return the key of one of the row's pages, or None if no cached page could stand in for it.

        The last token is always computed, because its logits are needed. So is a prompt whose logits are all needed.
        """
        holds_last_token = (index + 1) * PAGE_SIZE >= len(row)
        if not self._prefix_caching or holds_last_token or row.group.scores_prompt:
            return None
        return prefix_key(row, index)

    def _cached_keys(self, row: Row) -> list[bytes]:
        """Return the keys of the row's next pages, as far as the prefix cache has them."""
        first = row.computed // PAGE_SIZE
        keys: list[bytes] = []
        while (key := self._key_to_match(row, first + len(keys))) and key in self.pool.page_by_key:
            keys.append(key)
        return keys

    def _take_pages(self, row: Row, keys: list[bytes]) -> None:
        for key in keys:
            page = self.pool.page_by_key[key]
            self.pool.share(page)
            self._truncate(row, row.computed // PAGE_SIZE)  # a page that the row had begun is of no more use
            self._append_page(row, page)
            row.computed = row.page_count * PAGE_SIZE

    def _page(self, row: Row, index: int) -> int:
        return self._slots.page_table.item(row.slot, index)

    def _append_page(self, row: Row, page: int) -> None:
        self._slots.set_page(row.slot, row.page_count, page)
        row.page_count += 1

    def _truncate(self, row: Row, page_count: int) -> None:
        row.reserved = min(row.reserved, page_count * PAGE_SIZE)
        # Last page first: it will be evicted first, and is useless without those before it.
        while row.page_count > page_count:
            row.page_count -= 1
            self.pool.release(self._page(row, row.page_count))
