"""Decodes with the Triton kernels in their interpreter: eagerly, and from recorded graphs with and without a fault.

Triton reads `TRITON_INTERPRET` as it is imported, so `compare_with_eager` runs this module in a process of its own.
"""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from tests.support import replay
from tests.support.drafts import ScriptedDrafter
from trifocal_kernels.gpu.backend import TritonKernels
from trifocal_kernels.reference import Kernels
from trifocal_kernels.transfer import upload
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import ModelConfig
from trifocal_models.ranks import ONE_RANK
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.core import EngineCore
from trifocal_shard.execution import cuda_graphs
from trifocal_shard.execution.model_runner import ModelRunner

CPU = torch.device("cpu")
PAGES = 8
TOLERANCE = 1e-4  # of a log-probability in float32. A graph's wider page table may split the keys differently.
# The lengths of prompts and answers. Three rows and a padding row decode, then two, then one. The first starts a page.
REQUESTS = [(29, 7), (2, 5), (5, 3)]
ONE_REQUEST = [(2, 3)]  # which is enough to show a fault
HYBRID_REQUESTS = [(3, 5), (2, 3)]
# With each one's adapter. Rows move up as others end, padding takes their places, and at last the base model is alone.
ADAPTED_REQUESTS = [(2, 2, 0), (3, 3, 1), (2, 5, None)]


def limit_keys_by_tolist(metadata, kept):
    return metadata.key_counts.clamp(max=max(metadata.key_counts.tolist()))


def limit_keys_by_item(metadata, kept):
    return metadata.key_counts.clamp(max=metadata.key_counts.max().item())


def keep_a_tensor_for_the_step(metadata, kept):
    """The host tells a new step by its key counts. The capture has those of the warm-up, and so computes nothing."""
    step = metadata.key_counts.numpy().tobytes()
    if step not in kept:
        kept[step] = metadata.key_counts.clone()
    return kept[step]


def add_an_uploaded_tensor(metadata, kept):
    return metadata.key_counts + upload(np.zeros(1, np.int32), metadata.key_counts.device)


def keep_a_tensor_on_the_metadata(metadata, kept):
    """As a `cached_property` would. This is no fault, since each forward pass gets new metadata."""
    return vars(metadata).setdefault("derived", metadata.key_counts.clone())


# Ways for attention to get its key counts, all of which are right when run eagerly.
PLANTED = {
    "tolist": limit_keys_by_tolist,
    "item": limit_keys_by_item,
    "stale tensor": keep_a_tensor_for_the_step,
    "freed tensor": add_an_uploaded_tensor,
    "harmless cached property": keep_a_tensor_on_the_metadata,
}


def compare_with_eager(folder, *adapter_folders):
    """Return how replayed answers compare with eager ones: under "nothing", and under each planted fault's name."""
    command = [sys.executable, "-m", __name__, str(folder), *map(str, adapter_folders)]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    return json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]))


def planting(key_counts_of):
    attend = TritonKernels.attend
    kept = {}

    def planted(kernels, qkv, cache, metadata):
        return attend(kernels, qkv, cache, replace(metadata, key_counts=key_counts_of(metadata, kept)))

    return patch.object(TritonKernels, "attend", planted)


def planting_frozen_states():
    gated_delta = TritonKernels.gated_delta

    def planted(kernels, x, rule, cache, metadata):
        destinations = metadata.destinations.clamp(max=max(metadata.destinations.tolist()))
        return gated_delta(kernels, x, rule, cache, replace(metadata, destinations=destinations))

    return patch.object(TritonKernels, "gated_delta", planted)


def planting_frozen_adapters():
    add_lora = TritonKernels.add_lora

    def planted(kernels, y, x, lora, adapters):
        return add_lora(kernels, y, x, lora, adapters.clamp(max=max(adapters.tolist())))

    return patch.object(TritonKernels, "add_lora", planted)


def half_right_drafter(expected):
    """Draft a row's next token, and then a wrong one."""

    def script(row):
        answer = expected[expected[:, 0] == row.group.id, 1].astype(int)
        right = answer[len(row) - len(row.group.prompt) :][:2]
        return [*right[:1], *(right[1:] ^ 1)]

    return ScriptedDrafter(script)


def new_request(number, prompt_tokens, new_tokens, adapter=None):
    rng = np.random.default_rng(number)
    return pb.NewRequest(
        id=number,
        prompt=rng.integers(0, 256, prompt_tokens, np.int32).tobytes(),
        position_ids=rng.integers(0, 20, (3, prompt_tokens), np.int32).tobytes(),  # as after an image
        max_new_tokens=new_tokens,
        choices=[pb.Choice()],
        adapter=adapter,
    )


def answers(model, lengths, capture=None, drafter=None):
    """Return each token's request, id and log-probability. Decode steps are eager unless there is a way to capture."""
    runner = ModelRunner(model.decoder, PAGES)
    if capture:
        with patch.object(cuda_graphs, "_capturer", lambda device: capture):
            runner.capture_graphs(PAGES // 2)
    config = pb.WarmupCall(max_batch_prefill_tokens=256, max_batch_rows=len(lengths))
    core = EngineCore(runner, DataParallelEncoder(model.tower, ONE_RANK), PAGES, config, drafter=drafter)
    requests = [new_request(number, *pair) for number, pair in enumerate(lengths)]
    replies = [*core.prefill(pb.PrefillCall(new_batch_id=1, requests=requests, flops=1e18, idle_flops=1e18))]
    replies += core.decode(pb.DecodeCall(batch_id=1, steps=100))
    tokens = [(token.request_id, token.id, token.logprob) for reply in replies for token in reply.tokens]
    assert len(tokens) == sum(new_tokens for _, new_tokens, *_ in lengths)
    if drafter:
        steps = sum(reply.decoded_rows for reply in replies)
        kept = len(tokens) - len(lengths) - steps
        assert 0 < kept < sum(reply.drafted_tokens for reply in replies)
    return np.array(sorted(tokens, key=lambda token: token[0]))


def verdict(model, lengths, eager, planted, sizes=(1,), drafter=None):
    # The interpreter would take minutes over all the sizes.
    with patch.multiple(cuda_graphs, _SIZES=sizes, _KEPT_DRAFT_SIZES=[3] if drafter else []), planted:
        try:
            replayed = answers(model, lengths, replay.capture, drafter)
        except replay.FreedMemoryError:
            return "uses freed memory"
    return "equal" if np.allclose(replayed, eager, rtol=0, atol=TOLERANCE) else "different"


def verdicts_on_attention(model):
    verdicts = {"nothing": verdict(model, REQUESTS, answers(model, REQUESTS), nullcontext(), sizes=[1, 2, 4])}
    eager = answers(model, ONE_REQUEST)
    for name, key_counts_of in PLANTED.items():
        with planting(key_counts_of):
            assert np.array_equal(answers(model, ONE_REQUEST), eager), f"{name} is wrong even without a graph"
        verdicts[name] = verdict(model, ONE_REQUEST, eager, planting(key_counts_of))
    return verdicts


def verdicts_on_states(model, reference):
    """The eager answers are the reference's, with no drafts. Graphs have padding, empty sequences and drafts."""
    eager = answers(reference, HYBRID_REQUESTS)
    return {
        "nothing": verdict(model, HYBRID_REQUESTS, eager, nullcontext(), [7], half_right_drafter(eager)),
        "frozen states": verdict(model, ONE_REQUEST, answers(reference, ONE_REQUEST), planting_frozen_states()),
    }


def verdicts_on_adapters(model, reference):
    eager = answers(reference, ADAPTED_REQUESTS)
    return {
        "nothing": verdict(model, ADAPTED_REQUESTS, eager, nullcontext(), [1, 4]),
        "frozen adapters": verdict(model, [(2, 2, 1)], answers(reference, [(2, 2, 1)]), planting_frozen_adapters()),
    }


@torch.inference_mode()
def main():
    folder, *adapter_folders = map(Path, sys.argv[1:])
    config = ModelConfig(Checkpoint(folder, lora_modules={each.name: each for each in adapter_folders}))
    model = config.load(TritonKernels(CPU, torch.float32))
    if adapter_folders:
        print(json.dumps(verdicts_on_adapters(model, reference=config.load(Kernels(CPU, torch.float32)))))
    elif model.decoder.cache_bytes_per_state:
        print(json.dumps(verdicts_on_states(model, reference=config.load(Kernels(CPU, torch.float32)))))
    else:
        print(json.dumps(verdicts_on_attention(model)))


if __name__ == "__main__":
    main()
