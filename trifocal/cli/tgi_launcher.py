"""The `text-generation-launcher` command: `trifocal serve`, with TGI's flags, variables and defaults."""

import argparse
import ipaddress
import logging
import os
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

from huggingface_hub import constants as hub_settings
from pydantic import TypeAdapter

from trifocal.cli.main import add_http, failing_in_one_line
from trifocal.cli.serve import serve
from trifocal_router.options import OptionError, Options, flag
from trifocal_telemetry.logs import start_logging

logger = logging.getLogger(__name__)

DEFAULTS = {
    "hostname": "0.0.0.0",
    "max_best_of": 2,
    "max_stop_sequences": 4,
    "max_top_n_tokens": 5,
    "max_client_batch_size": 4,
    "max_media_bytes": 1 << 30,
    "cuda_memory_fraction": 1.0,
    "otlp_service_name": "text-generation-inference.router",
}
IGNORED = {
    "validation_workers": "their number follows from the cores",
    "waiting_served_ratio": "prompts are computed between tokens, within --max-stall-ms",
    "max_waiting_tokens": "prompts are computed between tokens, within --max-stall-ms",
    "max_batch_size": "a batch is bounded by --max-concurrent-requests and by the cache",
    "speculate": "there is no speculative decoding",
    "trust_remote_code": "a checkpoint's code is never run",
    "disable_custom_kernels": "the kernels follow from the device",
    "shard_uds_path": "the shards meet in a temporary folder",
    "master_addr": "the shards meet in a temporary folder",
    "master_port": "the shards meet in a temporary folder",
    "prometheus_port": "/metrics is on the main port",
    "usage_stats": "none are collected",
    "ngrok": "no tunnel is opened",
    "ngrok_authtoken": "no tunnel is opened",
    "ngrok_edge": "no tunnel is opened",
    "env": "the log and /info describe the device",
}
REFUSED = {
    "kv_cache_dtype": "the cache has the model's --dtype",
    "rope_scaling": "positions are scaled only as the checkpoint's config.json says",
    "rope_factor": "positions are scaled only as the checkpoint's config.json says",
    "lora_adapters": "--lora merges one adapter, for all requests",
    "watermark_gamma": "answers are never watermarked",
    "watermark_delta": "answers are never watermarked",
    "tokenizer_config_path": "put the file in a folder with the model, and name that in --model-id",
    "weights_cache_override": "name the weights' folder in --model-id",
}
_SWITCHES = "trust_remote_code", "disable_custom_kernels", "ngrok", "env"
_SHORT = {"env": ["-e"]}
# Where a flag's variable is not just its own name. Later ones win.
_VARIABLES = {
    "max_input_tokens": ["MAX_INPUT_LENGTH", "MAX_INPUT_TOKENS"],
    "max_media_bytes": ["MAX_IMAGE_FETCH_SIZE", "MAX_MEDIA_BYTES"],
    "prefill_logprobs": ["ENABLE_PREFILL_LOGPROBS"],
    "origins": [],  # read apart, since a repeated flag would add to it
    "env": [],
    "help": [],
    "version": [],
}
_LOG_LEVELS = {"trace": "DEBUG", "debug": "DEBUG", "warn": "WARNING", "warning": "WARNING", "error": "ERROR"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="text-generation-launcher",
        usage="%(prog)s [FLAG ...]",
        description="Serve a model with Trifocal, as TGI is started. Each --some-flag is also the variable SOME_FLAG.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-V", "--version", action="version", version=f"trifocal {metadata.version('trifocal')}")
    add_http(parser)
    Options.add_flags(parser, lambda name: name not in ("cors_allow_origin", "prefill_logprobs"))
    add("--cors-allow-origin", dest="origins", action="append", help="Repeated, or with commas. Default: any.")
    add("--enable-prefill-logprobs", dest="prefill_logprobs", action="store_true", help="For `decoder_input_details`.")
    add("--sharded", type=_truth, metavar="true|false", help="False is --num-shard 1.")
    add("--cuda-graphs", metavar="N,...", help="0 is --enforce-eager. Other sizes are ignored.")
    add("--huggingface-hub-cache", metavar="FOLDER", help="Where models are kept. Default: HF_HOME/hub.")
    add("--log-level", default="info", help="trace, debug, info, warn or error. Default: info.")
    for name, kind, other in [
        ("port", int, "-p"),
        ("graceful_termination_timeout", float, "-g"),
        ("max_input_tokens", int, "--max-input-length"),
    ]:
        add(other, dest=name, type=kind, default=argparse.SUPPRESS, metavar="N", help=f"The same as {flag(name)}.")
    for verdict, reasons in ("Ignored", IGNORED), ("Refused", REFUSED):
        for name, reason in reasons.items():
            form: dict[str, Any] = {"action": "store_true"} if name in _SWITCHES else {"metavar": "VALUE"}
            add(*_SHORT.get(name, []), flag(name), help=f"{verdict}: {reason}.", **form)
    for action in parser._actions:
        if action.dest in DEFAULTS:
            action.default = DEFAULTS[action.dest]
            action.help = f"{str(action.help).partition(' Default: ')[0]} Default: {action.default}."
    return parser


def parse(
    parser: argparse.ArgumentParser, words: Sequence[str] | None, environ: Mapping[str, str]
) -> argparse.Namespace:
    """A flag wins over its variable. An empty variable is unset, but an empty key must not open the server."""
    for action in parser._actions:
        for variable in _VARIABLES.get(action.dest, [action.dest.upper()]):
            value = environ.get(variable)
            if value is None or (not value and variable != "API_KEY"):
                continue
            if variable == "HOSTNAME" and not _is_address(value):
                continue  # Docker and shells set it to the machine's name
            try:
                kind = _truth if action.nargs == 0 else action.type if callable(action.type) else str
                action.default = kind(value)
            except ValueError:
                raise OptionError(f"{variable}={value!r} is no valid value for {action.option_strings[0]}") from None
    arguments = parser.parse_args(words)
    arguments.cors_allow_origin = ",".join(arguments.origins or [environ.get("CORS_ALLOW_ORIGIN") or "*"])
    return arguments


def options_of(arguments: argparse.Namespace) -> Options:
    for name, advice in REFUSED.items():
        if getattr(arguments, name):
            raise OptionError(f"{flag(name)} ({name.upper()}) would change answers, and is not supported: {advice}")
    for name, reason in IGNORED.items():
        if getattr(arguments, name):
            logger.warning("%s is ignored: %s", flag(name), reason)
    if arguments.cuda_graphs == "0":
        arguments.enforce_eager = True
    elif arguments.cuda_graphs:
        logger.warning("--cuda-graphs is ignored unless it is 0: the sizes are chosen at warm-up")
    if arguments.sharded is False:
        arguments.num_shard = 1
    return Options.from_flags(arguments)


def main() -> None:
    parser = build_parser()
    with failing_in_one_line(parser):
        arguments = parse(parser, None, os.environ)
        level = arguments.log_level.lower().partition(",")[0]  # TGI takes `info,some_module=debug`
        start_logging("trifocal", _LOG_LEVELS.get(level, "INFO"), arguments.json_output)
        if arguments.huggingface_hub_cache:  # the library has read its variables by now
            hub_settings.HF_HUB_CACHE = os.path.expanduser(arguments.huggingface_hub_cache)
        serve(options_of(arguments), arguments.hostname, arguments.port, arguments.graceful_termination_timeout)


def _truth(text: str) -> bool:
    return TypeAdapter(bool).validate_python(text)


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return True
