"""`trifocal shard` and `trifocal router`: the two halves of `trifocal serve`, for a model that spans several hosts."""

import argparse
import os
import re
from dataclasses import replace
from pathlib import Path

from trifocal.cli.flags import LOG_LEVEL, OPTION_FLAGS, Command, Flag
from trifocal.cli.serve import HOSTNAME, SERVER_FLAGS, host_and_port, serve
from trifocal.runtime.launcher import resolve
from trifocal.runtime.processes import shard_command
from trifocal.runtime.supervisor import RemoteShards
from trifocal_proto import TOKEN_VARIABLE
from trifocal_router.options import OptionError, Options
from trifocal_telemetry.cores import thread_variables

_SHARD_ONLY_OPTIONS = {"lora", "device", "dtype"}
_SHARED_OPTIONS = {
    "model_id",
    "revision",
    "download_dir",
    "lora_modules",
    "lora_adapters",
    "otlp_endpoint",
    "otlp_service_name",
    "json_output",
}
_NOT_ROUTER_OPTIONS = _SHARD_ONLY_OPTIONS | {"num_shard"}  # torchrun sets the number of shards


def _run_shard(options: Options, arguments: argparse.Namespace) -> None:
    """Download the model, and then replace this process with the shard's."""
    _require_token_and_model(options)
    if bool(arguments.tls_cert) != bool(arguments.tls_key):
        raise OptionError("--tls-cert and --tls-key go together")
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    options, checkpoint = resolve(replace(options, num_shard=world_size))
    port = arguments.port + int(os.environ.get("LOCAL_RANK", 0))
    command = shard_command(options, checkpoint, host_and_port(arguments.hostname, port))
    if arguments.tls_cert:
        command += [f"--tls-cert={arguments.tls_cert}", f"--tls-key={arguments.tls_key}"]
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    os.environ.update(thread_variables(local_ranks))
    os.execv(command[0], command)


def _run_router(options: Options, arguments: argparse.Namespace) -> None:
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


SHARD = Command(
    "shard",
    f"Run one rank, as under torchrun, for a router that has the same `{TOKEN_VARIABLE}`.",
    [
        replace(HOSTNAME, group=None),
        Flag("port", "The port of this host's first rank. The others take the ports after it.", int, 5000, metavar="N"),
        Flag(
            "tls_cert", "Use TLS, with this PEM certificate chain for the name that the router has for the host.", Path
        ),
        Flag("tls_key", "The certificate's private key.", Path),
        *(each for each in OPTION_FLAGS if each.name in _SHARD_ONLY_OPTIONS | _SHARED_OPTIONS),
        LOG_LEVEL,
    ],
    _run_shard,
)
ROUTER = Command(
    "router",
    "Serve HTTP from shards that run elsewhere.",
    [
        Flag("shards", "Every rank's address, in any order.", metavar="HOST:PORT,...", is_required=True),
        Flag("tls_ca", "Use TLS, and trust the PEM certificates in this file.", Path),
        *SERVER_FLAGS,
        *(each for each in OPTION_FLAGS if each.name not in _NOT_ROUTER_OPTIONS),
        LOG_LEVEL,
    ],
    _run_router,
)
