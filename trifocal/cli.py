"""The `trifocal` command."""

import argparse
import logging
import sys
from importlib import metadata

from trifocal.options import Options
from trifocal.server import ListenError, serve
from trifocal_router.errors import UnavailableError
from trifocal_router.model_files import CheckpointError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trifocal", description="An inference server for vision-language models.")
    parser.add_argument("--version", action="version", version=metadata.version("trifocal"))
    commands = parser.add_subparsers(dest="command", required=True)
    server = commands.add_parser("serve", help="Serve a model over HTTP.", allow_abbrev=False)
    server.add_argument("--hostname", default="127.0.0.1", help="The address to listen on. Default: 127.0.0.1.")
    server.add_argument("--port", type=int, default=3000, help="0 takes any free port. Default: 3000.")
    Options.add_flags(server)
    return parser


def main() -> None:
    parser = build_parser()
    arguments = parser.parse_args()
    try:
        options = Options.from_flags(arguments)
    except ValueError as error:
        parser.error(str(error))
    logging.basicConfig(format="%(asctime)s %(levelname)s router: %(message)s", datefmt="%X")
    for package in "trifocal", "trifocal_router", "trifocal_models":
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        serve(options, arguments.hostname, arguments.port)
    except (CheckpointError, ListenError, UnavailableError) as error:
        sys.exit(f"trifocal: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
