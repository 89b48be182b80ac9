"""`make gpu-counts`. Run it on an otherwise idle machine. Each part has a process of its own."""

import argparse
import subprocess
import sys

PARTS = [
    "programs",
    "sampling_bytes",
    "host_time",
    "streaming",
    "pixels",
    "overlap",
    "compiles",
    "frozen_values",
    "memory",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.counts", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; all by default")
    parts = parser.parse_args().parts or PARTS
    for name in parts:
        if name not in PARTS:
            parser.error(f"there is no part named {name}")
    for name in parts:
        subprocess.run([sys.executable, "-m", f"bench.counts.{name}"], check=True)


if __name__ == "__main__":
    main()
