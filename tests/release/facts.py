"""What a release offers, as a set of facts. A later version may add facts, but must keep every one."""

import json
import re
import tomllib
from collections import defaultdict
from typing import NamedTuple

# Clients branch on the values of these fields, so their values are pinned beside their types.
_ENUMERATED = re.compile(r"(^|\.)(object|role|type|code|param|error_type|finish_reason|router|stages\[\]\.name)$")
# The keys of these objects are tokens, not names of fields.
_KEYED_BY_TOKEN = re.compile(r"(prompt_logprobs|choices\[\]\.logprobs\.top_logprobs)\[\]$")
_JSON_TYPES = {dict: "object", list: "array", str: "string", int: "integer", float: "number", bool: "boolean"}


class Fact(NamedTuple):
    topic: str  # flags
    subject: str  # trifocal serve
    name: str  # --port
    value: str  # default 3000

    def __str__(self):
        return f"{self.subject}: {self.name}: {self.value}"


def json_fields(value, path=""):
    """Yield (path, JSON type) for a value and for everything in it."""
    yield path or "(body)", _JSON_TYPES.get(type(value), "null")
    if isinstance(value, str) and _ENUMERATED.search(path):
        yield path, f"= {value}"
    elif isinstance(value, list):
        for item in value:
            yield from json_fields(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            name = "*" if _KEYED_BY_TOKEN.search(path) else key
            yield from json_fields(item, f"{path}.{name}".removeprefix("."))


def write_facts(file, facts):
    tables = defaultdict(lambda: defaultdict(list))
    for fact in sorted(facts):
        tables[fact.topic, fact.subject][fact.name].append(fact.value)
    lines = ["# Written by `python -m tests.release.record`. Every value here must stay; others may be added."]
    for (topic, subject), table in tables.items():
        lines += ["", f"[{topic}.{json.dumps(subject)}]"]
        lines += [f"{json.dumps(name)} = {json.dumps(values)}" for name, values in table.items()]
    file.write_text("\n".join(lines) + "\n")


def read_facts(file):
    return {
        Fact(topic, subject, name, value)
        for topic, subjects in tomllib.loads(file.read_text()).items()
        for subject, table in subjects.items()
        for name, values in table.items()
        for value in values
    }
