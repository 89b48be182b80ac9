"""A real engine core around a decoder that computes nothing, so that only the shard's own work is left."""

from types import SimpleNamespace

import numpy as np
import torch

from trifocal_kernels.select import tuned_kernels
from trifocal_models.ranks import ONE_RANK
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.page_pool import pages_for
from trifocal_shard.core import EngineCore
from trifocal_shard.execution.model_runner import ModelRunner
from trifocal_shard.startup.cache_size import logits_rows

SAMPLINGS = {
    "greedy": {},
    "Qwen3's defaults": {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "Qwen2.5's defaults": {"temperature": 1e-6, "repetition_penalty": 1.05},
}
PROMPT_TOKENS = 1000
MAX_NEW_TOKENS = 1000
_GPU_BYTES = 80 << 30


class StubDecoder:
    flops_per_token = flops_per_key = flops_per_logit_row = 1
    cache_bytes_per_state = 0
    ranks = ONE_RANK

    def __init__(self, vocab_size):
        self.kernels = tuned_kernels(torch.device("cpu"), torch.float32)
        self.kernels.cutoff = lambda scores, weights, targets: scores[:, 0].clone()
        self.adapters = frozenset()
        self.config = SimpleNamespace(vocab_size=vocab_size)
        self._logits = torch.randn(256, vocab_size, generator=torch.Generator().manual_seed(0))

    def new_cache(self, pages, page_size, states, drafted_tokens):
        return None

    def forward(self, batch, cache):
        return torch.empty(len(batch.input_ids), 1)

    def logits(self, hidden):
        return self._logits[: len(hidden)].clone()


def decoding_core(rows, vocab_size, sampling):
    """Return a core that is set up as on a GPU, whose batch 0 has so many rows."""
    pages_per_row = pages_for(PROMPT_TOKENS + MAX_NEW_TOKENS)
    runner = ModelRunner(StubDecoder(vocab_size), rows * pages_per_row, logits_rows(_GPU_BYTES))
    runner.capture_graphs(pages_per_row)
    config = pb.WarmupCall(max_batch_prefill_tokens=rows * PROMPT_TOKENS, prefix_caching=True, overlap_scheduling=True)
    core = EngineCore(runner, SimpleNamespace(joint_flops=None, ranks=ONE_RANK), rows * pages_per_row, config)
    call = pb.PrefillCall(batch_id=1, new_batch_id=0, flops=1e18, idle_flops=1e18)
    for index in range(rows):
        call.requests.add(
            id=index,
            prompt=np.random.default_rng(index).integers(vocab_size, size=PROMPT_TOKENS, dtype=np.int32).tobytes(),
            position_ids=np.tile(np.arange(PROMPT_TOKENS, dtype=np.int32), 3).tobytes(),
            sampling=pb.Sampling(**sampling),
            max_new_tokens=MAX_NEW_TOKENS,
            choices=[pb.Choice(seed=index)],
        )
    list(core.prefill(call))
    list(core.decode(pb.DecodeCall(steps=3)))
    return core
