"""Gives rows the states of recurrent layers beside their pages, and keeps snapshots of them for the prefix cache."""

from trifocal_kernels.operands import NO_STATE
from trifocal_shard.cache.kv_cache import Copies, Copy, KvCacheManager
from trifocal_shard.cache.page_pool import PAGE_SIZE, PagePool
from trifocal_shard.cache.prefix_keys import prefix_key
from trifocal_shard.speculation.draft import Draft
from trifocal_shard.state.row import Row
from trifocal_shard.state.slots import SlotTable

# A chat's next turn may drop the end of this one's prompt, such as the tokens that open a thought.
_UNSTABLE_PROMPT_TOKENS = 8
_LEAST_IMAGE_SNAPSHOTS = 4  # of one prompt


def row_states(states: int) -> int:
    """Return how many rows a cache of so many states admits. A quarter is left for snapshots."""
    return states - max(1, states // 4)


class HybridCacheManager(KvCacheManager):
    """Owns the rows' pages and the numbers of their states. A row's state stands for its `computed` tokens.

    A state cannot be wound back, so a row can resume only where a snapshot was kept: a copy of the state at the end of
    a page, under that page's key. Snapshots take the states that rows do not, and the least recently used goes first.
    As with pages, a row shares a state with its forks or with the prefix cache until it writes, and then copies it.
    """

    has_states = True

    def __init__(self, pool: PagePool, states: PagePool, slots: SlotTable, prefix_caching: bool) -> None:
        super().__init__(pool, slots, prefix_caching)
        self.states = states
        self._answer_snapshots: dict[bytes, None] = {}  # their keys, the oldest first

    def reserve(self, row: Row, stop: int, copies: Copies) -> None:
        if row.state == NO_STATE:
            row.state = self.states.allocate()
        elif self.states.is_shared(row.state):
            own = self.states.allocate()
            self.states.release(row.state)
            copies.states.append(Copy(row.state, own))
            row.state = own
        super().reserve(row, stop, copies)

    def reserve_prompt_snapshots(self, row: Row, stop: int) -> None:
        """Keep the state at the end of the last whole page before each place where another prompt may branch off."""
        if not self._prefix_caching:
            return
        # One prompt with many images must not push out everybody's snapshots.
        images = row.group.images[-max(_LEAST_IMAGE_SNAPSHOTS, self.states.size // 4) :]
        branches = [int(image.token_indexes[-1]) + 1 for image in images]
        branches += [len(row) - _UNSTABLE_PROMPT_TOKENS, len(row)]
        if row.branch_point > row.computed:
            branches.append(row.branch_point)
        for position in sorted({_whole_pages(branch) for branch in branches}):
            if not max(1, row.computed) <= position <= stop:
                continue
            key = _key_at(row, position)
            row.prompt_snapshots[key] = None
            self._answer_snapshots.pop(key, None)
            if position > row.computed and self.states.free and key not in self.states.page_by_key:
                row.snapshots[position] = self.states.allocate()

    def reserve_answer_snapshots(self, rows: list[Row], drafts: dict[int, Draft]) -> None:
        """Keep the state whenever a row fills a page, since where an answer ends is known only afterwards."""
        if not self._prefix_caching:
            return
        room = min(self._room_for_answers, self.states.free)
        for index, row in enumerate(rows):
            position = _whole_pages(row.computed + 1 + len(drafts.get(index, ())))
            if position > row.computed and room and not row.group.beam_width:
                row.snapshots[position] = self.states.allocate()
                room -= 1

    def commit(self, row: Row, stop: int) -> None:
        super().commit(row, stop)
        for position in sorted(row.snapshots):
            if position > stop:
                break
            key = _key_at(row, position)
            is_new_in_answer = key not in row.prompt_snapshots and key not in self.states.page_by_key
            snapshot = row.snapshots.pop(position)
            self.states.add_to_prefix_cache(snapshot, key)
            self.states.release(snapshot)
            if is_new_in_answer:
                self._move_answer_snapshot(row, key)
        if stop % PAGE_SIZE == 0:
            self._refresh_prompt_snapshots(row)

    def next_prefix_keys(self, row: Row) -> set[bytes]:
        """Count the snapshot at its branch point too."""
        keys = super().next_prefix_keys(row)
        if row.branch_point > row.computed:
            keys.add(_key_at(row, row.branch_point))
        return keys

    def match_prefix(self, row: Row) -> int:
        """Move the row to the last snapshot that has all its pages.

        Where cached pages go on beyond it, two prompts have branched, and the row will leave a snapshot for the third.
        """
        before = row.computed
        keys = self._cached_keys(row)
        if keys:
            row.branch_point = _whole_pages(row.computed) + len(keys) * PAGE_SIZE
        while keys and keys[-1] not in self.states.page_by_key:
            keys.pop()
        if keys:
            self._take_pages(row, keys)
            self._release_state(row)
            row.state = self.states.page_by_key[keys[-1]]
            self.states.share(row.state)
        return row.computed - before

    def fork(self, parent: Row) -> None:
        super().fork(parent)
        self.states.share(parent.state)

    def trim(self, row: Row) -> None:
        super().trim(row)
        self._release_snapshots(row)

    def release(self, row: Row) -> None:
        super().release(row)
        self._release_snapshots(row)
        self._release_state(row)
        self._refresh_prompt_snapshots(row)

    @property
    def _room_for_answers(self) -> int:
        """A chat's template seldom repeats an answer as it was written, so most of the room is left to prompts."""
        return max(1, self.states.free // 8)

    def _move_answer_snapshot(self, row: Row, key: bytes) -> None:
        self._discard_answer_snapshot(row.answer_snapshot)
        row.answer_snapshot = key
        self._answer_snapshots[key] = None
        while len(self._answer_snapshots) > self._room_for_answers:
            self._discard_answer_snapshot(next(iter(self._answer_snapshots)))

    def _discard_answer_snapshot(self, key: bytes) -> None:
        if key in self._answer_snapshots:
            del self._answer_snapshots[key]
            self.states.discard(key)

    def _refresh_prompt_snapshots(self, row: Row) -> None:
        """They are needed after the answer, however long that takes, so they do not age while it is written."""
        for key in row.prompt_snapshots:
            self.states.refresh(key)

    def _release_state(self, row: Row) -> None:
        if row.state != NO_STATE:
            self.states.release(row.state)
            row.state = NO_STATE

    def _release_snapshots(self, row: Row) -> None:
        """Release those that the row has not reached."""
        for snapshot in row.snapshots.values():
            self.states.release(snapshot)
        row.snapshots.clear()


def _whole_pages(tokens: int) -> int:
    """Round down to the end of a page."""
    return tokens // PAGE_SIZE * PAGE_SIZE


def _key_at(row: Row, position: int) -> bytes:
    return prefix_key(row, position // PAGE_SIZE - 1)
