"""The commands of `trifocal`, and the parser of its command line."""

import argparse
import textwrap
from importlib import metadata

from trifocal.cli.batch_job.command import BATCH
from trifocal.cli.batch_job.run_batch import RUN_BATCH
from trifocal.cli.bench import BENCH
from trifocal.cli.flags import Command, add_flags
from trifocal.cli.multi_host import ROUTER, SHARD
from trifocal.cli.parser import CommandParser
from trifocal.cli.serve import SERVE
from trifocal.cli.vllm_flags import vllm_flags_for
from trifocal_router.options import flag

_OTHER_VLLM_FLAGS = """\
vLLM's other flags are accepted with a line in the log if they are not needed, and refused with
the reason if they cannot be honoured. docs/flags.md lists them."""

COMMANDS = [SERVE, BATCH, RUN_BATCH, SHARD, ROUTER, BENCH]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trifocal", description="An inference server for vision-language models.")
    parser.add_argument("--version", action="version", version=metadata.version("trifocal"))
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True, parser_class=CommandParser)
    for command in COMMANDS:
        vllm_flags = vllm_flags_for(command.flags)
        subparser = subparsers.add_parser(
            command.name,
            help=command.help,
            usage=_usage(command),
            description=_description(command),
            epilog=_OTHER_VLLM_FLAGS if vllm_flags else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        subparser.set_defaults(run=command.run)
        add_flags(subparser, [*command.flags, *vllm_flags])
    return parser


def _description(command: Command) -> str:
    examples = "".join(f"  {example}\n" for example in command.examples)
    return (f"For example:\n{examples}\n" if examples else "") + textwrap.fill(command.help, width=100)


def _usage(command: Command) -> str:
    words = ["%(prog)s"]
    for each in command.flags:
        value = each.metavar or each.name.upper()
        if each.is_positional:
            words.append(value if each.is_required else f"[{value}]")
        elif each.is_required:
            words.append(f"{flag(each.name)} {value}")
    return " ".join([*words, "[FLAG ...]"])
