"""The keys by which the prefix cache knows a page's content."""

import hashlib

from trifocal_shard.cache.page_pool import PAGE_SIZE
from trifocal_shard.state.group import RowGroup
from trifocal_shard.state.row import Row


def prefix_key(row: Row, page_index: int) -> bytes:
    """Return a digest of all the row's tokens and images up to the end of one of its full pages.

    The keys form a chain from the request's adapter and salt, which the row remembers. Every image has the same
    placeholder tokens, so its own digest enters the chain in the page where it starts.
    """
    keys = row.prefix_keys
    while len(keys) <= page_index:
        start = len(keys) * PAGE_SIZE
        stop = start + PAGE_SIZE
        digest = hashlib.sha256(keys[-1] if keys else _root(row.group))
        digest.update(row.token_ids(start, stop).tobytes())
        for image in row.group.images:
            first_token = image.token_indexes[0]
            if start <= first_token < stop:
                digest.update(image.digest + first_token.tobytes())
        keys.append(digest.digest())
    return keys[page_index]


def _root(group: RowGroup) -> bytes:
    """The adapter has a fixed width, so no salt can stand for one."""
    return hashlib.sha256(group.adapter.to_bytes(4, "little", signed=True) + group.cache_salt).digest()
