"""Counting cores, on the files of a made-up Linux host."""

import os
from argparse import Namespace
from functools import partial

import psutil
import pytest

from trifocal.cli import multi_host
from trifocal.runtime import processes
from trifocal_router.fairness import workers
from trifocal_router.options import Options
from trifocal_telemetry import cores
from trifocal_telemetry.cores import thread_variables, usable_cores

HOST_CORES = 32  # each has two hyperthreads: CPUs 0 and 32 are one core
OTHER_MOUNTS = "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n23 22 8:2 / /caf\udce9 rw - vfat  rw\n"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(f"{text}\n"))


def version_2(cgroup, settings, mounted="/"):
    mount = f"30 22 0:26 {mounted} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
    files = {"proc/self/cgroup": f"0::{cgroup}", "proc/self/mountinfo": OTHER_MOUNTS + mount}
    return files | {f"sys/fs/cgroup/{folder}/cpu.max": setting for folder, setting in settings.items()}


def version_1(cgroup, quotas, mounted="/"):
    """The host also mounts version 2 with no controller, as systemd's hybrid layout does."""
    mounts = [
        "31 22 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw",
        "32 22 0:28 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset",
        f"33 22 0:29 {mounted} /sys/fs/cgroup/cpu,cpuacct rw master:9 - cgroup cgroup rw,cpu,cpuacct",
    ]
    files = {
        "proc/self/cgroup": f"4:cpu,cpuacct:{cgroup}\n3:cpuset:/other\n0::/",
        "proc/self/mountinfo": OTHER_MOUNTS + "\n".join(mounts),
    }
    for folder, quota in quotas.items():
        files[f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_quota_us"] = quota
        files[f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_period_us"] = 100_000
    return files


def bind_to(monkeypatch, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cpus), raising=False)


@pytest.fixture
def host(tmp_path, monkeypatch):
    for cpu in range(2 * HOST_CORES):
        core = cpu % HOST_CORES
        write(tmp_path, {f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{core},{core + 32}"})
    bind_to(monkeypatch, range(2 * HOST_CORES))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: HOST_CORES)
    for module in cores, workers:
        monkeypatch.setattr(module, "usable_cores", partial(usable_cores, tmp_path))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return tmp_path


CGROUPS = {
    "no cgroups": ({}, 32),
    "no quota": (version_2("/", {".": "max 100000"}), 32),
    "a container": (version_2("/", {".": "400000 100000"}), 4),
    "another period": (version_2("/", {".": "150000 50000"}), 3),
    "a fraction": (version_2("/", {".": "290000 100000"}), 2),
    "under one": (version_2("/", {".": "25000 100000"}), 1),
    "more than the cores": (version_2("/", {".": "4800000 100000"}), 32),
    "a tighter parent": (version_2("/pod/a:b/c", {"pod": "300000 100000", "pod/a:b/c": "800000 100000"}), 3),
    "a tighter child": (version_2("/pod/app", {"pod": "800000 100000", "pod/app": "500000 100000"}), 5),
    "a neighbour's quota": (version_2("/pod/app", {"pod/other": "100000 100000"}), 32),
    "a neighbour's mount": (version_2("/pod/app", {".": "100000 100000"}, mounted="/pod/other"), 32),
    "an escaped name": (version_2(r"/a\x2db/app", {"app": "200000 100000"}, mounted=r"/a\134x2db"), 2),
    "version 1, no quota": (version_1("/", {".": -1}), 32),
    "version 1, nested": (version_1("/pod/app", {".": -1, "pod": 650_000, "pod/app": -1}), 6),
    "version 1, in Docker": (version_1("/docker/1f", {".": 200_000}, mounted="/docker/1f"), 2),
}


@pytest.mark.parametrize(("files", "expected"), CGROUPS.values(), ids=CGROUPS)
def test_the_tightest_quota_is_rounded_down(host, files, expected):
    write(host, files)
    assert usable_cores(host) == expected


@pytest.mark.parametrize(("cpus", "expected"), [([0, 1, 2], 3), ([0, 1, 32, 33], 2), (range(8), 4)])
def test_only_the_physical_cores_that_a_process_is_bound_to_count(host, monkeypatch, cpus, expected):
    write(host, version_2("/", {".": "400000 100000"}))
    bind_to(monkeypatch, cpus)
    assert usable_cores(host) == expected


def test_each_cpu_counts_where_the_topology_is_hidden(tmp_path, monkeypatch):
    bind_to(monkeypatch, range(6))
    assert usable_cores(tmp_path) == 6


def test_torch_chooses_for_one_shard_on_a_whole_machine(host):
    assert thread_variables(1) == {}
    assert thread_variables(2) == {"OMP_NUM_THREADS": "16"}


def test_local_shards_and_the_router_keep_to_the_quota(host, monkeypatch):
    write(host, version_2("/", {".": "450000 100000"}))
    assert [processes._environment(0, ranks)["OMP_NUM_THREADS"] for ranks in (1, 2, 8)] == ["4", "2", "1"]
    assert workers.Workers().media_workers == 2
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert processes._environment(0, 2)["OMP_NUM_THREADS"] == "7"


def test_a_shard_on_its_own_shares_the_quota_with_its_hosts_ranks(host, monkeypatch, qwen):
    write(host, version_2("/", {".": "600000 100000"}))
    monkeypatch.setenv("TRIFOCAL_SHARD_TOKEN", "secret")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("OMP_NUM_THREADS", "")  # so that it is restored
    threads = []
    monkeypatch.setattr(os, "execv", lambda program, command: threads.append(os.environ["OMP_NUM_THREADS"]))
    arguments = Namespace(hostname="127.0.0.1", port=5000, tls_cert=None, tls_key=None)
    multi_host.SHARD.run(Options(model_id=str(qwen), device="cpu"), arguments)
    assert threads == ["3"]
