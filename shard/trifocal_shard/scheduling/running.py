"""The running requests: every row in the shard, and where it is."""

from collections.abc import Callable

from trifocal_shard.cache.hybrid_cache import HybridCacheManager
from trifocal_shard.cache.kv_cache import KvCacheManager
from trifocal_shard.cache.page_pool import PagePool, pages_for
from trifocal_shard.state.batch import EMPTY_BATCH, VlmBatch
from trifocal_shard.state.group import RowGroup
from trifocal_shard.state.matcher import Matcher
from trifocal_shard.state.row import Row
from trifocal_shard.state.slots import SlotTable


class RunningRequests:
    """Makes and releases all rows, with their slots, pages and states.

    Between steps, a row is either `prefilling` or in one of the `batches`. A request is in
    `groups` for as long as it has a row.
    """

    def __init__(self, pages: int, prefix_caching: bool, states: int = 0) -> None:
        self.slots = SlotTable()
        self.states = PagePool(states)  # of recurrent layers
        self.kv_cache: KvCacheManager
        if states:
            self.kv_cache = HybridCacheManager(PagePool(pages), self.states, self.slots, prefix_caching)
        else:
            self.kv_cache = KvCacheManager(PagePool(pages), self.slots, prefix_caching)
        self.groups: dict[int, RowGroup] = {}  # by request id
        self.prefilling: list[Row] = []
        self.batches: dict[int, VlmBatch] = {}  # by batch id
        self.rows: dict[int, Row] = {}  # by slot

    def batch(self, batch_id: int) -> VlmBatch:
        return self.batches.get(batch_id, EMPTY_BATCH)

    def admit(self, group: RowGroup, matcher: Matcher | None = None) -> Row:
        """Queue the row that computes a new request's prompt."""
        row = Row(group, self.slots.allocate(group), matcher=matcher)
        self.groups[group.id] = group
        self.prefilling.append(row)
        self._register(row)
        return row

    def fork(self, parent: Row) -> Row:
        """Return a copy of a row, which shares its cache. The caller puts it in a batch or among the prefilling."""
        child = parent.copy_to(self.slots.fork(parent.slot))
        self.kv_cache.fork(parent)
        self._register(child)
        return child

    def release(self, row: Row) -> None:
        """Free a row's cache and slot. The caller takes it out of its batch."""
        self.kv_cache.release(row)
        self.slots.free(row.slot)
        del self.rows[row.slot]
        row.is_released = True
        row.group.row_count -= 1
        if row.group.row_count == 0:
            del self.groups[row.group.id]

    def drop(self, is_dropped: Callable[[Row], bool]) -> None:
        """Release some rows, wherever they are."""
        for row in list(self.rows.values()):
            if is_dropped(row):
                self.release(row)
        self.prefilling = [row for row in self.prefilling if not row.is_released]
        for batch_id, batch in self.batches.items():
            kept = [index for index, row in enumerate(batch.rows) if not row.is_released]
            self.batches[batch_id] = batch.filter(kept)

    def unpromised_pages(self) -> int:
        """Return the free pages less those that the rows are about to take. The result may be negative."""
        for_running = sum(len(batch) for batch in self.batches.values())
        return self.kv_cache.pool.free - self.pages_for_prefilling() - for_running

    def pages_for_prefilling(self) -> int:
        """Return the pages that the prefilling rows take until each has a token more."""
        return sum(pages_for(len(row) + 1) - row.page_count for row in self.prefilling)

    def _register(self, row: Row) -> None:
        self.rows[row.slot] = row
        row.group.row_count += 1
