"""Whether a decode step freezes anything of the host into its graph, and whether the check would see it."""

import tempfile
from pathlib import Path

from tests.support.replayed_steps import compare_with_eager
from tests.support.twins import write_qwen3_vl


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        verdicts = compare_with_eager(write_qwen3_vl(Path(folder)))
    for planted, verdict in verdicts.items():
        print(f"Replayed decode steps beside eager ones, with {planted} planted: {verdict}")


if __name__ == "__main__":
    main()
