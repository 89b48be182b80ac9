"""What `trifocal batch` writes: a JSON record for each entry or page, in a file from which a later run resumes."""

import fcntl
import json
import logging
import operator
import os
import re
import shutil
from collections.abc import Container
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from trifocal.cli.batch_job.adapters import AdapterStamp
from trifocal.cli.batch_job.entries import EntryId
from trifocal.cli.batch_job.model_stamp import ModelStamp
from trifocal.cli.batch_job.records import Record, encode_record
from trifocal.cli.errors import CommandError

logger = logging.getLogger(__name__)

_LINE_START = b'{"id": '  # of every line that `OutputFile.append` writes
# Older outputs have no `retryable`. These are the starts of all the messages that they have for the server's failures.
_UNMARKED_FAILURES = (
    "the request failed twice, the second time alone: ",
    "the shard was lost twice while it compiled this grammar: ",
    "the request needs more pages than the cache has",
    "the logits are not finite",
    "beam search found no sequence",
)
# What they say of a PDF, and of a line that has one under `file`.
_UNKNOWN_FORMAT = re.compile(
    r"invalid image: image 1: its \d+ bytes are not JPEG|.* has the unknown key `(file|pages)`"
)


def _is_retryable(record: Record) -> bool:
    """Return whether an error's record tells of the server's failure, rather than of the entry's own fault."""
    if "retryable" in record:
        return bool(record["retryable"])
    return str(record["error"]).startswith(_UNMARKED_FAILURES)


def _is_of_an_unreadable_line(record: Record) -> bool:
    """Return whether an error's id is only the number of a line of the input whose own id could not be read."""
    return str(record.get("error")).startswith(f"line {record['id']} is not ")


def _open_locked(path: Path) -> BinaryIO:
    """Open a file to read and to append, or raise if another run has it."""
    while True:
        with ExitStack() as on_failure:
            file = on_failure.enter_context(path.open("a+b"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CommandError(f"another run is writing to {path}") from None
            # Another run may have replaced the file between the opening and the locking.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                on_failure.pop_all()
                return file


class OutputFile:
    """A job's output, locked against other runs until it is closed.

    New lines are appended. Only two kinds of line are ever removed: a last line that a kill cut short, and
    errors that are about to be tried again. A file that is not this job's output is refused, and left as it is.
    """

    def __init__(
        self, path: Path, prompt: str | None, schema_digest: str | None = None, retries_errors: bool = False
    ) -> None:
        """Open the file, or make it. Each line repeats the job's --prompt, and the digest of its --json-schema.

        With `retries_errors`, every error of an earlier run is taken to be retryable.
        """
        self.answered_ids: set[EntryId] = set()
        self.done_ids: set[EntryId] = set()  # those with an answer, or with an error that is the entry's own fault
        self.cut_short: dict[EntryId, str] = {}  # the `finish_reason` of the answers that did not come to their end
        # What earlier runs wrote.
        self.models: set[ModelStamp] = set()  # of the answers
        self.page_counts: dict[EntryId, int] = {}  # by the id of a document's entry
        self.refused_ids: set[EntryId] = set()  # with an error that is marked as the entry's own fault
        self.older_answer_ids: set[EntryId] = set()  # with an answer from before those had `image_sizes`
        self.adapters: dict[EntryId, AdapterStamp | None] = {}  # of the answers, by their entries' ids
        self._unknown_formats: dict[EntryId, int] = {}  # the line numbers of older errors that a PDF would have got
        self._earlier_failures: dict[int, EntryId] = {}  # the ids of the retryable errors, by line number
        self._unreadable_lines: set[int] = set()  # the line numbers of those that may have other ids once mended
        self._path = path
        self._prompt = prompt
        self._schema_digest = schema_digest
        self._retries_errors = retries_errors
        self._file = _open_locked(path)
        try:
            self._resume()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def append(self, record: Record) -> None:
        if self._prompt is not None:
            record = record | {"prompt": self._prompt}
        if self._schema_digest is not None:
            record = record | {"schema_digest": self._schema_digest}
        self._file.write(encode_record(record))
        self._file.flush()
        self._count(record, retries_errors=False)

    def retry_if_format_was_unknown(self, entry_id: EntryId) -> None:
        """Count it among the retryable errors if an older version, which read no PDFs, refused this entry's file."""
        number = self._unknown_formats.pop(entry_id, None)
        if number is not None and entry_id not in self.answered_ids:
            self.done_ids.discard(entry_id)
            self._earlier_failures[number] = entry_id

    def remove_failures(self, ids: Container[EntryId]) -> None:
        """Remove the retryable errors that earlier runs wrote for these ids, so that each id ends with one line."""
        numbers = {number for number, entry_id in self._earlier_failures.items() if entry_id in ids}
        numbers |= self._unreadable_lines
        self._earlier_failures.clear()
        self._unreadable_lines.clear()
        if not numbers:
            return
        try:
            self._replace_without(numbers)
        except OSError as error:  # its folder may be read-only, or the file a container's mount
            logger.warning("%s keeps its old errors, so take the last line of each id: %s", self._path, error)
            self._file.seek(0, os.SEEK_END)

    def _replace_without(self, numbers: Container[int]) -> None:
        """Rename a copy without these lines over the file, so that a kill at any moment leaves one of them whole."""
        target = self._path.resolve()  # a symbolic link stays one
        copy_path = target.with_name(f".{target.name}.rewrite")
        copy_path.unlink(missing_ok=True)  # which a killed run may have left
        with ExitStack() as on_failure:
            copy = on_failure.enter_context(copy_path.open("x+b"))
            on_failure.callback(copy_path.unlink, missing_ok=True)
            fcntl.flock(copy, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = target.stat()
            os.fchown(copy.fileno(), status.st_uid, status.st_gid)
            shutil.copymode(target, copy_path)
            self._file.seek(0)
            copy.writelines(line for number, line in enumerate(self._file, start=1) if number not in numbers)
            copy.flush()
            os.fsync(copy.fileno())
            copy_path.replace(target)
            on_failure.pop_all()
        self._file.close()
        self._file = copy

    def _count(self, record: Record, retries_errors: bool) -> None:
        """Note a record's id. This raises a `KeyError` or a `TypeError` if it is neither an answer nor an error."""
        if "finish_reason" in record:
            self.answered_ids.add(record["id"])
            self.done_ids.add(record["id"])
            for sequence in record, *record.get("other_sequences", ()):
                if sequence["finish_reason"] in ("length", "repetition"):
                    self.cut_short.setdefault(record["id"], sequence["finish_reason"])
        elif not isinstance(record["error"], str):  # as in OpenAI's and vLLM's own outputs, whose ids are not ours
            raise TypeError
        elif not (retries_errors or _is_retryable(record)):
            self.done_ids.add(record["id"])

    def _resume(self) -> None:
        """Read the lines of earlier runs, and leave the file ready for a new line."""
        self._file.seek(0)
        whole_bytes = 0
        ends_in_newline = True
        for number, line in enumerate(self._file, start=1):
            ends_in_newline = line.endswith(b"\n")
            try:
                self._read_line(number, line)
            except (ValueError, KeyError, TypeError) as error:
                begins_as_ours = _LINE_START.startswith(line[: len(_LINE_START)])
                is_cut_short = isinstance(error, ValueError) and begins_as_ours and not ends_in_newline
                if is_cut_short:
                    self._file.truncate(whole_bytes)
                    return
                raise CommandError(f"line {number} of {self._path} is not an answer; choose another --output") from None
            whole_bytes += len(line)
        if not ends_in_newline:
            self._file.write(b"\n")

    def _read_line(self, number: int, line: bytes) -> None:
        if not line.strip():
            return
        record = json.loads(line)
        self._count(record, self._retries_errors)
        if record["id"] not in self.done_ids:
            self._earlier_failures[number] = record["id"]
            if _is_of_an_unreadable_line(record):
                self._unreadable_lines.add(number)
        self._note_for_documents(number, record)
        if record.get("prompt") != self._prompt:
            raise CommandError(f"{self._path} has answers to another --prompt; choose another --output")
        if "finish_reason" in record:
            self._note_answer(record)

    def _note_answer(self, record: Record) -> None:
        """Note what a stored answer was made with, and refuse a rerun with another schema.

        Errors are not noted, so that another model or schema can be tried where there are only those.
        """
        if record.get("schema_digest") != self._schema_digest:
            which = "another" if "schema_digest" in record and self._schema_digest else "a"
            having = "with" if "schema_digest" in record else "without"
            raise CommandError(f"{self._path} has answers made {having} {which} --json-schema; choose another --output")
        entry_id: Any = record.get("document", record["id"])
        self.adapters[entry_id] = AdapterStamp.of_record(record)
        if model := ModelStamp.of_record(record):
            self.models.add(model)

    def _note_for_documents(self, number: int, record: Record) -> None:
        if "page_count" in record:
            self.page_counts[record["document"]] = operator.index(record["page_count"])
        elif "finish_reason" in record:
            if "image_sizes" not in record:
                self.older_answer_ids.add(record["id"])
        elif "retryable" not in record:
            if _UNKNOWN_FORMAT.match(str(record["error"])):
                self._unknown_formats[record["id"]] = number
        elif not (record["retryable"] or self._retries_errors):
            self.refused_ids.add(record["id"])
