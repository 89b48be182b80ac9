"""`make gpu-test`: each test of this folder in a process of its own, with its result printed as it comes."""

import argparse
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from tests.support.forks import fork_server_address
from tests.support.isolation import MINUTES, run_isolated

FOLDER = Path(__file__).parent
# An image's other plugins would only slow each start, or break it.
PYTEST = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "asyncio", "-p", "no:cacheprovider", "-q"]
SHOWN_LINES = 60  # from the end of a failed test's output


def collect(pytest_flags):
    """Return the ids of the tests, and whether every file could be imported."""
    command = [*PYTEST, str(FOLDER), "--collect-only", *pytest_flags]
    collection = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if collection.returncode:
        print(collection.stdout, flush=True)
    ids = [line for line in collection.stdout.splitlines() if line.startswith("tests/") and "::" in line]
    return ids, collection.returncode == 0


def verdict_of(result):
    if result.failure:
        return "failed"
    return "skipped" if "\n1 skipped" in result.output else "passed"


def describe(result):
    cause = f": {result.failure}" if result.failure else ""
    return f"{verdict_of(result).upper():<8}{result.name.partition('::')[2]} ({result.seconds:.0f} s){cause}"


def main():
    began = time.monotonic()
    parser = argparse.ArgumentParser(
        prog="python -m tests.gpu", description=__doc__, epilog="Other flags, such as -k, choose among the tests."
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--minutes", type=float, help=f"for all the tests together; default: {MINUTES}")
    parser.add_argument("--jobs", type=int, default=min(4, os.cpu_count()), help="tests at once; default: up to 4")
    arguments, pytest_flags = parser.parse_known_args()

    # The tests share the cores, so no thread may spin while it waits.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if arguments.device == "cpu":
        fork_server_address()  # now, so that the tests share one
    ids, is_complete = collect(pytest_flags)
    flags = [f"--device={arguments.device}", "--capture=no", "--tb=short", "--disable-warnings"]
    commands = {test: [*PYTEST, test, *flags] for test in ids}
    seconds = 60 * (arguments.minutes or MINUTES[arguments.device]) - (time.monotonic() - began)

    results = []
    for result in run_isolated(commands, seconds, arguments.jobs):
        results.append(result)
        print(describe(result), flush=True)
        if result.failure:
            print(*(f"    {line}" for line in result.output.splitlines()[-SHOWN_LINES:]), sep="\n", flush=True)

    counts = Counter(map(verdict_of, results))
    if counts["failed"]:
        print("\nAll results again:", *map(describe, results), sep="\n")
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    if not is_complete:
        sys.exit("pytest could not collect the tests, or not all of them; its message is at the top.")
    sys.exit(1 if counts["failed"] else 0)


if __name__ == "__main__":
    main()
