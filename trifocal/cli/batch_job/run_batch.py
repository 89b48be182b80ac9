"""`trifocal run-batch`: vLLM's command, with its meaning. The output is replaced, and is in the input's order."""

import argparse
import hashlib
import json
import logging
import os
import sys
from pathlib import Path

from trifocal.cli.batch_job.command import ENGINE_FLAGS
from trifocal.cli.batch_job.entries import read_entries
from trifocal.cli.batch_job.job import Job, answer_missing
from trifocal.cli.batch_job.records import Record, encode_record
from trifocal.cli.errors import CommandError
from trifocal.cli.flags import Command, Flag
from trifocal_router.options import OptionError, Options
from trifocal_router.request import is_url
from trifocal_router.telemetry import outcome

_DIGEST_CHARACTERS = 8


def _run(options: Options, arguments: argparse.Namespace) -> None:
    source = _local_file("--input-file", arguments.input_file)
    output = _local_file("--output-file", arguments.output_file)
    if output.exists() and output.samefile(source):
        raise OptionError("--output-file would replace the input")
    partial = _partial_output(source, output)
    outcome.logger.setLevel(logging.WARNING)  # a line for each request would bury the progress bar
    try:
        summary = answer_missing(options, Job(source, partial))
    except BaseException as error:
        if partial.exists() and partial.stat().st_size:
            print(f"The answers so far are in {partial}. Delete it to start afresh.", file=sys.stderr)
        elif not isinstance(error, CommandError):  # such as that another run is writing to it
            partial.unlink(missing_ok=True)
        raise
    _copy_in_order(source, partial, output)
    partial.unlink()
    print(summary.describe(output), file=sys.stderr)


def _local_file(flag: str, given: str) -> Path:
    if is_url(given):
        raise OptionError(f"{flag} is a URL; give a local file, and download or upload that yourself")
    path = Path(given).expanduser()
    if path.exists() and not path.is_file():
        raise OptionError(f"{flag} must be a regular file, and {path} is not")
    return path


def _partial_output(source: Path, output: Path) -> Path:
    """Return the file that holds the answers until all are there. A killed run resumes from it, with this input."""
    with source.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_CHARACTERS]
    return output.with_name(f"{output.name}.{digest}.partial")


def _copy_in_order(source: Path, partial: Path, output: Path) -> None:
    places = {entry.id: place for place, entry in enumerate(read_entries(source))}
    with partial.open("rb") as unordered, output.open("wb") as ordered:
        offsets = {}  # of each id's last line, by its entry's place and its page
        offset = 0
        for line in unordered:
            if line.strip():
                record = json.loads(line)
                offsets[places[record.get("document", record["id"])], record.get("page", 0)] = offset
            offset += len(line)
        for key in sorted(offsets):
            unordered.seek(offsets[key])
            ordered.write(encode_record(_as_vllms(json.loads(unordered.readline()))))
        ordered.flush()
        os.fsync(ordered.fileno())


def _as_vllms(record: Record) -> Record:
    """Reshape a record for vLLM's readers, which expect `error` in every line and take the reply from `response`."""
    if "response" in record:
        record.pop("reply", None)
    record.setdefault("error", None)
    return record


RUN_BATCH = Command(
    "run-batch",
    "Answer a file in OpenAI's batch format, as vLLM's command of this name does.",
    [
        Flag("input_file", "The JSONL of requests.", aliases=("-i",), metavar="FILE", is_required=True),
        Flag(
            "output_file",
            "The JSONL of answers, in the same order. If it exists, it is replaced at the end.",
            aliases=("-o",),
            metavar="FILE",
            is_required=True,
        ),
        *ENGINE_FLAGS,
    ],
    _run,
    examples=["trifocal run-batch -i requests.jsonl -o answers.jsonl --model HuggingFaceTB/SmolVLM-256M-Instruct"],
)
