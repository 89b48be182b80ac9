"""Keeps a long-lived process's resident memory level under glibc's malloc. With other C libraries it does nothing.

Cached embeddings and other lasting blocks end up scattered between large temporary ones. By itself glibc returns only
the top of a heap to the system, so the holes between them stay resident, and add up.
"""

import ctypes
import gc
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_TRIM_INTERVAL_SECONDS = 10
_THREAD_CACHE_TUNABLE = "glibc.malloc.tcache_count"
_AT_SECURE = 23  # from elf.h

# The parameters of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_SETTINGS = {
    # Between two trims, each step reuses the pages of the one before, instead of faulting new ones in.
    _M_MMAP_THRESHOLD: 32 << 20,  # the most that every glibc accepts
    _M_TRIM_THRESHOLD: 256 << 20,
}

_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "gnu_get_libc_version")


def without_thread_cache(environment: Mapping[str, str]) -> dict[str, str]:
    """Return a new process's variables with malloc's thread cache off, unless they already set its size.

    Torch aligns each tensor, and malloc frees the few bytes that it cuts off either end. In the thread cache they do
    not merge with their neighbours, and small lasting objects take them, so free space is cut into ever more pieces.
    Only a variable that glibc reads at a process's start turns that cache off.
    """
    tunables = environment.get("GLIBC_TUNABLES", "")
    if not _IS_GLIBC or _THREAD_CACHE_TUNABLE in tunables:
        return dict(environment)
    return {**environment, "GLIBC_TUNABLES": f"{tunables}:{_THREAD_CACHE_TUNABLE}=0".removeprefix(":")}


def restart_without_thread_cache() -> None:
    """Run this process's command again in its place, unless it was started `without_thread_cache`."""
    environment = without_thread_cache(os.environ)
    if environment == dict(os.environ):
        return
    if _libc.getauxval(ctypes.c_ulong(_AT_SECURE)):
        return  # glibc drops the setting for an interpreter with capabilities, which would restart for ever
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


@contextmanager
def lasting_objects() -> Iterator[None]:
    """Keep Python's collector away from what the block makes, such as modules: it would walk them again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def use_one_arena() -> None:
    """Have all threads share one heap, so that what a burst of work frees on one thread is of use on the others.

    Without the thread cache they would take its lock for every small block, so this is not for a shard.
    """
    if _IS_GLIBC:
        _libc.mallopt(_M_ARENA_MAX, 1)


def keep_heap_level(interval_seconds: float = _TRIM_INTERVAL_SECONDS) -> None:
    """Tune malloc, and trim the heap at intervals from now on. Call it once, before the process starts threads."""
    if not _IS_GLIBC:
        return
    for parameter, value in _SETTINGS.items():
        _libc.mallopt(parameter, value)
    threading.Thread(target=_trim_forever, args=[interval_seconds], name="heap", daemon=True).start()


def trim_heap() -> None:
    """Return the heap's free pages to the system, wherever they lie. It does not hold the GIL meanwhile."""
    if _IS_GLIBC:
        _libc.malloc_trim(ctypes.c_size_t(0))


def _trim_forever(interval_seconds: float) -> None:
    """Trim by the clock, since a busy server is never idle, and an idle one may hold what its last burst freed."""
    while True:
        time.sleep(interval_seconds)
        trim_heap()
