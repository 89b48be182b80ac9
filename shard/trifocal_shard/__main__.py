"""A shard process, as `trifocal` starts it. Its rank comes in the variables that torchrun sets."""

import argparse
import json
import logging
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from trifocal_shard.startup.imports import import_libraries
from trifocal_telemetry.heap import keep_heap_level, restart_without_thread_cache
from trifocal_telemetry.logs import start_logging
from trifocal_telemetry.tracing import start_tracing


def main() -> None:
    if "torch" not in sys.modules:  # a fork of a process that has imported it would lose that head start
        restart_without_thread_cache()
    keep_heap_level()
    launcher, _ = _launcher_parser().parse_known_args()
    exit_process = partial(_exit_at_once, launcher.scratch)
    lines: SimpleQueue[bytes] = SimpleQueue()
    if launcher.scratch:  # before the imports, which take seconds, in which the parent may already be gone
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all, and the router is still finishing
        threading.Thread(target=_follow_parent, args=[lines, exit_process], daemon=True).start()

    try:
        words = sys.argv[1:]
        if launcher.standby:
            import_libraries(launcher.standby)
            words = json.loads(lines.get())
        _run(_parser().parse_args(words), exit_process)
    except KeyboardInterrupt:
        exit_process(130)


def _launcher_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--scratch", type=Path, help="a launcher's folder, to remove when standard input closes")
    parser.add_argument("--standby", help="prepare for this device, and then read all flags as a line of JSON")
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, parents=[_launcher_parser()])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--adapter", type=Path)
    parser.add_argument("--lora-modules", type=json.loads, default={}, help="a JSON object from names to folders")
    parser.add_argument("--listen", required=True, help="unix:PATH or HOST:PORT")
    parser.add_argument("--device", required=True)
    parser.add_argument("--dtype", required=True)
    parser.add_argument("--tls-cert", type=Path)
    parser.add_argument("--tls-key", type=Path)
    parser.add_argument("--log-level", type=int, default=logging.INFO)
    parser.add_argument("--json-output", action="store_true")
    parser.add_argument("--otlp-endpoint")
    parser.add_argument("--otlp-service-name")
    return parser


def _run(arguments: argparse.Namespace, exit_process: Callable[[int], None]) -> None:
    rank = int(os.environ.get("RANK", 0))
    start_logging(f"shard {rank}", arguments.log_level, arguments.json_output)
    start_tracing(arguments.otlp_endpoint, arguments.otlp_service_name, **{"trifocal.rank": rank})
    import_libraries(arguments.device)
    from trifocal_shard.startup.serving import serve

    serve(arguments, exit_process)


def _exit_at_once(scratch: Path | None, status: int) -> None:
    """Exit without waiting for the model thread, which may be inside a kernel, or waiting for a rank that is gone."""
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(status)


def _follow_parent(lines: SimpleQueue[bytes], exit_process: Callable[[int], None]) -> None:
    """Pass on the lines of standard input, and exit when it closes, which it does however the parent ends."""
    unfinished = b""
    while data := os.read(sys.stdin.fileno(), 1 << 16):
        *finished, unfinished = (unfinished + data).split(b"\n")
        for line in finished:
            lines.put(line)
    exit_process(0)


if __name__ == "__main__":
    main()
