"""The GPU check's runner: one failure hides no other result."""

import sys

import psutil

from tests.support.isolation import run_isolated
from tests.support.servers import has_ended

HANG_WITH_A_CHILD = """
import subprocess, time
print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
time.sleep(600)
"""


def test_a_crash_and_a_hang_leave_the_next_check_its_turn():
    sources = {"crash": "import os; os.kill(os.getpid(), 9)", "hang": HANG_WITH_A_CHILD, "fail": "1 / 0", "pass": ""}
    commands = {name: [sys.executable, "-S", "-c", source] for name, source in sources.items()}
    crashed, hung, failed, passed = run_isolated(commands, seconds=6)

    assert crashed.failure == "killed by SIGKILL"
    assert failed.failure == "exit status 1" and "ZeroDivisionError" in failed.output
    assert passed.failure == ""
    assert hung.failure.startswith("stopped after") and "line 4 in <module>" in hung.output
    child = int(hung.output.split()[0])
    assert not psutil.pid_exists(child) or has_ended(psutil.Process(child))
