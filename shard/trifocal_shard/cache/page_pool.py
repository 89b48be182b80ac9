"""Who holds which page of the KV cache, and which pages can be found again by their content."""

from collections import OrderedDict

from trifocal_shard.rows import Row

PAGE_SIZE = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class OutOfPagesError(Exception):
    pass


class PagePool:
    """A page that no row holds is free. If it is full, it keeps its content until its memory is needed."""

    def __init__(self, size: int, prefix_caching: bool) -> None:
        self.size = size
        self.prefix_caching = prefix_caching
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))  # a stack, so that memory that was touched is used again first
        self._reusable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._reusable)

    def reserve(self, row: Row, stop: int, copies: list[tuple[int, int]]) -> None:
        """Give the row pages of its own for its tokens up to `stop`. It may be called again after running out.

        A partly filled page that other rows share is replaced, and (from, to) is added to `copies`.
        """
        current = row.computed // PAGE_SIZE
        if current < len(row.pages) and self._holders[shared := row.pages[current]] > 1:
            row.pages[current] = self._take()
            self._let_go(shared)
            copies.append((shared, row.pages[current]))
        while len(row.pages) * PAGE_SIZE < stop:
            row.pages.append(self._take())

    def advance(self, row: Row, stop: int) -> None:
        """Note that the row is computed up to `stop`, and offer the pages that this filled to other rows."""
        filled, row.computed = range(row.computed // PAGE_SIZE, stop // PAGE_SIZE), stop
        for index in filled if self.prefix_caching else ():
            key = row.page_key(index, PAGE_SIZE)
            if key not in self._page_by_key:
                self._page_by_key[key], self._key_by_page[row.pages[index]] = row.pages[index], key

    def next_key(self, row: Row) -> bytes | None:
        """The key of the page that the row fills next, if a cached one could stand in for it.

        The last token is always computed, because its logits are needed. So is a prompt whose logits are all needed.
        """
        index = row.computed // PAGE_SIZE
        if self.prefix_caching and row.request.prompt_logprobs is None and (index + 1) * PAGE_SIZE < len(row):
            return row.page_key(index, PAGE_SIZE)
        return None

    def skip_cached(self, row: Row) -> int:
        """Move the row past the pages that are cached, and return how many tokens that saved."""
        before = row.computed
        while (key := self.next_key(row)) is not None and (page := self._page_by_key.get(key)) is not None:
            index = row.computed // PAGE_SIZE
            self._holders[page] += 1
            self._reusable.pop(page, None)
            for begun in row.pages[index:]:
                self._let_go(begun)
            row.pages[index:] = [page]
            row.computed = (index + 1) * PAGE_SIZE
        return row.computed - before

    def fork(self, row: Row) -> Row:
        for page in row.pages:
            self._holders[page] += 1
        child = row.copy()
        row.request.rows.append(child)
        return child

    def release(self, row: Row) -> None:
        # Last page first: it will be evicted first, and is useless without those before it.
        while row.pages:
            self._let_go(row.pages.pop())
        row.request.rows.remove(row)

    def _take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self._reusable:
            page, _ = self._reusable.popitem(last=False)
            del self._page_by_key[self._key_by_page.pop(page)]
        else:
            raise OutOfPagesError
        self._holders[page] = 1
        return page

    def _let_go(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page] > 0:
            return
        if page in self._key_by_page:
            self._reusable[page] = None
        else:
            self._blank.append(page)
