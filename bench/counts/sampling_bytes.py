"""The bytes that sampling moves on a GPU in one step, counted on the device that has no values."""

import numpy as np
import torch

from bench.counts.stub_shard import SAMPLINGS
from tests.support.moved_bytes import counting_bytes
from trifocal_kernels.gpu.backend import TritonKernels
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.sampling.metadata import Samples, SamplingMetadata
from trifocal_shard.sampling.sampler import Sampler
from trifocal_shard.scheduling.running import RunningRequests
from trifocal_shard.state.group import RowGroup

ROWS = 64
VOCAB_SIZE = 151_936


def count_step(sampling):
    """Return the counter of a step that follows the rows' first."""
    message = pb.NewRequest(
        prompt=np.arange(1000, dtype=np.int32).tobytes(),
        position_ids=np.zeros((3, 1000), np.int32).tobytes(),
        sampling=pb.Sampling(**sampling),
        choices=[pb.Choice()],
    )
    running = RunningRequests(pages=0, prefix_caching=False)
    rows = [running.admit(RowGroup(message)) for _ in range(ROWS)]
    logits = torch.empty(ROWS, VOCAB_SIZE, device="meta")
    sampler = Sampler(TritonKernels(logits.device, torch.bfloat16))
    for _ in range(2):
        samples = Samples(rows, np.array([row.slot for row in rows]), np.arange(ROWS))
        with counting_bytes() as counter:
            sampler.sample(logits, SamplingMetadata.gather(samples, running.slots))
        for row in rows:
            row.append(5)
    return counter


def main():
    for name, sampling in SAMPLINGS.items():
        counter = count_step(sampling)
        print(f"Sampling {ROWS} rows, {name}: {counter.bytes / 1e6:.0f} MB in {counter.operations} operations")


if __name__ == "__main__":
    main()
