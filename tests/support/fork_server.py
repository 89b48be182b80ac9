"""A process that imports the router, the shard, torch and Numba once, and then forks to run each command it is sent.

Those imports are most of a start. `forks.py` starts this process, and `fork_client.py` sends it the commands. Nothing
here may start a thread before the fork, since a child would inherit its locks but not the thread.
"""

import gc
import importlib
import json
import os
import runpy
import select
import shutil
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

PRELOADED = [
    "trifocal.runtime.processes",
    "trifocal_shard.startup.serving",
    "trifocal_kernels.cpu.backend",
    "trifocal_models.families.qwen3_5.model",  # and with it the families that most twins have
    "trifocal_models.families.qwen3_5.processor",
    "torch.distributed",
    "numpy.ma",  # which Numba imports when it first sees an array
]
PRELOADED_IF_INSTALLED = ["trifocal.cli.main", "trifocal.cli.commands"]  # the GPU check runs without an HTTP server


def preload():
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    with suppress(ModuleNotFoundError):
        for name in PRELOADED_IF_INSTALLED:
            importlib.import_module(name)
    gc.freeze()  # or each child's collector would walk, and so copy, all that it inherits
    gc.enable()


class CompiledKernels:
    """Loads the CPU kernels that are in Numba's cache, which would take each shard half a second. None of them runs.

    On a new machine the cache is empty at first, and the tests' shards fill it, so this looks again before each fork.
    """

    def __init__(self):
        from numba.core.caching import FunctionCache
        from numba.core.dispatcher import Dispatcher
        from numba.core.registry import cpu_target

        cpu_target.target_context.refresh()
        modules = [module for name, module in sys.modules.items() if name.startswith("trifocal_kernels.cpu.")]
        functions = {value for module in modules for value in vars(module).values() if isinstance(value, Dispatcher)}
        self._functions = [function for function in functions if isinstance(function._cache, FunctionCache)]
        self._seen_files = set()

    def load_new(self):
        folders = {Path(function.stats.cache_path) for function in self._functions}
        files = {file.name for folder in folders for file in folder.glob("*.nbc")}
        new_files = files - self._seen_files
        if not new_files:
            return
        self._seen_files = files
        for function in self._functions:
            for (signature, *_), file in function._cache._cache_file._load_index().items():
                if file in new_files:
                    # Without our lock, which a shard may hold for as long as it compiles another signature.
                    type(function).compile(function, signature)
        gc.freeze()


def fork_for_each_client(listener):
    """Return a client's connection, in a new child. The server itself exits when its standard input closes."""
    kernels = CompiledKernels()
    kernels.load_new()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that its children leave no zombies
    while True:
        readable, _, _ = select.select([listener, sys.stdin], [], [])
        if sys.stdin in readable:
            shutil.rmtree(os.path.dirname(listener.getsockname()))
            os._exit(0)
        connection, _ = listener.accept()
        kernels.load_new()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()


def watch_and_exit(pid, connection):
    """Tell the client the command's process id and then its exit status. Kill the command if the client dies first."""

    def kill_with_client():
        with suppress(OSError):
            connection.recv(1)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_with_client, daemon=True).start()
    with suppress(OSError):
        connection.sendall(b"%d\n" % pid)
        _, status = os.waitpid(pid, 0)
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))
    os._exit(0)


def run_as_python_would(command, environment, folder):
    """Run `python -m MODULE ...` or `python -c SOURCE ...`, with its shards forked too."""
    import torch

    from tests.support.forked_shards import ForkedShard
    from trifocal.runtime import processes

    processes.spawn_shard = ForkedShard
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if "OMP_NUM_THREADS" in environment:
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))

    sys.orig_argv = command
    new_paths = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path and path not in sys.path]
    sys.path[:0] = new_paths
    for path in new_paths:
        customization = os.path.join(path, "sitecustomize.py")
        if os.path.exists(customization):
            runpy.run_path(customization)

    mode, target, *arguments = [word for word in command[1:] if word != "-P"]
    sys.argv = [mode, *arguments]
    if mode == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        exec(target, {"__name__": "__main__"})


def main():
    listener = socket.socket(fileno=int(sys.argv[1]))
    preload()
    connection = fork_for_each_client(listener)

    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb") as lines:
        request = json.loads(lines.readline())
    pid = os.fork()
    if pid:
        for stream in streams:
            os.close(stream)
        watch_and_exit(pid, connection)

    connection.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    run_as_python_would(**request)


if __name__ == "__main__":
    main()
