"""The `trifocal` command."""

import argparse
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from trifocal.cli import bench
from trifocal.cli.batch import BatchError, run_batch
from trifocal.cli.serve import ListenError, serve
from trifocal.runtime.launcher import resolve
from trifocal.runtime.processes import shard_command
from trifocal.runtime.supervisor import RemoteShards
from trifocal_proto import TOKEN_VARIABLE
from trifocal_router.errors import InvalidRequestError, UnavailableError
from trifocal_router.model_files import CheckpointError
from trifocal_router.options import OptionError, Options, is_for_http
from trifocal_router.params import Params
from trifocal_router.telemetry import outcome
from trifocal_telemetry.logs import start_logging

_SHARD_OPTIONS = "model_id", "revision", "lora", "device", "dtype", "otlp_endpoint", "otlp_service_name", "json_output"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trifocal", description="An inference server for vision-language models.")
    parser.add_argument("--version", action="version", version=metadata.version("trifocal"))
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(name: str, run: Callable[[Options, argparse.Namespace], None], text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        added.set_defaults(run=run)
        added.add_argument("--log-level", default="info", choices=["debug", "info", "warning", "error"], type=str.lower)
        return added

    server = command("serve", _serve, "Serve a model over HTTP.")
    add_http(server)
    Options.add_flags(server)

    batch = command("batch", _batch, "Answer a folder of images, or a JSONL of requests.")
    batch.add_argument("input", type=Path, help="A folder of images, or a JSONL file.")
    batch.add_argument("-o", "--output", type=Path, required=True, help="A JSONL file. If it exists, the run resumes.")
    batch.add_argument("--prompt", help="The question about each image, and for lines that have none.")
    batch.add_argument("--num-beams", type=int, default=1, metavar="N", help="Above 1, use beam search. Default: 1.")
    batch.add_argument("--max-tokens", type=int, default=256, metavar="N", help="In each answer. Default: 256.")
    batch.add_argument("--temperature", type=float, default=0.0, help="0 is greedy. Default: 0.")
    Options.add_flags(batch, lambda name: not is_for_http(name))

    shard = command("shard", _shard, f"Run one rank, as under torchrun, for a router that has {TOKEN_VARIABLE}.")
    _add_address(shard, 5000, "Of this host's first rank; the others take the ports after it.")
    shard.add_argument("--tls-cert", type=Path, help="A PEM certificate chain, for TLS.")
    shard.add_argument("--tls-key", type=Path, help="Its private key.")
    Options.add_flags(shard, lambda name: name in _SHARD_OPTIONS)

    router = command("router", _router, "Serve HTTP from shards that run elsewhere.")
    add_http(router)
    router.add_argument("--shards", required=True, metavar="HOST:PORT,...", help="Every rank, in any order.")
    router.add_argument("--tls-ca", type=Path, help="Use TLS, and trust the PEM certificates in this file.")
    Options.add_flags(router, lambda name: name not in ("lora", "device", "dtype", "num_shard"))

    bench.add_flags(command("bench", _bench, "Measure any OpenAI-style server under load."))
    return parser


def add_http(parser: argparse.ArgumentParser) -> None:
    _add_address(parser, 3000, "0 takes any free port.")
    text = "The seconds that running requests get after SIGTERM. Default: 90."
    parser.add_argument("--graceful-termination-timeout", type=float, default=90, metavar="N", help=text)


def _add_address(parser: argparse.ArgumentParser, port: int, text: str) -> None:
    parser.add_argument("--hostname", default="127.0.0.1", help="The address to listen on. Default: 127.0.0.1.")
    parser.add_argument("--port", type=int, default=port, help=f"{text} Default: {port}.")


def main() -> None:
    parser = build_parser()
    arguments = parser.parse_args()
    start_logging("trifocal", arguments.log_level.upper(), arguments.json_output)
    with failing_in_one_line(parser):
        arguments.run(Options.from_flags(arguments), arguments)


@contextmanager
def failing_in_one_line(parser: argparse.ArgumentParser) -> Iterator[None]:
    try:
        yield
    except (InvalidRequestError, OptionError) as error:
        parser.error(str(error))
    except (BatchError, CheckpointError, ListenError, UnavailableError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _serve(options: Options, arguments: argparse.Namespace) -> None:
    serve(options, arguments.hostname, arguments.port, arguments.graceful_termination_timeout)


def _batch(options: Options, arguments: argparse.Namespace) -> None:
    Params(max_tokens=arguments.max_tokens, temperature=arguments.temperature, beam_width=arguments.num_beams)
    defaults = {"prompt": arguments.prompt, "max_tokens": arguments.max_tokens, "temperature": arguments.temperature}
    if arguments.num_beams > 1:
        defaults |= {"use_beam_search": True, "n": arguments.num_beams}
    outcome.logger.setLevel(logging.WARNING)  # a line for each request would bury the progress bar
    if not run_batch(options, arguments.input, arguments.output, defaults):
        sys.exit(3)


def _bench(options: Options, arguments: argparse.Namespace) -> None:
    bench.run_bench(arguments)


def _shard(options: Options, arguments: argparse.Namespace) -> None:
    _require_token_and_model(options)
    if bool(arguments.tls_cert) != bool(arguments.tls_key):
        raise OptionError("--tls-cert and --tls-key go together")
    options, checkpoint = resolve(replace(options, num_shard=int(os.environ.get("WORLD_SIZE", 1))))
    host = f"[{arguments.hostname}]" if ":" in arguments.hostname else arguments.hostname
    command = shard_command(options, checkpoint, f"{host}:{arguments.port + int(os.environ.get('LOCAL_RANK', 0))}")
    if arguments.tls_cert:
        command += [f"--tls-cert={arguments.tls_cert}", f"--tls-key={arguments.tls_key}"]
    os.execv(command[0], command)


def _router(options: Options, arguments: argparse.Namespace) -> None:
    _require_token_and_model(options)
    addresses = [address.strip() for address in arguments.shards.split(",")]
    if not all(re.fullmatch(r".+:\d+", address) for address in addresses):
        raise OptionError(f"--shards must be HOST:PORT,HOST:PORT,..., not {arguments.shards!r}")
    certificates = arguments.tls_ca.read_bytes() if arguments.tls_ca else None
    remote = RemoteShards(addresses, os.environ[TOKEN_VARIABLE], certificates)
    serve(options, arguments.hostname, arguments.port, arguments.graceful_termination_timeout, remote)


def _require_token_and_model(options: Options) -> None:
    if not os.environ.get(TOKEN_VARIABLE):
        raise OptionError(f"set {TOKEN_VARIABLE} to one secret for the router and all shards")
    if options.model_id is None:
        raise OptionError("give the router and all shards the same --model-id")
