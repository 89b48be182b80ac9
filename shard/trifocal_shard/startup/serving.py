"""From a shard's flags to a gRPC server that waits for the `Warmup` call."""

import argparse
import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import uvloop

from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.ranks import Ranks
from trifocal_proto.generate_pb2_grpc import add_ShardServicer_to_server
from trifocal_shard.server.access import listen, new_server
from trifocal_shard.server.service import ShardService
from trifocal_shard.startup.config import ShardConfig
from trifocal_shard.startup.warmup import warm_up

logger = logging.getLogger(__name__)


def serve(arguments: argparse.Namespace, exit_process: Callable[[int], None]) -> None:
    uvloop.run(_serve(arguments, exit_process))


async def _serve(arguments: argparse.Namespace, exit_process: Callable[[int], None]) -> None:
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
