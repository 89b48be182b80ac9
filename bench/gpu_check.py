"""`make gpu-bench`: the speed of a random model of Qwen3-VL-8B's size, beside the device's limits and transformers.

The parts that need the same engine share a process, and so one start. Figures are printed as they are taken, so a part
that fails hides no other.
"""

import argparse
import os
import sys
import tempfile
import time

from tests.support.forks import fork_server_address
from tests.support.isolation import run_isolated

# Each list is a process, and the most telling parts come first. The profiler may leave a shard slower, so it is last.
PROCESSES = [
    ["decode", "prefill", "traffic", "sampling", "profile"],
    ["kernels"],
    ["int4", "adapters"],
    ["int8"],
    ["drafts"],
    ["eager"],
    ["transformers"],
]
PARTS = [name for names in PROCESSES for name in names]
MINUTES = {"cuda": 9.5, "cpu": 20}  # a CPU's is longer, because two slow cores take minutes to compile its kernels
SHARE_OF_TIME_LEFT = 2 / 3  # for a process that others wait for, so that one which hangs leaves them their turn


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; all by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda", help="cpu runs at a toy size")
    parser.add_argument("--minutes", type=float, help=f"for all the parts together; default: {MINUTES}")
    arguments = parser.parse_args()
    for name in arguments.parts:
        if name not in PARTS:
            parser.error(f"there is no part named {name}")
    wanted = arguments.parts or PARTS
    chosen = [[name for name in names if name in wanted] for names in PROCESSES]
    processes = [names for names in chosen if names]

    os.environ.setdefault("TQDM_DISABLE", "1")  # progress bars would bury the figures in a log
    if arguments.device == "cpu":
        fork_server_address()  # now, so that the processes share one
    deadline = time.monotonic() + 60 * (arguments.minutes or MINUTES[arguments.device])
    with tempfile.TemporaryDirectory() as folder:

        def succeeds(names: list[str]) -> bool:
            share = 1 if names is processes[-1] else SHARE_OF_TIME_LEFT
            command = [sys.executable, "-m", "bench.gpu_parts", arguments.device, folder, *names]
            (result,) = run_isolated({" ".join(names): command}, share * (deadline - time.monotonic()), capture=False)
            verdict = f"FAILED ({result.failure})" if result.failure else "done"
            print(f"[{result.name}: {verdict} in {result.seconds:.0f} s]", flush=True)
            return not result.failure

        if not succeeds(["setup"]):
            sys.exit("Without the model and the device's limits, nothing can be measured.")
        verdicts = [succeeds(names) for names in processes]
    if not all(verdicts):
        sys.exit("Some parts failed; see FAILED above.")


if __name__ == "__main__":
    main()
