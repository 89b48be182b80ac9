"""`make bench`. Run it on an otherwise idle machine."""

import argparse
import os

import numba
import torch
import transformers

from bench import accuracy, footprint, stalls, tracing, versus_transformers

PARTS = {
    "transformers": versus_transformers.speed,
    "beams": versus_transformers.beams,
    "stalls": stalls.run,
    "accuracy": accuracy.run,
    "tracing": tracing.run,
    "queue": footprint.router_cost,
    "memory": footprint.memory,
}

parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; all by default")
parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of so many")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"there is no part named {unknown.pop()}")

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
print(f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')}, {os.cpu_count()} cores, ", end="")
print(f"torch {torch.__version__}, transformers {transformers.__version__}, Numba {numba.__version__}")
for name in arguments.parts or PARTS:
    print(f"\n== {name}", flush=True)
    PARTS[name](arguments.rounds)
