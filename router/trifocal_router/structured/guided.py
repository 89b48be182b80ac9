"""Reads the fields of a body that say what the answer must look like: OpenAI's, vLLM's, and vLLM's older ones."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from trifocal_router.errors import InvalidRequestError
from trifocal_router.structured.formats import Format, read_schema

# vLLM's older fields, each with the key of `structured_outputs` that took its place.
_OLDER_FIELDS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "guided_whitespace_pattern": "whitespace_pattern",
    "guided_decoding_backend": "backend",
    "structural_tag": "structural_tag",
}
FORMAT_FIELDS = ("response_format", "structured_outputs", *_OLDER_FIELDS)

_CONSTRAINTS = ("response_format", "json", "json_object", "regex", "choice", "grammar", "structural_tag")
_JSON_OPTIONS = ("whitespace_pattern", "disable_any_whitespace", "disable_additional_properties")
_FLAGS = ("json_object", "disable_any_whitespace", "disable_additional_properties")
# These choose the library with which vLLM enforces a format, and not which answers fit it.
_BACKEND_KEYS = ("backend", "_backend", "backend_was_auto", "_backend_was_auto", "disable_fallback")
_KEYS = {*_CONSTRAINTS, *_JSON_OPTIONS, *_BACKEND_KEYS} - {"response_format"}
_MAX_QUOTED_CHARACTERS = 100
_MAX_CHOICES = 100_000


class _Setting(NamedTuple):
    key: str  # as in `structured_outputs`
    name: str  # as the request wrote it
    value: Any


def read_format(fields: Mapping[str, Any]) -> Format | None:
    """Return the format that the raw values of `FORMAT_FIELDS` ask for. None is the same as a field left out.

    The Python API's `guided_decoding`, which has the keys of `structured_outputs`, is read too.
    """
    settings = [setting for setting in _settings(fields) if _says_something(setting)]
    constraint = _only_one(settings, *_CONSTRAINTS)
    answer_format = _read_constraint(constraint) if constraint else None

    options = [setting for setting in settings if setting.key in _JSON_OPTIONS]
    if not options:
        return answer_format
    if answer_format is None or answer_format.schema is None:
        raise InvalidRequestError(f"`{options[0].name}` needs a JSON format, and the request has none")
    if whitespace := _only_one(options, "whitespace_pattern", "disable_any_whitespace"):
        pattern = _text(whitespace) if whitespace.key == "whitespace_pattern" else ""
        answer_format = replace(answer_format, whitespace=pattern)
    if any(option.key == "disable_additional_properties" for option in options):
        answer_format = replace(answer_format, closed_objects=True)
    return answer_format


def _settings(fields: Mapping[str, Any]) -> list[_Setting]:
    """Return the fields, and the keys of those that are objects of settings, as one list."""
    settings = [_Setting("response_format", "response_format", fields.get("response_format"))]
    for name in "structured_outputs", "guided_decoding":
        group = fields.get(name)
        if group is None:
            continue
        if not isinstance(group, Mapping):
            raise InvalidRequestError(f"`{name}` must be an object")
        for key, value in group.items():
            if key not in _KEYS:
                raise InvalidRequestError(
                    f"`{name}.{str(key)[:_MAX_QUOTED_CHARACTERS]}` is not known; "
                    "give one of `json`, `json_object`, `regex`, `choice` and `grammar`"
                )
            settings.append(_Setting(key, f"{name}.{key}", value))
    return settings + [_Setting(key, name, fields.get(name)) for name, key in _OLDER_FIELDS.items()]


def _says_something(setting: _Setting) -> bool:
    """Return whether the setting has a bearing on the answer."""
    if setting.value is None:
        return False
    if setting.key in _FLAGS:
        if not isinstance(setting.value, bool):
            raise InvalidRequestError(f"`{setting.name}` must be true or false")
        return setting.value
    if setting.key in _BACKEND_KEYS:
        if isinstance(setting.value, str) and ":" in setting.value:  # as in `xgrammar:disable-any-whitespace`
            raise InvalidRequestError(f"`{setting.name}` takes no options; give them in `structured_outputs`")
        return False
    if setting.key == "response_format":
        return not (isinstance(setting.value, Mapping) and setting.value.get("type") == "text")
    return True


def _only_one(settings: list[_Setting], *keys: str) -> _Setting | None:
    """Return the setting that has one of the keys, and refuse two."""
    found = [setting for setting in settings if setting.key in keys]
    if len(found) > 1:
        raise InvalidRequestError(f"`{found[0].name}` and `{found[1].name}` cannot be combined; give one of them")
    return found[0] if found else None


def _read_constraint(setting: _Setting) -> Format | None:
    match setting.key:
        case "response_format":
            return Format.read(setting.value, setting.name)
        case "json":
            return Format(read_schema(setting.value, setting.name))
        case "json_object":
            return Format({"type": "object"})
        case "regex":
            return Format(regex=_text(setting))
        case "choice":
            return Format(choices=_choices(setting))
        case "grammar":
            if not _text(setting).strip():
                raise InvalidRequestError(f"`{setting.name}` must not be empty")
            return Format(rules=setting.value)
    raise InvalidRequestError(f"`{setting.name}` is not supported; use `tools`, or a grammar in Lark")


def _text(setting: _Setting) -> str:
    if not isinstance(setting.value, str):
        raise InvalidRequestError(f"`{setting.name}` must be a string")
    _check_characters(setting.value, setting.name)
    return setting.value


def _choices(setting: _Setting) -> tuple[str, ...]:
    choices = setting.value
    if isinstance(choices, list | tuple) and len(choices) > _MAX_CHOICES:
        raise InvalidRequestError(f"`{setting.name}` may have at most {_MAX_CHOICES} strings. Given: {len(choices)}")
    if not isinstance(choices, list | tuple) or not choices or not all(isinstance(each, str) for each in choices):
        raise InvalidRequestError(f"`{setting.name}` must be a list of one or more strings")
    _check_characters("".join(choices), setting.name)
    return tuple(choices)


def _check_characters(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(f"`{name}` has half of a surrogate pair, which no answer can hold") from None
