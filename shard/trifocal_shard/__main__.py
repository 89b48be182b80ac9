"""A shard process, as `trifocal` starts it. Its rank comes in the variables that torchrun sets."""

import argparse
import gc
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

import uvloop

from trifocal_telemetry.heap import keep_heap_level, restart_without_thread_cache
from trifocal_telemetry.logs import start_logging
from trifocal_telemetry.tracing import start_tracing

logger = logging.getLogger("trifocal_shard")


def main() -> None:
    if "torch" not in sys.modules:  # a fork of a process that has imported it would lose that head start
        restart_without_thread_cache()
    arguments = _parser().parse_args()
    keep_heap_level()
    rank = int(os.environ.get("RANK", 0))
    start_logging(f"shard {rank}", arguments.log_level, arguments.json_output)
    start_tracing(arguments.otlp_endpoint, arguments.otlp_service_name, **{"trifocal.rank": rank})
    exit_process = partial(_exit_at_once, arguments.scratch)
    if arguments.scratch:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all, and the router is still finishing
        threading.Thread(target=_exit_with_parent, args=[exit_process], daemon=True).start()
    try:
        uvloop.run(_serve(arguments, exit_process))
    except KeyboardInterrupt:
        exit_process(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--adapter", type=Path)
    parser.add_argument("--lora-modules", type=json.loads, default={}, help="a JSON object from names to folders")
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
    return parser


async def _serve(arguments: argparse.Namespace, exit_process: Callable[[int], None]) -> None:
    # Imported late: torch takes seconds, in which the parent may already be gone.
    gc.disable()  # it would walk the growing heap again and again, and find nothing
    from trifocal_models.loading.checkpoint import Checkpoint
    from trifocal_models.ranks import Ranks
    from trifocal_proto.generate_pb2_grpc import add_ShardServicer_to_server
    from trifocal_shard.server.access import listen, new_server
    from trifocal_shard.server.service import ShardService
    from trifocal_shard.startup.config import ShardConfig
    from trifocal_shard.startup.warmup import warm_up

    gc.freeze()
    gc.enable()

    lora_modules = {name: Path(folder) for name, folder in arguments.lora_modules.items()}
    config = ShardConfig(
        checkpoint=Checkpoint(arguments.folder, adapter=arguments.adapter, lora_modules=lora_modules),
        device=arguments.device,
        dtype=arguments.dtype,
        ranks=Ranks(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))),
        local_ranks=Ranks(int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))),
        rendezvous=f"file://{arguments.scratch}/rendezvous" if arguments.scratch else "env://",
    )
    server = new_server(arguments.listen)
    add_ShardServicer_to_server(ShardService(config.info(), partial(warm_up, config), exit_process), server)
    try:
        listen(server, arguments.listen, arguments.tls_cert, arguments.tls_key)
    except (OSError, RuntimeError) as error:
        sys.exit(f"trifocal: cannot listen on {arguments.listen}: {error}")
    await server.start()
    if not arguments.scratch:
        logger.info("Rank %d of %d waits for a router at %s", config.ranks.index, config.ranks.count, arguments.listen)
    await server.wait_for_termination()


def _exit_at_once(scratch: Path | None, status: int) -> None:
    """Exit without waiting for the model thread, which may be inside a kernel, or waiting for a rank that is gone."""
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(status)


def _exit_with_parent(exit_process: Callable[[int], None]) -> None:
    """Wait for standard input to close, which it does however the parent ends, SIGKILL included."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    exit_process(0)


if __name__ == "__main__":
    main()
