"""`make gpu-bench`: the speed of a random model of Qwen2-VL-2B's size, beside transformers and the device's limits.

Each part runs in a process of its own and prints its figures as it takes them, so one that fails hides no other.
"""

import argparse
import sys
import tempfile

from tests.support.forks import fork_server_address
from tests.support.isolation import MINUTES, run_isolated

SETUP = ["limits", "model"]  # which leave in a folder what the other parts read
PARTS = ["decode", "prefill", "photo", "eager", "sampling", "transformers"]  # the most telling first


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; all by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda", help="cpu runs at a toy size")
    parser.add_argument("--minutes", type=float, help=f"for all the parts together; default: {MINUTES}")
    arguments = parser.parse_args()
    for name in arguments.parts:
        if name not in PARTS:
            parser.error(f"there is no part named {name}")

    if arguments.device == "cpu":
        fork_server_address()  # now, so that the parts share one
    seconds = 60 * (arguments.minutes or MINUTES[arguments.device])
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            name: [sys.executable, "-m", "bench.gpu_parts", name, arguments.device, folder]
            for name in SETUP + (arguments.parts or PARTS)
        }
        for result in run_isolated(commands, seconds, capture=False):
            if result.failure:
                print(f"FAILED  {result.name}: {result.failure}", flush=True)
                failed.append(result.name)
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
