"""The `trifocal` command."""

import argparse
import logging
import sys
from importlib import metadata
from pathlib import Path

from trifocal.batch import BatchError, run_batch
from trifocal.options import Options
from trifocal.server import ListenError, serve
from trifocal_router.errors import UnavailableError
from trifocal_router.model_files import CheckpointError
from trifocal_router.request import Params


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trifocal", description="An inference server for vision-language models.")
    parser.add_argument("--version", action="version", version=metadata.version("trifocal"))
    commands = parser.add_subparsers(dest="command", required=True)

    server = commands.add_parser("serve", help="Serve a model over HTTP.", allow_abbrev=False)
    server.add_argument("--hostname", default="127.0.0.1", help="The address to listen on. Default: 127.0.0.1.")
    server.add_argument("--port", type=int, default=3000, help="0 takes any free port. Default: 3000.")
    Options.add_flags(server)

    batch = commands.add_parser("batch", help="Answer a folder of images, or a JSONL of requests.", allow_abbrev=False)
    batch.add_argument("input", type=Path, help="A folder of images, or a JSONL file.")
    batch.add_argument("-o", "--output", type=Path, required=True, help="A JSONL file. If it exists, the run resumes.")
    batch.add_argument("--prompt", help="The question about each image, and for lines that have none.")
    batch.add_argument("--num-beams", type=int, default=1, metavar="N", help="Above 1, use beam search. Default: 1.")
    batch.add_argument("--max-tokens", type=int, default=256, metavar="N", help="In each answer. Default: 256.")
    batch.add_argument("--temperature", type=float, default=0.0, help="0 is greedy. Default: 0.")
    Options.add_flags(batch)
    return parser


def main() -> None:
    parser = build_parser()
    arguments = parser.parse_args()
    try:
        options = Options.from_flags(arguments)
        if arguments.command == "batch":
            Params(max_tokens=arguments.max_tokens, temperature=arguments.temperature, beam_width=arguments.num_beams)
    except ValueError as error:
        parser.error(str(error))
    logging.basicConfig(format="%(asctime)s %(levelname)s router: %(message)s", datefmt="%X")
    for package in "trifocal", "trifocal_router", "trifocal_models":
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        if arguments.command == "serve":
            serve(options, arguments.hostname, arguments.port)
        else:
            sys.exit(0 if _batch(options, arguments) else 3)
    except (BatchError, CheckpointError, ListenError, UnavailableError, OSError) as error:
        sys.exit(f"trifocal: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _batch(options: Options, arguments: argparse.Namespace) -> bool:
    defaults = {"prompt": arguments.prompt, "max_tokens": arguments.max_tokens, "temperature": arguments.temperature}
    if arguments.num_beams > 1:
        defaults |= {"use_beam_search": True, "n": arguments.num_beams}
    return run_batch(options, arguments.input, arguments.output, defaults)
