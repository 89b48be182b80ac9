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
    keeps its content until its memory is needed.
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
        if self.free_list:
            page = self.free_list.pop()
        elif self.evictable:
            page, _ = self.evictable.popitem(last=False)
            key = self._key_by_page.pop(page)
            del self.page_by_key[key]
        else:
            raise OutOfPagesError
        self.ref_counts[page] = 1
        return page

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
