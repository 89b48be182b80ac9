"""A shard process, as `trifocal` starts it. Its rank comes in the variables that torchrun sets."""

import argparse
import gc
import logging
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import uvloop

from trifocal_proto import CHANNEL_OPTIONS, KEEPALIVE_OPTIONS, TOKEN_VARIABLE
from trifocal_telemetry.logs import start_logging
from trifocal_telemetry.tracing import start_tracing

logger = logging.getLogger("trifocal_shard")


def _leave(scratch: Path | None, status: int) -> None:
    """At once: the model thread may be inside a kernel, or waiting for a rank that is gone."""
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(status)


def _leave_with_parent(leave: Callable[[int], None]) -> None:
    """The pipe closes however the parent ends, SIGKILL included."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    leave(0)


async def _serve(arguments: argparse.Namespace, leave: Callable[[int], None]) -> None:
    # Imported late: torch takes seconds, in which the parent may already be gone.
    gc.disable()  # it would walk the growing heap again and again, and find nothing
    import grpc

    from trifocal_models.loading.checkpoint import Checkpoint
    from trifocal_models.ranks import Ranks
    from trifocal_proto.generate_pb2_grpc import add_ShardServicer_to_server
    from trifocal_shard.server.access import TokenGuard, listen
    from trifocal_shard.server.service import ShardService
    from trifocal_shard.startup.warmup import ShardConfig, start_engine

    gc.freeze()
    gc.enable()
    ranks, local_ranks = (
        Ranks(int(os.environ.get(f"{scope}RANK", 0)), int(os.environ.get(f"{scope}WORLD_SIZE", 1)))
        for scope in ("", "LOCAL_")
    )
    rendezvous = f"file://{arguments.scratch}/rendezvous" if arguments.scratch else "env://"
    placement = ShardConfig(
        Checkpoint(arguments.folder, adapter=arguments.adapter),
        arguments.device,
        arguments.dtype,
        ranks,
        local_ranks,
        rendezvous,
    )
    if arguments.listen.startswith("unix:"):
        server = grpc.aio.server(options=CHANNEL_OPTIONS)
    else:
        options = [*CHANNEL_OPTIONS, *KEEPALIVE_OPTIONS, ("grpc.so_reuseport", 0)]
        server = grpc.aio.server(options=options, interceptors=[TokenGuard(os.environ[TOKEN_VARIABLE])])
    add_ShardServicer_to_server(ShardService(placement.info(), partial(start_engine, placement), leave), server)
    try:
        listen(server, arguments.listen, arguments.tls_cert, arguments.tls_key)
    except (OSError, RuntimeError) as error:
        sys.exit(f"trifocal: cannot listen on {arguments.listen}: {error}")
    await server.start()
    if not arguments.scratch:
        logger.info("Rank %d of %d waits for a router at %s", ranks.index, ranks.count, arguments.listen)
    await server.wait_for_termination()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--adapter", type=Path)
    parser.add_argument("--listen", required=True, help="unix:PATH or HOST:PORT")
    parser.add_argument("--device", required=True)
    parser.add_argument("--dtype", required=True)
    parser.add_argument("--scratch", type=Path, help="a launcher's folder, to remove when standard input closes")
    parser.add_argument("--tls-cert", type=Path)
    parser.add_argument("--tls-key", type=Path)
    parser.add_argument("--log-level", type=int, default=logging.INFO)
    parser.add_argument("--json-output", action="store_true")
    parser.add_argument("--otlp-endpoint")
    parser.add_argument("--otlp-service-name")
    arguments, rank = parser.parse_args(), int(os.environ.get("RANK", 0))
    start_logging(f"shard {rank}", arguments.log_level, arguments.json_output)
    start_tracing(arguments.otlp_endpoint, arguments.otlp_service_name, **{"trifocal.rank": rank})
    leave = partial(_leave, arguments.scratch)
    if arguments.scratch:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all, and the router is still finishing
        threading.Thread(target=_leave_with_parent, args=[leave], daemon=True).start()
    try:
        uvloop.run(_serve(arguments, leave))
    except KeyboardInterrupt:
        leave(130)


if __name__ == "__main__":
    main()
