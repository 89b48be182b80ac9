"""The flags of `trifocal batch`, and the run of one job."""

import argparse
import logging
import sys
import time
from collections.abc import Container, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from trifocal.cli.batch_job.entries import EntryId, read_entries
from trifocal.cli.batch_job.output import OutputFile, Record, answer_record, error_record
from trifocal.cli.errors import CommandError
from trifocal.cli.flags import LOG_LEVEL, OPTION_FLAGS, Command, Flag
from trifocal.offline.background import BackgroundEngine
from trifocal_router.api.openai.reply import ChatReply
from trifocal_router.api.openai.request import ChatBody
from trifocal_router.errors import GenerationError, InvalidRequestError, OriginError
from trifocal_router.options import Options
from trifocal_router.options.spec import Group
from trifocal_router.params import Params
from trifocal_router.request import Request
from trifocal_router.structured.constraint import tools_of
from trifocal_router.structured.tools import Tools
from trifocal_router.telemetry import outcome

_SOME_ENTRIES_FAILED = 3  # an exit status


def run_job(options: Options, source: Path, output: Path, defaults: dict[str, Any]) -> bool:
    """Answer the entries that the output lacks or that the server failed, and return whether all have answers.

    `defaults` holds a prompt, and chat fields, for entries that have none of their own.
    """
    started = time.monotonic()
    prompt = defaults.get("prompt")
    ids = _entry_ids(source, prompt)
    generated_tokens = 0
    with closing(OutputFile(output, prompt)) as output_file:
        earlier = len(ids & output_file.done_ids)
        if earlier < len(ids):
            with (
                closing(BackgroundEngine(options)) as engine,
                tqdm(total=len(ids), initial=earlier, disable=options.json_output) as progress,
            ):
                output_file.remove_failures(ids)
                for record in _answer_entries(engine, source, set(output_file.done_ids), defaults):
                    output_file.append(record)
                    generated_tokens += record.get("completion_tokens", 0)
                    progress.update()
    errors = len(ids - output_file.answered_ids)
    print(
        f"{len(ids) - errors} answers and {errors} errors are in {output}, {earlier} of them from earlier runs. "
        f"Generated {generated_tokens} tokens in {time.monotonic() - started:.1f} s.",
        file=sys.stderr,
    )
    retryable = len(ids - output_file.done_ids)
    if retryable:
        print(f"{retryable} of the errors are the server's or a host's, which a rerun tries again.", file=sys.stderr)
    return not errors


def _entry_ids(source: Path, prompt: str | None) -> set[EntryId]:
    """Return the id of every entry, or raise if the input cannot make a job."""
    if source.is_dir() and prompt is None:
        raise CommandError("a folder of images needs --prompt")
    if source.exists() and not (source.is_dir() or source.is_file()):
        raise CommandError(f"{source} must be a folder or a regular file, because it is read twice")
    ids = {entry.id for entry in read_entries(source, warn=partial(print, file=sys.stderr))}
    if not ids:
        raise CommandError(f"{source} has no {'images' if source.is_dir() else 'requests'}")
    return ids


class _Asked(NamedTuple):
    entry_id: EntryId
    body: ChatBody
    tools: Tools | None


def _asks_for_details(body: ChatBody) -> bool:
    return bool(body.logprobs or body.prompt_logprobs is not None or body.return_token_ids or body.return_stages)


def _answer_entries(
    engine: BackgroundEngine, source: Path, skipped_ids: Container[EntryId], defaults: dict[str, Any]
) -> Iterator[Record]:
    """Yield a record for each entry as it finishes. Those of entries that make no valid request come last."""
    invalid: list[Record] = []

    def requests() -> Iterator[tuple[_Asked, Request]]:
        for entry in read_entries(source):
            if entry.id in skipped_ids:
                continue
            try:
                body = entry.to_body(defaults)
                request = entry.to_request(body, engine.generation_config)
            except InvalidRequestError as error:
                invalid.append(error_record(entry.id, error))
            else:
                yield _Asked(entry.id, body, tools_of(request)), request

    with closing(engine.as_completed(requests())) as completed:
        for (entry_id, body, tools), future in completed:
            try:
                generation = future.result()
                reply = ChatReply(body, [generation], engine.engine.model_id, tools)
                yield answer_record(entry_id, generation, reply if tools or _asks_for_details(body) else None)
            except (InvalidRequestError, GenerationError, OriginError) as error:
                yield error_record(entry_id, error)
    yield from invalid


def _run(options: Options, arguments: argparse.Namespace) -> None:
    # This raises for a wrong flag, which would otherwise become an error for every entry.
    Params(max_tokens=arguments.max_tokens, temperature=arguments.temperature, beam_width=arguments.num_beams)
    defaults = {"prompt": arguments.prompt, "max_tokens": arguments.max_tokens, "temperature": arguments.temperature}
    if arguments.num_beams > 1:
        defaults |= {"use_beam_search": True, "n": arguments.num_beams}
    outcome.logger.setLevel(logging.WARNING)  # a line for each request would bury the progress bar
    if not run_job(options, arguments.input, arguments.output, defaults):
        sys.exit(_SOME_ENTRIES_FAILED)


BATCH = Command(
    "batch",
    "Answer a folder of images, or a JSONL of requests.",
    [
        Flag("input", "A folder of images, or a JSONL file.", Path, is_positional=True, is_required=True),
        Flag("output", "The JSONL of answers. If it exists, the run resumes.", Path, aliases=("-o",), is_required=True),
        Flag("prompt", "The question about each image, and for lines that have none."),
        Flag("num_beams", "Above 1, use beam search.", int, default=1, metavar="N"),
        Flag("max_tokens", "The most tokens in each answer.", int, default=256, metavar="N"),
        Flag("temperature", "0 is greedy.", float, default=0.0),
        *(each for each in OPTION_FLAGS if each.group is not Group.HTTP),
        LOG_LEVEL,
    ],
    _run,
)
