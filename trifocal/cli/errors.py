"""How a command fails: with one line and an exit status, and no traceback."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from trifocal_router.errors import InvalidRequestError, UnavailableError
from trifocal_router.model_files import CheckpointError
from trifocal_router.options import OptionError


class CommandError(Exception):
    """A command cannot start or go on. The message is one line, fit to show to the user."""


@contextmanager
def failing_in_one_line(parser: argparse.ArgumentParser) -> Iterator[None]:
    """Exit with status 2 for a wrong flag, 1 for any other failure that is no bug, and 130 for Ctrl-C."""
    try:
        yield
    except (InvalidRequestError, OptionError) as error:
        parser.error(str(error))
    except (CommandError, CheckpointError, UnavailableError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
