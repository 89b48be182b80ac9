"""The `trifocal` command. It imports little at first, so that a server's shard can start beside the other imports."""

import logging
import sys
from contextlib import nullcontext

from trifocal.runtime.processes import standby_shard
from trifocal_telemetry.heap import lasting_objects
from trifocal_telemetry.logs import start_logging

logger = logging.getLogger(__name__)


def main() -> None:
    with standby_shard() if sys.argv[1:2] == ["serve"] else nullcontext():
        _run_command()


def _run_command() -> None:
    with lasting_objects():
        from trifocal.cli.commands import build_parser
        from trifocal.cli.errors import failing_in_one_line
        from trifocal.cli.flags import options_from

    parser = build_parser()
    arguments = parser.parse_args()
    start_logging("trifocal", arguments.log_level.upper(), arguments.json_output)
    for note in arguments.translation.notes:
        logger.info("%s", note)
    with failing_in_one_line(parser, arguments.translation.given_as):
        arguments.run(options_from(arguments), arguments)
