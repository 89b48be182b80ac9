"""Shard processes: how many there can be, and how they are started, watched and ended."""

import asyncio
import ctypes
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trifocal_router.errors import UnavailableError
from trifocal_telemetry.cores import thread_variables
from trifocal_telemetry.heap import without_thread_cache

if TYPE_CHECKING:  # the standby starts before these slow imports
    from trifocal_router.model_files import Checkpoint
    from trifocal_router.options import Options

logger = logging.getLogger(__name__)

_SHARD_PROGRAM = [sys.executable, "-P", "-m", "trifocal_shard"]
_POLL_SECONDS = 0.25
_KILLED_POLL_SECONDS = 0.01


def count_gpus(is_required: bool = False) -> int:
    """Return how many GPUs torch can use. If it can use none of those that there are, say why.

    Only torch knows whether its build can use the driver. This process must not import it, so a child is asked.
    """
    if not is_required and not _has_nvidia_driver():
        return 0
    result = subprocess.run([sys.executable, "-P", "-m", "trifocal_shard.startup.gpus"], capture_output=True, text=True)
    if result.returncode == 0:
        count, problem = json.loads(result.stdout.splitlines()[-1])
    else:
        _, _, last_line = result.stderr.strip().rpartition("\n")
        count = 0
        problem = f"torch fails as it looks for GPUs: {last_line or _describe_exit(result.returncode)}"
    if count == 0 and is_required:
        raise UnavailableError(f"--device cuda needs a GPU, but {problem}")
    if count == 0:
        logger.warning("Running on the CPU, because %s", problem)
    return count


def _has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def shard_command(options: "Options", checkpoint: "Checkpoint", address: str) -> list[str]:
    """Return the command line of a shard. Its rank comes in variables, and its other settings in the `Warmup` call."""
    command = [*_SHARD_PROGRAM, str(checkpoint.folder)]
    command += [
        f"--listen={address}",
        f"--device={options.device}",
        f"--dtype={options.dtype}",
        f"--log-level={logger.getEffectiveLevel()}",
    ]
    if options.otlp_endpoint:
        command.append(f"--otlp-endpoint={options.otlp_endpoint}")
    if options.otlp_service_name:
        command.append(f"--otlp-service-name={options.otlp_service_name}")
    if options.json_output:
        command.append("--json-output")
    if checkpoint.adapter:
        command.append(f"--adapter={checkpoint.adapter}")
    if checkpoint.lora_modules:
        command.append(f"--lora-modules={json.dumps(checkpoint.lora_modules, default=str)}")
    return command


class _Standby:
    """A lone shard that was started before its flags were known. It imports its libraries, and waits for them."""

    def __init__(self) -> None:
        self.scratch = _new_scratch()
        likely_device = "cuda" if _has_nvidia_driver() else "cpu"
        flags = [f"--standby={likely_device}", f"--listen={_address(self.scratch, 0)}", f"--scratch={self.scratch}"]
        self._process = spawn_shard([*_SHARD_PROGRAM, *flags], _environment(rank=0, world_size=1))

    def run(self, command: list[str]) -> subprocess.Popen:
        """Have it go on as if this command had started it."""
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `watch_process` will say how it ended
            self._process.stdin.write(json.dumps(command[len(_SHARD_PROGRAM) :]).encode() + b"\n")
            self._process.stdin.flush()
        return self._process

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()
        shutil.rmtree(self.scratch, ignore_errors=True)


_standbys: list[_Standby] = []  # one or none


@contextmanager
def standby_shard() -> Iterator[None]:
    """Start a shard now, for the block's first `local_shards`, so that its imports run beside this process's."""
    with suppress(OSError):  # `local_shards` will meet it too, and by then it can be reported in one line
        _standbys.append(_Standby())
    try:
        yield
    finally:
        _dismiss_standby()


def _dismiss_standby() -> None:
    if _standbys:
        _standbys.pop().dismiss()


@asynccontextmanager
async def local_shards(options: "Options", checkpoint: "Checkpoint") -> AsyncIterator[dict[str, subprocess.Popen]]:
    """Start a process for each rank, yield them by their addresses, and kill them at the end.

    A shard exits when its standard input closes, so it cannot outlive this process.
    """
    world_size = options.num_shard or 1
    if world_size > 1:
        _dismiss_standby()  # whose libraries have read the variables of a lone shard
    standby = _standbys.pop() if _standbys else None
    scratch = standby.scratch if standby else _new_scratch()
    processes = {}
    try:
        for rank in range(world_size):
            address = _address(scratch, rank)
            command = [*shard_command(options, checkpoint, address), f"--scratch={scratch}"]
            if standby:
                processes[address] = standby.run(command)
            else:
                processes[address] = spawn_shard(command, _environment(rank, world_size))
        yield processes
    finally:
        for rank, process in enumerate(processes.values()):
            if process.poll():
                logger.warning("Rank %d %s", rank, _describe_exit(process.returncode))
            process.kill()
        shutil.rmtree(scratch, ignore_errors=True)
        for process in processes.values():  # a GPU's memory is free only when the process is gone
            await _wait_for_exit(process, _KILLED_POLL_SECONDS)
            process.communicate()  # which closes its pipe


async def watch_process(process: subprocess.Popen) -> None:
    """Raise when a shard's process ends, which may be before it has opened its socket."""
    await _wait_for_exit(process, _POLL_SECONDS)
    raise UnavailableError(f"the shard {_describe_exit(process.returncode)}")


def spawn_shard(command: list[str], environment: dict[str, str]) -> subprocess.Popen:
    """Start a shard in a session of its own, so that Ctrl-C reaches only this process, which then ends all in order."""
    environment = without_thread_cache(environment)  # or it would restart itself for that
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True)


def _new_scratch() -> Path:
    return Path(tempfile.mkdtemp(prefix="trifocal-"))


def _address(scratch: Path, rank: int) -> str:
    return f"unix:{scratch}/rank-{rank}"


async def _wait_for_exit(process: subprocess.Popen, poll_seconds: float) -> None:
    """Wait without a thread: an `LLM` may be closed as the interpreter exits, when no thread can be given work."""
    while process.poll() is None:  # noqa: ASYNC110 (a child of Popen has no event to wait for)
        await asyncio.sleep(poll_seconds)


def _environment(rank: int, world_size: int) -> dict[str, str]:
    """Return this process's variables, with those that torchrun would set for a rank."""
    environment = os.environ | thread_variables(world_size)
    if world_size > 1:
        loopback = "lo" if sys.platform == "linux" else "lo0"
        environment.setdefault("GLOO_SOCKET_IFNAME", loopback)
        environment.setdefault("NCCL_SOCKET_IFNAME", loopback)
    environment["RANK"] = environment["LOCAL_RANK"] = str(rank)
    environment["WORLD_SIZE"] = environment["LOCAL_WORLD_SIZE"] = str(world_size)
    return environment


def _describe_exit(returncode: int) -> str:
    return f"was killed by signal {-returncode}" if returncode < 0 else f"exited with status {returncode}"
