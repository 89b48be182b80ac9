"""Names in the log, once each, the fields of requests that nobody defines. Often they are misspelt."""

import logging
import threading
from collections.abc import Iterable
from itertools import islice

logger = logging.getLogger(__name__)

# Clients choose the names, so all that they can add to the log and to memory is bounded.
_MAX_NAMES = 1024
_MAX_NAMES_AT_ONCE = 32
_MAX_NAME_LENGTH = 64

_logged: set[str] = set()
_lock = threading.Lock()


def log_unknown_fields(place: str, names: Iterable[str]) -> None:
    """`place` is the object that has the fields."""
    for name in islice(names, _MAX_NAMES_AT_ONCE):
        field = f"{str(name)[:_MAX_NAME_LENGTH]!r} in {place}"
        with _lock:
            if field in _logged or len(_logged) >= _MAX_NAMES:
                continue
            _logged.add(field)
        logger.warning("Requests have the unknown field %s, which has no effect", field)
