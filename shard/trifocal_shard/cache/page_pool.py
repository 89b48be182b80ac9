"""The pages of the KV cache: their reference counts, the free list, and the prefix cache's index."""

from collections import OrderedDict

PAGE_SIZE = 32  # tokens


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class OutOfPagesError(Exception):
    pass


class PagePool:
    """Every page is in use, on the free list, or evictable.

    An evictable page is one that no row uses but that the prefix cache still knows by its key. It counts as free, and
    keeps its content until its memory is needed. The states of recurrent layers are kept in such a pool too.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.ref_counts = [0] * size
        self.free_list = list(reversed(range(size)))  # a stack, so that memory that was touched is used again first
        self.evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self.free_list) + len(self.evictable)

    def allocate(self) -> int:
        """Return a page with one reference. The prefix cache gives one up only when the free list is empty."""
        if not self.free_list:
            if not self.evictable:
                raise OutOfPagesError
            self._evict(next(iter(self.evictable)))
        page = self.free_list.pop()
        self.ref_counts[page] = 1
        return page

    def is_shared(self, page: int) -> bool:
        """Return whether anybody but one row, be it the prefix cache, relies on the content of a page in use."""
        return self.ref_counts[page] > 1 or page in self._key_by_page

    def share(self, page: int) -> None:
        """Add a reference to a page that is in use or evictable."""
        self.ref_counts[page] += 1
        self.evictable.pop(page, None)

    def release(self, page: int) -> None:
        self.ref_counts[page] -= 1
        if self.ref_counts[page] > 0:
            return
        if page in self._key_by_page:
            self.evictable[page] = None
        else:
            self.free_list.append(page)

    def add_to_prefix_cache(self, page: int, key: bytes) -> None:
        """Make a full page findable by its key, unless another page has the same content."""
        if key not in self.page_by_key:
            self.page_by_key[key] = page
            self._key_by_page[page] = key

    def refresh(self, key: bytes) -> None:
        """Count a key's page as just used, if the prefix cache still has it."""
        page = self.page_by_key.get(key)
        if page is not None and page in self.evictable:
            self.evictable.move_to_end(page)

    def discard(self, key: bytes) -> None:
        """Take a key's page out of the prefix cache ahead of its turn, if it is still there and no row uses it."""
        page = self.page_by_key.get(key)
        if page is not None and page in self.evictable:
            self._evict(page)

    def _evict(self, page: int) -> None:
        del self.evictable[page]
        del self.page_by_key[self._key_by_page.pop(page)]
        self.free_list.append(page)
