"""The Jinja environment of chat templates, with the settings, tags and functions that transformers gives them."""

import json
import re
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from trifocal_models.loading.checkpoint import CheckpointError

_ESCAPED_IN_ASCII = re.compile("[^\x00-\x7e\ud800-\udfff]")  # surrogates are masks (`masking.py`), and must stay


class CompiledTemplate(NamedTuple):
    template: jinja2.Template
    variables: set[str]  # that it reads


class _GenerationTag(Extension):
    """`{% generation %}` marks an answer for training. In a prompt it is only its body, in a scope of its own."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def compile_template(source: str) -> CompiledTemplate:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = _strftime_now
    try:
        variables = meta.find_undeclared_variables(environment.parse(source))
        return CompiledTemplate(environment.from_string(source), variables)
    except jinja2.TemplateError as error:
        raise CheckpointError(f"the chat template is not valid: {error}") from error


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys)
    if ensure_ascii:
        return _ESCAPED_IN_ASCII.sub(lambda character: json.dumps(character[0])[1:-1], text)
    return text


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
