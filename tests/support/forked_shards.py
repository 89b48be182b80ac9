"""Shard processes that start in a moment: forked from one that has already imported torch and Numba.

They run the same `main` as any other. Tests that run the `trifocal` command start theirs in the usual way.
"""

import multiprocessing
import os
import sys

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.shard_imports"])


def _run(arguments, environment, lifeline):
    import torch

    from trifocal_shard.__main__ import main

    sys.argv, sys.stdin = arguments, lifeline
    os.environ.update(environment)
    torch.set_num_threads(int(environment.get("OMP_NUM_THREADS", torch.get_num_threads())))
    main()


class ForkedShard:
    """As much of `Popen` as the supervisor uses."""

    def __init__(self, command, environment):
        lifeline, self._stdin = _FORKS.Pipe(duplex=False)
        arguments = command[command.index("trifocal_shard") :]
        self._process = _FORKS.Process(target=_run, args=(arguments, environment, lifeline), daemon=True)
        self._process.start()
        self.pid, self.kill, self.communicate = self._process.pid, self._process.kill, self._process.join

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode
