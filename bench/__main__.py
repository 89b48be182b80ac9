"""`make bench`. Run it on an otherwise idle machine."""

import argparse
from functools import partial

import numba
import torch
import transformers

from bench import (
    accuracy,
    adapters,
    footprint,
    hybrids,
    page_peers,
    pages,
    peer_workloads,
    processor,
    quantized,
    scaling,
    stalls,
    tracing,
    undrafted,
    versus_peers,
    versus_transformers,
)
from trifocal_router.options import CPU_MODEL

# Each is called with the number of rounds.
PARTS = {
    "peers": versus_peers.run,
    "page-peers": page_peers.run,
    "pages": pages.one_by_one,
    "page-batches": pages.all_at_once,
    "undrafted": undrafted.run,
    "scaling": scaling.clients_and_prompts,
    "large": scaling.large_model,
    "quantized": quantized.run,
    "qwen3.5": hybrids.qwen3_5,
    "experts": hybrids.experts,
    "adapters": adapters.run,
    "rounding": accuracy.rounding,
    "transformers": versus_transformers.speed,
    "beams": versus_transformers.beams,
    "stalls": stalls.run,
    "burst": stalls.burst,
    "accuracy": accuracy.run,
    "outliers": accuracy.outliers,
    "tracing": tracing.run,
    "queue": footprint.router_cost,
    "memory": footprint.memory,
}
DEFAULT_PARTS = [name for name in PARTS if name != "page-peers"]  # whose peers serve another model


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; by default all but page-peers")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of so many")
    parser.add_argument(
        "--peer", action="append", default=[], metavar="NAME=COMMAND", help="with {port}, {model} and {dtype}"
    )
    parser.add_argument(
        "--started-before", action="store_true", help="every side has its caches, so time its first start too"
    )
    parser.add_argument(
        "--work", action="append", choices=peer_workloads.WORKLOADS, help="beside peers, only these; all by default"
    )
    parser.add_argument("--model", default=CPU_MODEL, help="beside peers, this size of SmolVLM")
    arguments = parser.parse_args()
    for name in arguments.parts:
        if name not in PARTS:
            parser.error(f"there is no part named {name}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    peers = partial(
        versus_peers.run,
        peers=arguments.peer,
        started_before=arguments.started_before,
        workloads=arguments.work,
        model_id=arguments.model,
    )
    parts = PARTS | {"peers": peers, "page-peers": partial(page_peers.run, peers=arguments.peer)}

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}, Numba {numba.__version__}"
    print(f"{processor.describe()}, {versions}")
    for name in arguments.parts or DEFAULT_PARTS:
        print(f"\n== {name}", flush=True)
        parts[name](arguments.rounds)


if __name__ == "__main__":
    main()
