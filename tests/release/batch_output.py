"""A `trifocal batch` run that was killed: how a release writes one, and how this version resumes it."""

import json
import shutil

from tests.release.facts import Fact, json_fields
from tests.support.forks import run_forked
from tests.support.pictures import picture
from tests.support.servers import COMMAND

INPUT = "batch_input.jsonl"
OUTPUT = "batch_output.jsonl"

_ENDLESS = {"ignore_eos": True}
_DONE = [
    {"id": "café", "image": "a.png"} | _ENDLESS,
    {"prompt": "This line has its number for an id."} | _ENDLESS,
    {"id": "café", "use_beam_search": True, "n": 2} | _ENDLESS,
    {"custom_id": "openai", "body": {"messages": [{"role": "user", "content": "Hello"}]} | _ENDLESS},
    {"id": "failed", "image": "late.png"},  # which exists by the time of the resumption, and still is not tried again
]
_LEFT = [
    {"id": "cut short", "image": "a.png"} | _ENDLESS,
    {"use_beam_search": True, "n": 2} | _ENDLESS,
    {"id": "stopped", "response_format": {"type": "regex", "value": "a"}},
    {"id": "missing", "image": "missing.png"},
]


def _run_batch(model, folder):
    """One request at a time, so that the output is in the input's order."""
    picture(1).save(folder / "a.png")
    flags = ["--prompt=What?", "--max-tokens=4", "--max-concurrent-requests=1", "--device=cpu", "--dtype=float32"]
    command = [*COMMAND, "batch", INPUT, "--output", OUTPUT, f"--model-id={model}", *flags]
    return run_forked(command, cwd=folder)


def write_killed_run(model, scratch, release):
    """Store an input in the folder `release`, with its output cut in the middle of a line."""
    (scratch / INPUT).write_text("".join(json.dumps(entry) + "\n" for entry in _DONE + _LEFT))
    result = _run_batch(model, scratch)
    assert result.returncode == 3, result.stderr
    lines = (scratch / OUTPUT).read_bytes().splitlines(keepends=True)
    shutil.copy(scratch / INPUT, release)
    (release / OUTPUT).write_bytes(b"".join(lines[: len(_DONE)]) + lines[len(_DONE)][:30])


def resume(model, scratch, release):
    """Run the command again on a copy of a release's killed run. Returns the finished process, and the output."""
    for name in INPUT, OUTPUT:
        shutil.copy(release / name, scratch)
    picture(2).save(scratch / "late.png")
    return _run_batch(model, scratch), (scratch / OUTPUT).read_bytes()


def whole_lines(release):
    """Return the part of a release's output that a resumption must keep."""
    output = (release / OUTPUT).read_bytes()
    return output[: output.rindex(b"\n") + 1]


def resumption_facts(release, process, output):
    yield Fact("batch", "the resumed run", "(exit status)", str(process.returncode))
    for line in output[len(whole_lines(release)) :].splitlines():
        record = json.loads(line)
        for name, value in json_fields(record):
            yield Fact("batch", f"the new line with the id {record.get('id')!r}", name, value)
