"""How kernels are compiled, and where the compiled code is kept."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core import config
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from trifocal_kernels.cpu import target

# OpenMP is the pool that torch uses too. With two pools, each would spin on the cores that the other needs.
config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]


def _cache_folder() -> str:
    # Numba notices a change to a kernel's own file, but not to the files that it calls into.
    digest = hashlib.sha256(repr((target.NAME, target.FIXED_POINT, sorted(target.FEATURES))).encode())
    here = Path(__file__).parent
    for source in [*sorted(here.glob("*.py")), here.parent / "operands.py", here.parent / "delta_rule.py"]:
        digest.update(source.read_bytes())
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return str(Path(config.CACHE_DIR or home / "trifocal") / f"kernels-{digest.hexdigest()[:16]}")


_CACHE_FOLDER = _cache_folder()
ROUTINE_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def routine(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return numba.njit(**ROUTINE_OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls: it may use `prange`, releases the GIL, and is cached on disk."""
    only_prange = dict.fromkeys(["comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil"], False)
    parallel = only_prange if "prange" in function.__code__.co_names else False
    return _cached(function, nogil=True, parallel=parallel)


def handler(function: Callable[..., Any]) -> Any:
    """Compile a function that a kernel calls by its address. It is cached on disk apart from that kernel."""
    return _cached(function, no_cpython_wrapper=True, no_cfunc_wrapper=True)


class _CodeCache(FunctionCache):
    """Loads compiled code without first importing and setting up the whole compiler, as Numba's own cache does.

    That would take longer than loading all kernels. A compile still does it for itself.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)  # the allocator, which compiled code calls
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def _cached(function: Callable[..., Any], **options: Any) -> Any:
    dispatcher = numba.njit(error_model="numpy", **options)(function)
    users_cache_folder = config.CACHE_DIR
    config.CACHE_DIR = _CACHE_FOLDER
    try:
        dispatcher._cache = _CodeCache(function)
    finally:
        config.CACHE_DIR = users_cache_folder

    compile_unlocked = dispatcher.compile

    def compile_locked(signature: Any) -> Any:
        # Two processes that compile different dtypes at once would each save theirs under the same name.
        with FileLock(Path(dispatcher.stats.cache_path, f"{function.__module__}.{function.__name__}.lock")):
            return compile_unlocked(signature)

    dispatcher.compile = compile_locked
    return dispatcher
