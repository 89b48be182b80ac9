"""Sends a long PDF through `trifocal batch` on a twin, kills the run halfway, and resumes it.

It prints the whole process tree's memory along both runs, and fails unless that is level and each page has one line.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import psutil

from bench.soak.memory import process_tree, resident_mib
from bench.workload import twin_folder
from tests.support.documents import pdf_file, pdf_stream, text_page
from tests.support.servers import COMMAND, has_ended

_SAMPLE_SECONDS = 0.1
_STRETCHES = 10  # of the document, for each of which the peak is printed
_MOST_GROWTH = 1.1  # of a run's peak in its last stretch over that in its second; in the first the caches fill
_FLAGS = ["--prompt=Read this page.", "--max-tokens=8", "--device=cpu", "--max-batch-total-tokens=16384"]


class Sample(NamedTuple):
    lines: int  # in the output
    mib: float


def write_pdf(path: Path, pages: int, megabytes: int) -> None:
    """Write pages that all differ, and bring the file to a scan's size with a stream that no page uses."""
    texts = ["\n".join(f"Line {line} of page {page}. " * 3 for line in range(45)) for page in range(1, pages + 1)]
    path.write_bytes(pdf_file([text_page(text) for text in texts], (pdf_stream(os.urandom(megabytes * 10**6)),)))


def count_lines(output: Path) -> int:
    return output.read_bytes().count(b"\n") if output.exists() else 0


def run(command: list[str], output: Path, kill_at: int | None = None) -> list[Sample]:
    """Run the command to its end, or until the output has `kill_at` lines. Only the command's own process is killed."""
    samples = []
    started = time.monotonic()
    lines_before = count_lines(output)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        root = psutil.Process(process.pid)
        while process.poll() is None:
            tree = process_tree(root)  # before the wait, since a child has all its parent's pages until its exec
            time.sleep(_SAMPLE_SECONDS)
            samples.append(Sample(count_lines(output), resident_mib(tree)))
            if kill_at and samples[-1].lines >= kill_at:
                process.kill()
                process.wait()
    if not all(map(has_ended, tree)):
        sys.exit("A process has outlived the run.")
    pages = count_lines(output) - lines_before
    print(f"{pages} pages in {time.monotonic() - started:.0f} s, and the exit status {process.returncode}")
    return [sample for sample in samples if sample.lines > lines_before]


def is_level(samples: list[Sample], pages: int) -> bool:
    """Print the peak in each stretch of a run, and compare the last with the second."""
    stretch = pages // _STRETCHES
    first = samples[0].lines // stretch
    peaks: defaultdict[int, float] = defaultdict(float)
    for sample in samples:
        index = min(sample.lines // stretch, first + _STRETCHES // 2 - 1)
        peaks[index] = max(peaks[index], sample.mib)
    for index, peak in peaks.items():
        print(f"  From line {index * stretch:5}: at most {peak:.0f} MiB")
    _, second, *_, last = peaks.values()
    return last <= _MOST_GROWTH * second


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.long_document", description=__doc__)
    parser.add_argument("--pages", type=int, default=1000)
    parser.add_argument("--megabytes", type=int, default=100, help="the file's size")
    parser.add_argument("--max-pixels", type=int, default=512**2)
    arguments = parser.parse_args()
    with twin_folder() as model, tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "documents")
        folder.mkdir()
        write_pdf(folder / "long.pdf", arguments.pages, arguments.megabytes)
        output = Path(scratch, "pages.jsonl")
        command = [*COMMAND, "batch", str(folder), f"--output={output}", f"--model-id={model}", *_FLAGS]
        command.append(f"--max-pixels={arguments.max_pixels}")

        was_level = is_level(run(command, output, kill_at=arguments.pages // 2), arguments.pages)
        kept = output.read_bytes().rpartition(b"\n")[0]
        was_level &= is_level(run(command, output), arguments.pages)

        answered = [record["page"] for record in map(json.loads, output.read_bytes().splitlines()) if "text" in record]
        if sorted(answered) != list(range(1, arguments.pages + 1)) or not output.read_bytes().startswith(kept):
            sys.exit("A page was lost, answered twice or answered again.")
        print(f"Each of the {arguments.pages} pages has one answer.")
        if not was_level:
            sys.exit("Memory grew.")


if __name__ == "__main__":
    main()
