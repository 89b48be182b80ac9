"""The heap's holes go back to the system. It runs in a new interpreter, since malloc's settings are the process's."""

import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other C libraries are left alone")

SCRIPT = """
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from trifocal_telemetry.heap import keep_heap_level


def resident_mib():
    return psutil.Process().memory_info().rss >> 20


def leave_holes():
    blocks = [b"x" * (64 << 10) for _ in range(2048)]
    assert resident_mib() > before + 100
    return blocks[15::16]


keep_heap_level(interval_seconds=0.01)
before = resident_mib()
with ThreadPoolExecutor(1) as thread:
    kept = thread.submit(leave_holes).result()
for _ in range(2000):
    if resident_mib() < before + 32:
        break
    time.sleep(0.01)
print(resident_mib() - before)
"""


def test_the_holes_between_lasting_blocks_do_not_stay_resident():
    growth_mib = subprocess.check_output([sys.executable, "-c", SCRIPT])
    assert int(growth_mib) < 32


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", "glibc.malloc.tcache_count=0"),
        ("glibc.malloc.perturb=0", "glibc.malloc.perturb=0:glibc.malloc.tcache_count=0"),
        ("glibc.malloc.tcache_count=7", "glibc.malloc.tcache_count=7"),
    ],
)
def test_the_restart_keeps_the_users_tunables(given, expected):
    lines = [
        "import os",
        "from trifocal_telemetry.heap import restart_without_thread_cache",
        "restart_without_thread_cache()",
        "print(os.environ['GLIBC_TUNABLES'])",
    ]
    command = [sys.executable, "-c", "\n".join(lines)]
    printed = subprocess.check_output(command, env=os.environ | {"GLIBC_TUNABLES": given}, text=True)
    assert printed.strip() == expected
