"""Shard processes: how many there should be, and how they are started and ended."""

import asyncio
import ctypes
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import psutil

from trifocal_router.errors import UnavailableError
from trifocal_router.model_files import Checkpoint
from trifocal_router.options import Options, flag

logger = logging.getLogger(__name__)


def count_gpus() -> int:
    """Only torch knows whether its build can use the driver, and this process must not import it."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    probe = "import torch; print(torch.cuda.device_count() * torch.cuda.is_available())"
    result = subprocess.run([sys.executable, "-P", "-c", probe], capture_output=True, text=True)
    gpus = int(result.stdout.split()[-1]) if result.returncode == 0 else 0
    if not gpus:
        cause = result.stderr.strip().rpartition("\n")[2] or "it may be a build for CPUs"
        logger.warning("There is an NVIDIA driver, but torch finds no GPU: %s", cause)
    return gpus


def shard_command(options: Options, checkpoint: Checkpoint, address: str) -> list[str]:
    command = [sys.executable, "-P", "-m", "trifocal_shard", str(checkpoint.folder), f"--listen={address}"]
    command += [f"--device={options.device}", f"--dtype={options.dtype}", f"--log-level={logger.getEffectiveLevel()}"]
    given = {name: getattr(options, name) for name in ("otlp_endpoint", "otlp_service_name", "json_output")}
    given["adapter"] = checkpoint.adapter
    return command + [
        flag(name) if value is True else f"{flag(name)}={value}" for name, value in given.items() if value
    ]


@asynccontextmanager
async def local_shards(options: Options, checkpoint: Checkpoint) -> AsyncIterator[dict[str, subprocess.Popen]]:
    """By address. A shard exits when its standard input closes, so it cannot outlive this process."""
    count, processes = options.num_shard or 1, {}
    scratch = Path(tempfile.mkdtemp(prefix="trifocal-"))
    try:
        for rank in range(count):
            address = f"unix:{scratch}/rank-{rank}"
            command = [*shard_command(options, checkpoint, address), f"--scratch={scratch}"]
            processes[address] = _spawn(command, _environment(rank, count))
        yield processes
    finally:
        for rank, process in enumerate(processes.values()):
            if process.poll():
                logger.warning("Rank %d %s", rank, _fate(process.returncode))
            process.kill()
        shutil.rmtree(scratch, ignore_errors=True)
        for process in processes.values():  # a GPU's memory is free only when the process is gone
            await asyncio.to_thread(process.communicate)


def _spawn(command: list[str], environment: dict[str, str]) -> subprocess.Popen:
    """In a session of its own, so that Ctrl-C reaches only this process, which then ends all in order."""
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True)


def _environment(rank: int, count: int) -> dict[str, str]:
    defaults = {}
    if count > 1:
        cores = min(
            psutil.cpu_count(logical=False) or 1, len(getattr(psutil.Process(), "cpu_affinity", list)()) or sys.maxsize
        )
        loopback = "lo" if sys.platform == "linux" else "lo0"
        defaults = {
            "OMP_NUM_THREADS": str(max(1, cores // count)),
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
        }
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    return defaults | dict(os.environ) | {name: str(value) for name, value in place.items()}


async def watch(process: subprocess.Popen) -> None:
    """Raises when the process ends, which may be before it has opened its socket."""
    while (code := process.poll()) is None:  # noqa: ASYNC110 (a child of Popen has no event to wait for)
        await asyncio.sleep(0.25)
    raise UnavailableError(f"the shard {_fate(code)}")


def _fate(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
