"""What `trifocal batch` writes: a JSON record for each entry, in a file from which a later run resumes."""

import fcntl
import json
from typing import Any, BinaryIO

from trifocal.cli.batch_job.entries import EntryId
from trifocal.cli.errors import CommandError
from trifocal_router.choice import Choice, plain_finish
from trifocal_router.generation import Generation

Record = dict[str, Any]

_LINE_START = b'{"id": '  # of every line that `OutputFile.append` writes


def answer_record(entry_id: EntryId, generation: Generation) -> Record:
    best, *others = generation.ranked()[: generation.params.n]
    record = {
        "id": entry_id,
        **_sequence(best),
        "prompt_tokens": len(generation.prompt),
        "completion_tokens": generation.generated_tokens,
    }
    if others:
        record["other_sequences"] = [_sequence(choice) for choice in others]
    return record


def error_record(entry_id: EntryId, error: Exception) -> Record:
    return {"id": entry_id, "error": str(error)}


def _sequence(choice: Choice) -> Record:
    return {"text": choice.text, "finish_reason": plain_finish(choice.finish), "logprob": choice.logprob}


class OutputFile:
    """A job's output, locked against other runs until its file is closed.

    Whole lines are never changed: a last line that a kill cut short is removed, and new lines are appended. A file that
    is not this job's output is refused, and left as it is.
    """

    def __init__(self, file: BinaryIO, prompt: str | None) -> None:
        """Take a file that is open to read and to append. `prompt` is the job's --prompt, which each line repeats."""
        self.done_ids: set[EntryId] = set()
        self.failed_ids: set[EntryId] = set()  # those of them whose line is an error
        self._file = file
        self._prompt = prompt
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(f"another run is writing to {file.name}") from None
        self._resume()

    def append(self, record: Record) -> None:
        if self._prompt is not None:
            record = record | {"prompt": self._prompt}
        line = json.dumps(record, ensure_ascii=False) + "\n"
        self._file.write(line.encode(errors="backslashreplace"))  # a file's name need not be Unicode
        self._file.flush()
        self._count(record)

    def _count(self, record: Record) -> None:
        """Note a record's id. This raises a `KeyError` or a `TypeError` if it is neither an answer nor an error."""
        self.done_ids.add(record["id"])
        if "finish_reason" not in record and record["error"]:
            self.failed_ids.add(record["id"])
        else:
            self.failed_ids.discard(record["id"])

    def _resume(self) -> None:
        """Read the lines of earlier runs, and leave the file ready for a new line."""
        self._file.seek(0)
        whole_bytes = 0
        ends_in_newline = True
        for number, line in enumerate(self._file, start=1):
            ends_in_newline = line.endswith(b"\n")
            try:
                self._read_line(line)
            except (ValueError, KeyError, TypeError) as error:
                begins_as_ours = _LINE_START.startswith(line[: len(_LINE_START)])
                is_cut_short = isinstance(error, ValueError) and begins_as_ours and not ends_in_newline
                if is_cut_short:
                    self._file.truncate(whole_bytes)
                    return
                raise CommandError(
                    f"line {number} of {self._file.name} is not an answer; choose another --output"
                ) from None
            whole_bytes += len(line)
        if not ends_in_newline:
            self._file.write(b"\n")

    def _read_line(self, line: bytes) -> None:
        if not line.strip():
            return
        record = json.loads(line)
        self._count(record)
        if record.get("prompt") != self._prompt:
            raise CommandError(f"{self._file.name} has answers to another --prompt; choose another --output")
