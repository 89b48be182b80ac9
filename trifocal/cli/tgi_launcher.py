"""The `text-generation-launcher` command: `trifocal serve`, with TGI's flags, variables and defaults."""

import argparse
import ipaddress
import logging
import os
from importlib import metadata
from typing import Any

from huggingface_hub import constants as hub_settings

from trifocal.cli.errors import failing_in_one_line
from trifocal.cli.flags import add_flags, options_from
from trifocal.cli.serve import serve
from trifocal.cli.tgi_flags import FLAGS, IGNORED, REFUSED, boolean
from trifocal_router.options import OptionError, Options, flag
from trifocal_telemetry.logs import start_logging

logger = logging.getLogger(__name__)

# Where a flag's variable is not just its own name in capitals. Later ones win.
_VARIABLES = {
    "max_input_tokens": ["MAX_INPUT_LENGTH", "MAX_INPUT_TOKENS"],
    "max_media_bytes": ["MAX_IMAGE_FETCH_SIZE", "MAX_MEDIA_BYTES"],
    # These three are read apart, since a repeated flag would add to its variable.
    "api_key": [],
    "cors_allow_origin": [],
    "lora_modules": [],
    "env": [],
}
_LOG_LEVELS = {"trace": "DEBUG", "debug": "DEBUG", "warn": "WARNING", "warning": "WARNING", "error": "ERROR"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="text-generation-launcher",
        usage="%(prog)s [FLAG ...]",
        description="Serve a model with Trifocal, as TGI is started. Each --some-flag is also the variable SOME_FLAG.",
        allow_abbrev=False,
    )
    parser.add_argument("-V", "--version", action="version", version=f"trifocal {metadata.version('trifocal')}")
    add_flags(parser, FLAGS)
    return parser


def main() -> None:
    parser = build_parser()
    with failing_in_one_line(parser):
        parser.set_defaults(**_values_from_environment())  # so that a flag wins over its variable
        arguments = parser.parse_args()
        level, _, _ = arguments.log_level.lower().partition(",")  # TGI takes `info,some_module=debug`
        start_logging("trifocal", _LOG_LEVELS.get(level, "INFO"), arguments.json_output)
        if arguments.huggingface_hub_cache:  # the library has read its variables by now
            hub_settings.HF_HUB_CACHE = os.path.expanduser(arguments.huggingface_hub_cache)
        _check_unsupported(arguments)
        serve(_translate(arguments), arguments.hostname, arguments.port, arguments.graceful_termination_timeout)


def _values_from_environment() -> dict[str, Any]:
    """Return the value of each flag whose variable is set, by the flag's name."""
    values = {}
    for each in FLAGS:
        convert = boolean if each.kind is bool else each.kind
        for variable in _VARIABLES.get(each.name, [each.name.upper()]):
            text = _read_variable(variable)
            if text is None:
                continue
            try:
                values[each.name] = convert(text)
            except ValueError:
                raise OptionError(f"{variable}={text!r} is no valid value for {flag(each.name)}") from None
    return values


def _read_variable(variable: str) -> str | None:
    """Return a variable's text, or None if it is unset or counts as unset."""
    text = os.environ.get(variable)
    if variable == "API_KEY":
        return text  # an empty key must be refused, and not open the server
    if not text:
        return None
    if variable == "HOSTNAME" and not _is_address(text):
        return None  # Docker and shells set it to the machine's name
    return text


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return True


def _check_unsupported(arguments: argparse.Namespace) -> None:
    """Raise for a flag that would change answers, and warn of each that has no effect."""
    for name, advice in REFUSED.items():
        if getattr(arguments, name):
            raise OptionError(f"{flag(name)} ({name.upper()}) would change answers, and is not supported: {advice}")
    for name, reason in IGNORED.items():
        if getattr(arguments, name):
            logger.warning("%s is ignored: %s", flag(name), reason)
    if arguments.cuda_graphs and arguments.cuda_graphs != "0":
        logger.warning("--cuda-graphs is ignored unless it is 0: the sizes are chosen at warm-up")


def _translate(arguments: argparse.Namespace) -> Options:
    """Return the options that the launcher's flags stand for."""
    origins = arguments.cors_allow_origin or [_read_variable("CORS_ALLOW_ORIGIN") or "*"]
    arguments.cors_allow_origin = ",".join(origins)
    arguments.api_key = arguments.api_key or _read_variable("API_KEY")
    arguments.lora_modules = arguments.lora_modules or _read_variable("LORA_MODULES")
    arguments.prefill_logprobs = arguments.enable_prefill_logprobs
    if arguments.cuda_graphs == "0":
        arguments.enforce_eager = True
    if arguments.sharded is False:
        arguments.num_shard = 1
    return options_from(arguments)
