"""A shard process, as the launcher starts it. It lives until its standard input closes."""

import argparse
import contextlib
import logging
import os
import sys
import threading
from functools import partial
from pathlib import Path

import uvloop


def _exit_with_parent(socket: Path) -> None:
    """The pipe closes however the parent ends, SIGKILL included."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    with contextlib.suppress(OSError):
        socket.unlink(missing_ok=True)
        socket.parent.rmdir()
    os._exit(0)


async def _serve(arguments: argparse.Namespace) -> None:
    # Imported late: torch takes seconds, in which the parent may already be gone.
    import grpc

    from trifocal_proto import CHANNEL_OPTIONS
    from trifocal_proto.generate_pb2_grpc import add_ShardServicer_to_server
    from trifocal_shard.service import ShardService
    from trifocal_shard.warmup import start_engine

    server = grpc.aio.server(options=CHANNEL_OPTIONS)
    service = ShardService(partial(start_engine, arguments.folder, arguments.device, arguments.dtype))
    add_ShardServicer_to_server(service, server)
    server.add_insecure_port(f"unix:{arguments.socket}")
    await server.start()
    await server.wait_for_termination()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--socket", type=Path, required=True, help="in a folder of its own, which is removed at exit")
    parser.add_argument("--device", required=True)
    parser.add_argument("--dtype", required=True)
    parser.add_argument("--log-level", type=int, default=logging.INFO)
    arguments = parser.parse_args()
    logging.basicConfig(level=arguments.log_level, format="%(asctime)s %(levelname)s shard: %(message)s", datefmt="%X")
    threading.Thread(target=_exit_with_parent, args=[arguments.socket], daemon=True).start()
    uvloop.run(_serve(arguments))


if __name__ == "__main__":
    main()
