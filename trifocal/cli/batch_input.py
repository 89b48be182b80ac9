"""What `trifocal batch` reads: a folder of images, or a file with a JSON request on each line."""

import codecs
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO

from pydantic import ValidationError

from trifocal.offline.inputs import image_source
from trifocal_router.api.openai.request import ChatBody
from trifocal_router.errors import InvalidRequestError, describe
from trifocal_router.request import Request, map_sources

_IMAGE_SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".gif",
    ".tif",
    ".tiff",
    ".bmp",
    ".avif",
    ".heic",
    ".heif",
}
_OWN_KEYS = {"id", "custom_id", "prompt", "image", "images"}


@dataclass(frozen=True)
class Entry:
    id: str | int
    fields: dict[str, Any] | str  # or why the line cannot be read
    folder: Path  # that its paths are relative to

    def to_request(self, defaults: dict[str, Any], generation_config: Mapping[str, Any]) -> Request:
        if isinstance(self.fields, str):
            raise InvalidRequestError(self.fields)
        fields = defaults | self.fields
        if "messages" not in fields:
            fields["messages"] = [{"role": "user", "content": self._content(fields.get("prompt"))}]
        elif clash := self.fields.keys() & {"prompt", "image", "images"}:
            raise InvalidRequestError(f"`messages` cannot be combined with `{clash.pop()}`")
        try:
            request = ChatBody.model_validate(fields).to_request(generation_config)
        except ValidationError as error:
            raise InvalidRequestError(describe(error)) from None
        return replace(request, prompt=map_sources(request.prompt, self._located))

    def _located(self, url: Any) -> Any:
        source = image_source(url)
        return self.folder / source if isinstance(source, Path) else source

    def _content(self, prompt: Any) -> list[dict[str, Any]]:
        assert isinstance(self.fields, dict)
        given = [self.fields[key] for key in ("image", "images") if self.fields.get(key) is not None]
        images = [image for one in given for image in (one if isinstance(one, list) else [one])]
        # Other keys are the user's own notes, unless one of them may be an image under a name that we do not know.
        if not images and (unknown := self.fields.keys() - _OWN_KEYS - ChatBody.model_fields.keys()):
            raise InvalidRequestError(f"the line has no `image`, but has the unknown key `{min(unknown)}`")
        if not isinstance(prompt, str):
            raise InvalidRequestError(
                "the line has neither `messages` nor a string `prompt`, and --prompt is not given"
            )
        if not all(isinstance(image, str) for image in images):
            raise InvalidRequestError("`image` must be a path or a data URI, or a list of them")
        return [*({"type": "image_url", "image_url": image} for image in images), {"type": "text", "text": prompt}]


def read_entries(source: Path) -> Iterator[Entry]:
    """Ids are unique: the second entry with the id `a` becomes `a#2`."""
    seen: Counter[str | int] = Counter()
    for entry in _images_in(source) if source.is_dir() else _lines_of(source):
        unique = entry.id
        while unique in seen:
            seen[entry.id] += 1
            unique = f"{entry.id}#{seen[entry.id]}"
        seen[unique] = 1
        yield replace(entry, id=unique)


def _images_in(folder: Path) -> Iterator[Entry]:
    for file in sorted(folder.rglob("*")):
        name = file.relative_to(folder)
        is_hidden = any(part.startswith(".") for part in name.parts)
        if file.suffix.lower() in _IMAGE_SUFFIXES and not is_hidden and not file.is_dir():
            yield Entry(name.as_posix(), {"image": f"./{name}"}, folder)


def _lines_of(file: Path) -> Iterator[Entry]:
    with file.open("rb") as raw:
        is_wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as PowerShell writes
    with file.open(encoding="utf-16" if is_wide else "utf-8-sig", errors="surrogateescape") as lines:
        for number, line in enumerate(_as_lines(lines), start=1):
            if line.strip():
                yield Entry(*_parse(line, number), file.parent)


def _as_lines(file: TextIO) -> Iterable[str]:
    """A file that is one JSON array has a line for each item."""
    is_array = file.read(64).lstrip().startswith("[")
    file.seek(0)
    if is_array:
        with suppress(ValueError, RecursionError):
            return map(json.dumps, json.loads(file.read().encode()))
        file.seek(0)
    return file


def _parse(line: str, number: int) -> tuple[str | int, dict[str, Any] | str]:
    try:
        fields = json.loads(line.encode())
    except UnicodeError:
        return number, f"line {number} is not UTF-8"
    except (ValueError, RecursionError) as error:
        return number, f"line {number} is not JSON: {error}"
    if not isinstance(fields, dict):
        return number, f"line {number} is not a JSON object"
    id_ = next((fields[key] for key in ("id", "custom_id") if fields.get(key) is not None), number)
    body = fields.get("body")  # as in OpenAI's batch files
    # A table's empty cell is exported as a null, which must not undo the command's --prompt or --temperature.
    given = {key: value for key, value in (body if isinstance(body, dict) else fields).items() if value is not None}
    return id_ if isinstance(id_, str | int) else json.dumps(id_), given
