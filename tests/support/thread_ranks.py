"""Tensor parallel ranks as threads of one process, for tests that cannot afford a start of shards for each case."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from trifocal_models.ranks import Ranks


def on_ranks(count, work):
    """Return `work(ranks)` of each rank. One computes at a time, since the CPU kernels serve only one thread."""
    turn = threading.Lock()
    barrier = threading.Barrier(count)
    offered = [None] * count

    class ThreadRanks(Ranks):
        def gather(self, x):
            offered[self.index] = x
            turn.release()
            try:
                barrier.wait()
                gathered = torch.stack(offered)
                barrier.wait()
            finally:
                turn.acquire()
            return gathered

    def run(index):
        with turn, torch.inference_mode():
            try:
                return work(ThreadRanks(index, count))
            except threading.BrokenBarrierError:
                return None  # another rank has failed, and its error is the one to raise
            except BaseException:
                barrier.abort()
                raise

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(run, range(count)))
