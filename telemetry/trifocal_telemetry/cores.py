"""How many cores a process may keep busy. Every pool of threads is sized from this.

A container with a CPU quota still sees all of its host's cores. The model's threads spin while they wait, so more of
them than the quota pays for would use it up early in each period, and the kernel would then stop the whole server.
"""

import math
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

THREADS_VARIABLE = "OMP_NUM_THREADS"


@cache
def usable_cores(root: Path = Path("/")) -> int:
    """Return the physical cores that this process may run on, or the whole CPUs in its quota if those are fewer.

    `root` is the folder that holds `proc` and `sys`.
    """
    quotas = map(_quota, _cgroup_folders(root))
    return max(1, math.floor(min([_allowed_cores(root), *quotas])))


def thread_variables(processes: int = 1) -> dict[str, str]:
    """Return what to add to the environment of each of so many processes, so that they share the usable cores.

    A count that the user has set stays. So does torch's own on a whole machine, which leaves out a Mac's slow cores.
    """
    threads = max(1, usable_cores() // processes)
    if os.environ.get(THREADS_VARIABLE) or threads == psutil.cpu_count(logical=False):
        return {}
    return {THREADS_VARIABLE: str(threads)}


def _allowed_cores(root: Path) -> int:
    """Count the physical cores among the CPUs that this process is bound to. A core's hyperthreads count as one."""
    if not hasattr(os, "sched_getaffinity"):  # which macOS lacks
        return psutil.cpu_count(logical=False) or 1
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings or cpu)
    return len(cores)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of those above it, whose quotas bind it too."""
    cgroups = _own_cgroups(root)
    for line in _read(root / "proc/self/mountinfo").split("\n"):
        match line.split(" "):
            case [_, _, _, mounted, mount_point, *_, "-", "cgroup2", _, _]:
                cgroup = cgroups.get("")
            case [_, _, _, mounted, mount_point, *_, "-", "cgroup", _, options] if "cpu" in options.split(","):
                cgroup = cgroups.get("cpu")
            case _:
                continue
        top = _unescape(mounted)  # in a container, the mount may begin at its own cgroup
        if cgroup and cgroup.is_relative_to(top):
            below_top = cgroup.relative_to(top)
            for level in below_top, *below_top.parents:
                yield root / _unescape(mount_point).lstrip("/") / level


def _own_cgroups(root: Path) -> dict[str, PurePosixPath]:
    """Return this process's cgroups by the name of their controller, which is empty in version 2."""
    cgroups = {}
    for controllers, path in re.findall(r"^\d+:([^:]*):(.*)", _read(root / "proc/self/cgroup"), re.MULTILINE):
        for controller in controllers.split(","):
            cgroups[controller] = PurePosixPath(path)
    return cgroups


def _quota(folder: Path) -> float:
    """Return a cgroup's quota in CPUs. For none, version 2 writes `max`, and version 1 writes -1."""
    setting = _read(folder / "cpu.max") or f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
    numbers = re.fullmatch(r"(?P<quota>\d+) (?P<period>[1-9]\d*)", setting)
    return int(numbers["quota"]) / int(numbers["period"]) if numbers else math.inf


def _unescape(path: str) -> str:
    """Return a path from mountinfo, which writes white space and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)


def _read(file: Path) -> str:
    """Return a file's text, or an empty string if this system lacks or hides it."""
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except OSError:
        return ""
