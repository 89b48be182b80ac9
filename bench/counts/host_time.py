"""The shard's host time for a decode step. The vocabulary is tiny, so that sampling costs little but its launches."""

import gc
import time

import torch

from bench.counts.stub_shard import SAMPLINGS, decoding_core
from trifocal_proto import generate_pb2 as pb

VOCAB_SIZE = 4
ROUNDS = 25
STEPS_PER_ROUND = 32  # in which each row fills one page
STEPS_PER_CALL = 8


def step_seconds(core):
    started = time.thread_time()
    for _ in range(STEPS_PER_ROUND // STEPS_PER_CALL):
        for reply in core.decode(pb.DecodeCall(steps=STEPS_PER_CALL)):
            reply.SerializeToString()
    return (time.thread_time() - started) / STEPS_PER_ROUND


@torch.inference_mode()
def main():
    gc.freeze()  # as a shard does
    for name, sampling in SAMPLINGS.items():
        figures = []
        for rows in 1, 64, 256:
            core = decoding_core(rows, VOCAB_SIZE, sampling)
            torch.set_num_threads(1)
            seconds = min(step_seconds(core) for _ in range(ROUNDS))  # other programs can only add to it
            figures.append(f"{1e3 * seconds:.2f} ms at {rows}")
        print(f"Host time of a decode step, {name}: {', '.join(figures)} rows")


if __name__ == "__main__":
    main()
