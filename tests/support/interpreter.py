"""Runs a function under Triton's interpreter, which a process must choose before it imports Triton."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_interpreted(module, function, *arguments):
    """Call the function in a new process, with arguments that are literals, and raise if it does."""
    code = f"from {module} import {function}; {function}(*{arguments!r})"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, cwd=ROOT, check=True)
