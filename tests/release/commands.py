"""The facts of the commands: console scripts, flags and environment variables.

Commands are reached through the scripts in pyproject.toml, and run in this process up to where they would serve.
"""

import argparse
import io
import logging
import os
import pkgutil
import runpy
import sys
import tempfile
import tomllib
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from unittest.mock import patch

from huggingface_hub import constants as hub_settings
from opentelemetry import trace

import trifocal
from tests.release.facts import Fact
from tests.support.collector import collecting
from trifocal_telemetry.tracing import start_tracing

_LAUNCHER = "text-generation-launcher"
# The launcher's flags for which "7" is no valid value, or one with no effect.
_SAMPLE_VALUES = {
    "--hostname": "localhost",
    "--log-level": "error",
    "--cuda-memory-fraction": "0.5",
    "--max-video-tokens": "64",
    "--sharded": "false",
    "--cuda-graphs": "0",
    "--quantize": "int8",  # which is pinned, and no longer its last choice
}
_OTHER_VARIABLES = {"--max-media-bytes": ["MAX_IMAGE_FETCH_SIZE"]}


def command_facts(model):
    project = tomllib.loads((Path(trifocal.__file__).parents[1] / "pyproject.toml").read_text())["project"]
    scripts = {name: pkgutil.resolve_name(target) for name, target in project["scripts"].items()}
    for extra in project["optional-dependencies"]:
        yield Fact("installation", project["name"], "extras", extra)
    for name, main in scripts.items():
        yield Fact("installation", project["name"], "console scripts", name)
        yield from _flag_facts(name, _parser_of(main))
    if _LAUNCHER in scripts:
        yield from _launcher_variables(scripts[_LAUNCHER])
    if "trifocal" in scripts:
        yield from _shard_variables(scripts["trifocal"], model)
    yield from _tracing_variables()
    yield from _kernel_cache_variables()


def _parser_of(main):
    with (
        patch.dict(os.environ, clear=True),
        patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse_args,
        suppress(SystemExit),
    ):
        main()
    return parse_args.call_args.args[0]


def _flag_facts(command, parser):
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _flag_facts(f"{command} {name}", subparser)
            continue
        values = [f"= {choice}" for choice in action.choices or ()]
        if action.nargs == 0:
            values.append("switch")
        else:
            values.append(action.type.__name__ if action.type in (int, float) else "text")
        if not action.required and action.default != argparse.SUPPRESS:
            values.append(f"default {action.default}")
        for name in action.option_strings or [f"(argument {positionals.index(action) + 1})"]:
            yield from (Fact("flags", command, name, value) for value in values)


@contextmanager
def _command_line(main, words, variables):
    """Give a command these words and only these variables. Yields the mock that stands for its `start_logging`."""
    with (
        patch.object(sys, "argv", ["command", *words]),
        patch.dict(os.environ, variables, clear=True),
        patch.object(sys.modules[main.__module__], "start_logging") as start_logging,
        suppress(SystemExit),
    ):
        yield start_logging


def _launch(main, words=(), **variables):
    """Return everything that the launcher has decided or said by the time it would serve."""
    with (
        patch.object(sys.modules[main.__module__], "serve") as serve,
        patch.object(hub_settings, "HF_HUB_CACHE", "unset"),
        patch.object(logging.Logger, "warning") as warn,
        redirect_stderr(io.StringIO()) as errors,
    ):
        with _command_line(main, words, variables) as start_logging:
            main()
        return serve.call_args, start_logging.call_args, warn.call_args, errors.getvalue(), hub_settings.HF_HUB_CACHE


def _launcher_variables(main):
    """A variable counts if it changes the launch, and changes it exactly as its flag does."""
    plain_launch = _launch(main)
    for flag, action in _parser_of(main)._option_string_actions.items():
        if flag in ("--help", "--version") or not flag.startswith("--"):
            continue
        others = ["--num-shard=2"] if flag == "--sharded" else []
        if action.nargs == 0:
            value = "false" if flag.startswith("--no-") else "true"
            word = flag
        else:
            value = _SAMPLE_VALUES.get(flag, action.choices[-1] if action.choices else "7")
            word = f"{flag}={value}"
        with_flag = _launch(main, [*others, word])
        if with_flag == (_launch(main, others) if others else plain_launch):
            continue
        own_variable = flag.removeprefix("--no-").lstrip("-").replace("-", "_").upper()
        for variable in [own_variable, *_OTHER_VARIABLES.get(flag, [])]:
            if _launch(main, others, **{variable: value}) == with_flag:
                yield Fact("variables", _LAUNCHER, f"{variable}={value}", f"acts as {word}")


def _shard_variables(main, model):
    def shard_command(**variables):
        words = ["shard", f"--model-id={model}", "--device=cpu", "--port=7000"]
        with patch("os.execv") as execv, redirect_stderr(io.StringIO()), _command_line(main, words, variables):
            main()
        return " ".join(execv.call_args.args[1]) if execv.called else ""

    token = {"TRIFOCAL_SHARD_TOKEN": "secret"}
    if shard_command(**token) and not shard_command():
        yield Fact("variables", "trifocal shard", "TRIFOCAL_SHARD_TOKEN", "lets it start")
    if ":7001" in shard_command(**token, LOCAL_RANK="1"):
        yield Fact("variables", "trifocal shard", "LOCAL_RANK", "is added to --port")
    if shard_command(**token, WORLD_SIZE="2") and not shard_command(**token, WORLD_SIZE="3"):
        yield Fact("variables", "trifocal shard", "WORLD_SIZE", "must suit the model's heads")


def _tracing_variables():
    def exported_services(**variables):
        """Return the service's name in each span that reaches the collector."""
        collector.exports.clear()
        library_log = logging.getLogger("opentelemetry")
        with (
            patch.dict(os.environ, variables, clear=True),
            patch.object(trace, "get_tracer_provider", trace.ProxyTracerProvider),
            patch.object(trace, "set_tracer_provider") as set_provider,  # which a process may call only once
            patch.multiple(library_log, handlers=[], propagate=True),
        ):
            start_tracing(None, None)
        if set_provider.called:
            provider = set_provider.call_args.args[0]
            provider.get_tracer("test").start_span("test").end()
            provider.shutdown()
        return [span.attributes["service.name"] for span in collector.spans()]

    with collecting() as collector:
        for prefix in "OTEL_EXPORTER_OTLP", "OTEL_EXPORTER_OTLP_TRACES":
            if exported_services(**{f"{prefix}_ENDPOINT": collector.grpc_url}) == ["trifocal"]:
                yield Fact("variables", "trifocal", f"{prefix}_ENDPOINT", "names the collector")
            over_http = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_url, f"{prefix}_PROTOCOL": "http/protobuf"}
            if exported_services(**over_http):
                yield Fact("variables", "trifocal", f"{prefix}_PROTOCOL", "chooses HTTP")
        traced = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.grpc_url}
        if exported_services(**traced, OTEL_SERVICE_NAME="mine") == ["mine"]:
            yield Fact("variables", "trifocal", "OTEL_SERVICE_NAME", "names the service")
        if not exported_services(**traced, OTEL_TRACES_EXPORTER="none"):
            yield Fact("variables", "trifocal", "OTEL_TRACES_EXPORTER", "turns tracing off if it is none")


def _kernel_cache_variables():
    """The module that chooses the folder runs again under each variable. To watch a kernel compile takes too long."""
    from numba import config

    for variable in "XDG_CACHE_HOME", "NUMBA_CACHE_DIR":
        with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, {"NUMBA_CACHE_DIR": "", variable: folder}):
            config.reload_config()
            constants = runpy.run_path(pkgutil.resolve_name("trifocal_kernels.cpu.jit").__file__).values()
        config.reload_config()
        if any(str(value).startswith(folder) for value in constants):
            yield Fact("variables", "trifocal", variable, "holds the compiled kernels")
