"""What a shard is told on its command line. The rest of its settings come from the router, in `WarmupCall`."""

from dataclasses import dataclass

from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.ranks import ONE_RANK, Ranks
from trifocal_proto import generate_pb2 as pb


class StartError(Exception):
    """The settings cannot work here. The message is one line, fit to show to the user."""


@dataclass(frozen=True)
class ShardConfig:
    checkpoint: Checkpoint
    device: str
    dtype: str
    ranks: Ranks = ONE_RANK
    local_ranks: Ranks = ONE_RANK  # those on this host
    rendezvous: str = "env://"

    def info(self) -> pb.ShardInfo:
        """Return what is known of the shard before its warm-up."""
        return pb.ShardInfo(
            device=self.device,
            dtype=self.dtype,
            rank=self.ranks.index,
            ranks=self.ranks.count,
            adapter=self.checkpoint.adapter_digest,
            lora_modules=list(self.checkpoint.lora_modules),
            fingerprint=self.checkpoint.fingerprint,
        )
