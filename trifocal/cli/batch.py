"""`trifocal batch`: answers many requests into a JSONL file, and resumes from that file."""

import fcntl
import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm

from trifocal.cli.batch_input import read_entries
from trifocal.offline.background import BackgroundEngine
from trifocal_router.errors import GenerationError, InvalidRequestError
from trifocal_router.generation import Generation, plain_finish
from trifocal_router.options import Options
from trifocal_router.request import Request

_LINE_START = b'{"id": '


class BatchError(Exception):
    """The run cannot start. The message is one line, fit to show to the user."""


def run_batch(options: Options, source: Path, output: Path, defaults: dict[str, Any]) -> bool:
    """`defaults` holds a prompt, and chat fields, for entries that lack them. Returns whether no entry has an error."""
    started, prompt = time.monotonic(), defaults.get("prompt")
    if source.is_dir() and prompt is None:
        raise BatchError("a folder of images needs --prompt")
    if source.exists() and not (source.is_dir() or source.is_file()):
        raise BatchError(f"{source} must be a folder or a regular file, because it is read twice")
    if not (ids := {entry.id for entry in read_entries(source)}):
        raise BatchError(f"{source} has no {'images' if source.is_dir() else 'requests'}")

    with output.open("a+b") as file:
        done = _resume(file, prompt)
        counts = Counter(earlier=len(ids & done.keys()), errors=sum(done[id_] for id_ in ids & done.keys()))
        if ids - done.keys():
            with (
                closing(BackgroundEngine(options)) as engine,
                tqdm(total=len(ids), initial=counts["earlier"], disable=options.json_output) as progress,
            ):
                for record in _answers(engine, source, set(done), defaults):
                    line = json.dumps(record if prompt is None else record | {"prompt": prompt}, ensure_ascii=False)
                    file.write(line.encode(errors="backslashreplace") + b"\n")  # a file's name need not be Unicode
                    file.flush()
                    counts.update(errors="error" in record, tokens=record.get("completion_tokens", 0))
                    progress.update()
    print(
        f"{len(ids) - counts['errors']} answers and {counts['errors']} errors are in {output}, {counts['earlier']} of "
        f"them from earlier runs. Generated {counts['tokens']} tokens in {time.monotonic() - started:.1f} s.",
        file=sys.stderr,
    )
    return not counts["errors"]


def _resume(file: BinaryIO, prompt: str | None) -> dict[str | int, bool]:
    """The ids that are done, and whether each is an error. Removes a last line that a kill cut short."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise BatchError(f"another run is writing to {file.name}") from None
    file.seek(0)
    done, end = {}, 0
    for number, line in enumerate(file, start=1):
        try:
            if line.strip():
                record = json.loads(line)
                done[record["id"]] = "finish_reason" not in record and bool(record["error"])
                if record.get("prompt") != prompt:
                    raise BatchError(f"{file.name} has answers to another --prompt; choose another --output")
        except (ValueError, KeyError, TypeError) as error:
            is_torn = (
                isinstance(error, ValueError)
                and not line.endswith(b"\n")
                and _LINE_START.startswith(line[: len(_LINE_START)])
            )
            if not is_torn:
                raise BatchError(f"line {number} of {file.name} is not an answer; choose another --output") from None
            file.truncate(end)
            return done
        end += len(line)
    if end and not line.endswith(b"\n"):
        file.write(b"\n")
    return done


def _answers(
    engine: BackgroundEngine, source: Path, done: set[str | int], defaults: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    unreadable: list[dict[str, Any]] = []

    def jobs() -> Iterator[tuple[str | int, Request]]:
        for entry in read_entries(source):
            try:
                if entry.id not in done:
                    yield entry.id, entry.to_request(defaults, engine.engine.checkpoint.generation_config)
            except InvalidRequestError as error:
                unreadable.append({"id": entry.id, "error": str(error)})

    with closing(engine.as_completed(jobs())) as completed:
        for id_, future in completed:
            try:
                yield {"id": id_} | _answer(future.result())
            except (InvalidRequestError, GenerationError) as error:
                yield {"id": id_, "error": str(error)}
    yield from unreadable


def _answer(generation: Generation) -> dict[str, Any]:
    best, *others = (
        {"text": choice.text, "finish_reason": plain_finish(choice.finish), "logprob": choice.logprob}
        for choice in generation.ranked()[: generation.params.n]
    )
    usage = {"prompt_tokens": len(generation.prompt), "completion_tokens": generation.generated_tokens}
    return best | usage | ({"other_sequences": others} if others else {})
