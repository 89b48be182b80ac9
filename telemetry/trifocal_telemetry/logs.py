"""Log lines as text or JSON, with the id of the trace that they belong to."""

import json
import logging
import os
from datetime import UTC, datetime

from opentelemetry import trace

_PACKAGES = "trifocal", "trifocal_router", "trifocal_shard", "trifocal_models", "trifocal_kernels"


class _Lines(logging.Formatter):
    """A record may bring `extra={"fields": {...}}`."""

    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process, self._as_json = process, as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = dict(getattr(record, "fields", {}))
        if (span := trace.get_current_span().get_span_context()).is_valid:
            fields["trace_id"] = trace.format_trace_id(span.trace_id)
        stack = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            line = {"time": time, "level": record.levelname, "process": self._process, "message": record.getMessage()}
            return json.dumps(line | fields | ({"exception": stack} if stack else {}))
        words = [f"{self.formatTime(record, '%X')} {record.levelname} {self._process}: {record.getMessage()}"]
        words += [f"{name}={value}" for name, value in fields.items()]
        return " ".join(words) + (f"\n{stack}" if stack else "")


def start_logging(process: str, level: int | str, as_json: bool) -> None:
    """`level` is for our own packages. Libraries are heard from warnings up."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(process, as_json))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    if as_json:
        os.environ["TQDM_DISABLE"] = "1"  # progress bars would break the lines
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level)
