"""Shard processes that start in a moment, for an engine in a test's own process."""

import subprocess

from tests.support.forks import ForkedProcess


class ForkedShard(ForkedProcess):
    """Takes the place of the function with which the supervisor starts a shard."""

    def __init__(self, command, environment):
        super().__init__(command, env=environment, stdin=subprocess.PIPE, start_new_session=True)
