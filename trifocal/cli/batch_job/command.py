"""The flags of `trifocal batch`, and the run of one job."""

import argparse
import logging
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from trifocal.cli.batch_job.adapters import adapter_stamps, check_same_adapters
from trifocal.cli.batch_job.answering import Answering
from trifocal.cli.batch_job.entries import EntryId, read_entries
from trifocal.cli.batch_job.lines import Lines
from trifocal.cli.batch_job.output import OutputFile
from trifocal.cli.batch_job.survey import survey
from trifocal.cli.errors import CommandError
from trifocal.cli.flags import LOG_LEVEL, OPTION_FLAGS, Command, Flag
from trifocal.offline.background import BackgroundEngine
from trifocal_router.options import OptionError, Options
from trifocal_router.options.spec import Group
from trifocal_router.params import Params
from trifocal_router.telemetry import outcome

_SOME_ENTRIES_FAILED = 3  # an exit status


class _Default(int):
    """A flag's default, which can be told from the same number given."""


def run_job(
    options: Options, source: Path, output: Path, defaults: dict[str, Any], page_defaults: dict[str, Any] | None = None
) -> bool:
    """Answer the entries and pages that the output lacks or that the server failed. Return whether all have answers.

    `defaults` holds a prompt, and chat fields, for entries that have none of their own. For a document's pages,
    `page_defaults` come before those.
    """
    started = time.monotonic()
    prompt = defaults.get("prompt")
    entry_ids = _entry_ids(source, prompt)
    stamps = adapter_stamps(options)
    generated_tokens = 0
    with closing(OutputFile(output, prompt)) as output_file:
        check_same_adapters(read_entries(source), defaults.get("model"), stamps, output_file.adapters, output)
        lines = Lines(entry_ids, output_file.done_ids)
        survey(read_entries(source), lines, output_file, options)
        earlier = len(lines.ids & output_file.done_ids)
        if earlier < len(lines.ids):
            with (
                closing(BackgroundEngine(options)) as engine,
                tqdm(total=len(lines.ids), initial=earlier, disable=options.json_output) as progress,
            ):
                output_file.remove_failures(entry_ids | lines.ids)
                answering = Answering(engine, lines, defaults, defaults | (page_defaults or {}), stamps)
                for record in answering.records(read_entries(source)):
                    output_file.append(record)
                    generated_tokens += record.get("completion_tokens", 0)
                    progress.total = len(lines.ids)  # which grows when a URL turns out to be a document
                    progress.update()
    errors = len(lines.ids - output_file.answered_ids)
    print(
        f"{len(lines.ids) - errors} answers and {errors} errors are in {output}, {earlier} of them from earlier runs. "
        f"Generated {generated_tokens} tokens in {time.monotonic() - started:.1f} s.",
        file=sys.stderr,
    )
    retryable = len(lines.ids - output_file.done_ids)
    if retryable:
        print(f"{retryable} of the errors are the server's or a host's, which a rerun tries again.", file=sys.stderr)
    return not errors


def _entry_ids(source: Path, prompt: str | None) -> set[EntryId]:
    """Return the id of every entry, or raise if the input cannot make a job."""
    if source.is_dir() and prompt is None:
        raise CommandError("a folder of images or documents needs --prompt")
    if source.exists() and not (source.is_dir() or source.is_file()):
        raise CommandError(f"{source} must be a folder or a regular file, because it is read twice")
    ids = {entry.id for entry in read_entries(source, warn=partial(print, file=sys.stderr))}
    if not ids:
        raise CommandError(f"{source} has no {'images or documents' if source.is_dir() else 'requests'}")
    return ids


def _run(options: Options, arguments: argparse.Namespace) -> None:
    # This raises for a wrong flag, which would otherwise become an error for every entry.
    defaults = {name: getattr(arguments, name) for name in ("max_tokens", "temperature", "thinking_token_budget")}
    Params(**defaults, beam_width=arguments.num_beams)
    defaults |= {"prompt": arguments.prompt, "reasoning_effort": arguments.reasoning_effort}
    if arguments.num_beams > 1:
        defaults |= {"use_beam_search": True, "n": arguments.num_beams}
    if arguments.adapter is not None:
        if arguments.adapter not in [module.name for module in options.adapters]:
            raise OptionError(f"--adapter is {arguments.adapter!r}, and --lora-modules has no adapter of that name")
        defaults["model"] = arguments.adapter
    elif options.adapters and arguments.input.is_dir():
        print("The base model answers, since --adapter chooses none of the adapters.", file=sys.stderr)
    page_defaults = {"max_tokens": None} if isinstance(arguments.max_tokens, _Default) else {}
    outcome.logger.setLevel(logging.WARNING)  # a line for each request would bury the progress bar
    if not run_job(options, arguments.input, arguments.output, defaults, page_defaults):
        sys.exit(_SOME_ENTRIES_FAILED)


BATCH = Command(
    "batch",
    "Answer a folder of images and documents, or a JSONL of requests.",
    [
        Flag("input", "A folder of images and documents, or a JSONL file.", Path, is_positional=True, is_required=True),
        Flag("output", "The JSONL of answers. If it exists, the run resumes.", Path, aliases=("-o",), is_required=True),
        Flag("prompt", "The question about each image or page, and for lines that have none."),
        Flag(
            "adapter",
            "Which of `--lora-modules` answers, unless a line has a `model`.",
            default_help="the base model",
            metavar="NAME",
        ),
        Flag("num_beams", "Above 1, use beam search.", int, default=1, metavar="N"),
        Flag(
            "max_tokens",
            "The most tokens in each answer.",
            int,
            default=_Default(256),
            default_help="256, but for a document's page all the room that there is",
            metavar="N",
        ),
        Flag("temperature", "0 is greedy.", float, default=0.0),
        Flag(
            "reasoning_effort",
            "For a model that thinks: `none` turns its thought off, and `high` on.",
            metavar="EFFORT",
        ),
        Flag("thinking_token_budget", "The most tokens in each thought.", int, default_help="no limit", metavar="N"),
        *(each for each in OPTION_FLAGS if each.group is not Group.HTTP),
        LOG_LEVEL,
    ],
    _run,
)
