"""What `trifocal batch` reads: a folder of images and documents, or a file with a JSON request on each line."""

import codecs
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from trifocal.cli.batch_job.folder import list_images
from trifocal.cli.batch_job.routes import Call, find_route, is_chat_url
from trifocal.offline.inputs import file_source
from trifocal_router.api.openai.request import ChatBody
from trifocal_router.engine import Engine
from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.documents.formats import DocumentFormat, format_of
from trifocal_router.intake.documents.opener import chosen_pages
from trifocal_router.intake.media.clock import Subject
from trifocal_router.pages import ALL_PAGES, PageChoice
from trifocal_router.request import FileSource, ImageItem, MediaItem, map_sources

EntryId = str | int

_ID_KEYS = "id", "custom_id"  # the first wins
_SHORTHAND_KEYS = {"prompt", "image", "images"}  # which stand for one user message
_OWN_KEYS = {*_ID_KEYS, *_SHORTHAND_KEYS, "file", "pages"}  # which are not passed on as a chat's fields
_ENVELOPE_KEYS = {"custom_id", "method", "url"}


class Envelope(NamedTuple):
    """What a line in OpenAI's batch format has around its `body`, as it was given."""

    custom_id: Any = None
    method: Any = None
    url: Any = None


@dataclass(frozen=True)
class Entry:
    """One file of a folder, or one line of a file."""

    id: EntryId
    folder: Path  # that its paths are relative to
    fields: dict[str, Any] = field(default_factory=dict)  # those of a body, or the shorthand for a chat's messages
    error: str = ""  # why it cannot be read
    envelope: Envelope | None = None

    @property
    def is_chat(self) -> bool:
        return self.envelope is None or is_chat_url(self.envelope.url)

    @property
    def lone_item(self) -> ImageItem | None:
        """The entry's file, if it has one alone and no `messages`. If that is a document, each page gets a line."""
        images = self._images()
        if self.error or not self.is_chat or "messages" in self.fields:
            return None
        if len(images) != 1 or not isinstance(images[0], str):
            return None
        return ImageItem(self._resolve_path(images[0]))

    @property
    def uses_file_key(self) -> bool:
        """Whether `file` gives the entry's files. Beside an `image`, it is the user's own note."""
        return self.fields.keys().isdisjoint({"image", "images"})

    def page_numbers(self, page_count: int) -> list[int]:
        """Return the pages that get a line, if the entry's file is a document with so many."""
        item = self.lone_item
        assert item
        choice = PageChoice.read(self.fields["pages"]) if "pages" in self.fields else item.pages or ALL_PAGES
        spans = chosen_pages(Subject(item, 1), choice, page_count)
        return sorted({number for span in spans for number in span})

    def to_call(self, engine: Engine, defaults: dict[str, Any]) -> Call:
        """Return the entry's call. `defaults` has a prompt and chat fields, for an entry with none of its own."""
        if self.error:
            raise InvalidRequestError(self.error)
        _, method, url = self.envelope or Envelope()
        route = find_route(method, url)
        call = route(engine, self._chat_fields(defaults.get("prompt")) if self.is_chat else self.fields, defaults)
        requests = [replace(each, prompt=map_sources(each.prompt, self._resolve_path)) for each in call.requests]
        return call._replace(requests=requests)

    def _chat_fields(self, default_prompt: str | None) -> dict[str, Any]:
        fields = {key: value for key, value in self.fields.items() if key not in _OWN_KEYS}
        if "messages" not in fields:
            fields["messages"] = [self._user_message(self.fields.get("prompt", default_prompt))]
        elif shorthand := self.fields.keys() & _SHORTHAND_KEYS:
            raise InvalidRequestError(f"`messages` cannot be combined with `{min(shorthand)}`")
        return fields

    def _images(self) -> list[Any]:
        """Return the files that the shorthand gives."""
        keys = ["file"] if self.uses_file_key else ["image", "images"]
        images = []
        for key in keys:
            given = self.fields.get(key, [])
            images += given if isinstance(given, list) else [given]
        return images

    def _resolve_path(self, url: Any) -> Any:
        """Return a URL or a data URI as it is, and anything else as a path from the entry's folder."""
        source = file_source(url)
        return self.folder / source if isinstance(source, Path) else source

    def _user_message(self, prompt: Any) -> dict[str, Any]:
        """Return the message that the shorthand stands for: the images, and then the prompt."""
        images = self._images()
        # Other keys are the user's own notes, unless one of them may be an image under a name that we do not know.
        unknown = self.fields.keys() - {*_ID_KEYS, *_SHORTHAND_KEYS, *ChatBody.model_fields}
        if unknown and not images:
            raise InvalidRequestError(f"the line has no `image`, but has the unknown key `{min(unknown)}`")
        if not isinstance(prompt, str):
            raise InvalidRequestError(
                "the line has neither `messages` nor a string `prompt`, and --prompt is not given"
            )
        if not all(isinstance(image, str) for image in images):
            raise InvalidRequestError("`image` or `file` must be a path, a URL or a data URI, or a list of them")
        image_parts = [{"type": "image_url", "image_url": image} for image in images]
        return {"role": "user", "content": [*image_parts, {"type": "text", "text": prompt}]}


def local_format(item: MediaItem) -> DocumentFormat | None:
    """Return the format of a file that may have pages, if that can be seen with no fetch and no wait."""
    source = item.source
    if not isinstance(source, FileSource) or (isinstance(source, Path) and not os.path.isfile(source)):
        return None
    return format_of(source)


def read_entries(source: Path, warn: Callable[[str], None] = lambda _: None) -> Iterator[Entry]:
    """Yield the entries of a folder or a file, with unique ids: the second entry with the id `a` becomes `a#2`.

    `warn` is told what is left out of a folder.
    """
    entries = _folder_entries(source, warn) if source.is_dir() else _file_entries(source)
    uses: Counter[EntryId] = Counter()
    for entry in entries:
        unique_id = entry.id
        while unique_id in uses:
            uses[entry.id] += 1
            unique_id = f"{entry.id}#{uses[entry.id]}"
        uses[unique_id] = 1
        yield replace(entry, id=unique_id)


def _folder_entries(folder: Path, warn: Callable[[str], None]) -> Iterator[Entry]:
    for name, error in list_images(folder, warn):
        yield Entry(name.as_posix(), folder, {"image": f"./{name}"}, error)


def _file_entries(file: Path) -> Iterator[Entry]:
    with file.open("rb") as raw:
        is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as PowerShell writes
    with file.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape") as text:
        for number, line in enumerate(_json_lines(text), start=1):
            if line.strip():
                yield _parse_line(line, number, file.parent)


def _json_lines(file: TextIO) -> Iterable[str]:
    """Return a file's lines or, if it is one JSON array, a line for each item."""
    is_array = file.read(64).lstrip().startswith("[")
    file.seek(0)
    if is_array:
        with suppress(ValueError, RecursionError):
            return map(json.dumps, json.loads(file.read().encode()))
        file.seek(0)
    return file


def _parse_line(line: str, number: int, folder: Path) -> Entry:
    def unreadable(reason: str) -> Entry:
        envelope = Envelope() if '"custom_id"' in line else None  # so that its reader finds the fields that it expects
        return Entry(number, folder, error=f"line {number} {reason}", envelope=envelope)

    try:
        fields = json.loads(line.encode())
    except UnicodeError:
        return unreadable("is not UTF-8")
    except (ValueError, RecursionError) as error:
        return unreadable(f"is not JSON: {error}")
    if not isinstance(fields, dict):
        return unreadable("is not a JSON object")

    entry_id = next((fields[key] for key in _ID_KEYS if fields.get(key) is not None), number)
    if not isinstance(entry_id, str | int):
        entry_id = json.dumps(entry_id)
    envelope = Envelope(fields.get("custom_id"), fields.get("method"), fields.get("url"))
    if isinstance(fields.get("body"), dict):
        return Entry(entry_id, folder, _without_nulls(fields["body"]), envelope=envelope)
    if fields.keys() - {"body"} == _ENVELOPE_KEYS:
        return Entry(entry_id, folder, error="`body` must be a JSON object", envelope=envelope)
    return Entry(entry_id, folder, _without_nulls(fields))


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop the nulls. A table's empty cell is exported as one, and must not undo --prompt or --temperature."""
    return {key: value for key, value in fields.items() if value is not None}
