"""Every rank makes the same collectives in the same order, on the path that GPUs take. NCCL would hang otherwise.

The ranks run one after the other on the meta device, in torch's fake process group, which exchanges nothing.
"""

from typing import NamedTuple

import pytest
import torch
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

from tests.support.drafts import ScriptedDrafter
from tests.support.engines import chat
from tests.support.launches import META, note_launches
from tests.support.meta_outputs import make_up_tokens
from tests.support.pictures import picture
from tests.support.prompts import build_prompt
from tests.support.twins import TWINS
from trifocal_kernels.gpu.backend import TritonKernels
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import ModelConfig
from trifocal_models.ranks import Ranks
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_proto import generate_pb2 as pb
from trifocal_router.generation import Generation
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.params import Params
from trifocal_router.scheduling.new_request import new_request
from trifocal_shard.core import EngineCore
from trifocal_shard.execution.model_runner import ModelRunner

PAGES = 128
MAX_SLICES = 50  # for one prompt


class Collective(NamedTuple):
    call: int  # the shard's call in which it was made
    name: str
    tensors: list[tuple[torch.Size, torch.dtype]]


class CollectiveLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.collectives = []
        self.call = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d":
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            assert all(tensor.device == META and tensor.is_contiguous() for tensor in tensors), "NCCL would refuse it"
            described = [(tensor.shape, tensor.dtype) for tensor in tensors]
            self.collectives.append(Collective(self.call, operation.overloadpacket.__name__, described))
        return operation(*args, **(kwargs or {}))

    def run(self, replies):
        self.call += 1
        return list(replies)


@pytest.fixture(autouse=True)
def on_meta(monkeypatch):
    note_launches(monkeypatch)
    make_up_tokens(monkeypatch)


def new_generations(checkpoint):
    """One image leaves a rank with no frame to encode, and two of different sizes give the ranks unequal work."""
    builder = PromptBuilder(checkpoint)
    prompts = [chat(picture(0), "What?"), chat(picture(1, 210, 120), "and", picture(2, 70, 60))]
    settings = [
        Params(max_tokens=99, n=2, prompt_logprobs=0, repetition_penalty=1.1),
        Params(max_tokens=99, temperature=0.7, top_k=20, top_p=0.8),
    ]
    return [
        Generation(build_prompt(builder, prompt), params, builder.tokenizer, [])
        for prompt, params in zip(prompts, settings, strict=True)
    ]


def prefill_in_slices(core, log, generation, request_id, encoder):
    """The tower pauses in one call and goes on in the next. Running rows decode beside it."""
    images = [image for _, image in generation.prompt.images]
    tower_flops = encoder.joint_flops([image.pixels.shape for image in images])
    requests = [new_request(generation, request_id)]
    pixels = [pb.Pixels(digest=image.digest, data=image.pixels.tobytes()) for image in images]
    for number in range(MAX_SLICES):
        flops = tower_flops / 3 if number < 4 else 1e18
        call = pb.PrefillCall(new_batch_id=1, requests=requests, pixels=pixels, flops=flops, idle_flops=flops)
        (reply,) = log.run(core.prefill(call))
        log.run(core.concatenate(pb.ConcatenateCall(batch_ids=[0, 1])))
        requests = []
        pixels = []
        if reply.prompts_done:
            return
    pytest.fail("the prompt was never done")


def collectives_of(checkpoint, generations, ranks):
    distributed.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=ranks.index, world_size=ranks.count)
    try:
        model = ModelConfig(checkpoint, ranks).load(TritonKernels(META, torch.bfloat16))
        runner = ModelRunner(model.decoder, PAGES)
        encoder = DataParallelEncoder(model.tower, ranks)
        config = pb.WarmupCall(max_batch_prefill_tokens=4096, max_batch_rows=8, overlap_scheduling=True)
        core = EngineCore(runner, encoder, PAGES, config, drafter=ScriptedDrafter(lambda row: [0] * (row.slot % 3)))
        with CollectiveLog() as log:
            for request_id, generation in enumerate(generations):
                prefill_in_slices(core, log, generation, request_id, encoder)
            log.run(core.decode(pb.DecodeCall(steps=1)))
            runner.capture_graphs(PAGES)
            replies = log.run(core.decode(pb.DecodeCall(steps=2)))
        assert replies[-1].drafted_tokens
        return log.collectives
    finally:
        distributed.destroy_process_group()


def collectives_by_rank(folder, count):
    checkpoint = Checkpoint(folder)
    generations = new_generations(checkpoint)
    return [collectives_of(checkpoint, generations, Ranks(index, count)) for index in range(count)]


SLOW_SPLITS = [
    *((family, 2) for family in TWINS if family != "qwen3"),
    *((family, 4) for family in TWINS if not family.startswith("qwen3_5")),  # whose DeltaNets have two key heads
]


@pytest.mark.parametrize(
    ("family", "count"), [("qwen3", 2), *(pytest.param(*split, marks=pytest.mark.slow) for split in SLOW_SPLITS)]
)
def test_all_ranks_make_the_same_collectives(family, count, request):
    first, *others = collectives_by_rank(request.getfixturevalue(family), count)
    for other in others:
        assert other == first
    # Ranks on a CPU never all-reduce. The decoder's sums have two dimensions, and the images' embeddings three.
    summed = [collective.tensors[0] for collective in first if collective.name == "allreduce_"]
    assert {len(shape) for shape, _ in summed} == {2, 3}
    assert {"allgather_", "broadcast_"} <= {collective.name for collective in first}


def encode_without_lockstep(encoder, frames, flops, budget, adapter):
    """A rank with less work then finishes in an earlier call, and comes to the sum while the others still decode."""
    return (yield from encoder.tower.encode(frames, budget, adapter)) if frames else []


def broadcast_on_the_first_rank_alone(ranks, x, usual=Ranks.broadcast):
    return usual(ranks, x) if ranks.index == 0 else x


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (DataParallelEncoder, "_encode_in_lockstep", encode_without_lockstep),
        (Ranks, "broadcast", broadcast_on_the_first_rank_alone),
    ],
    ids=["order", "count"],
)
def test_a_planted_disagreement_is_seen(qwen3, monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    first, second = collectives_by_rank(qwen3, 2)
    assert second != first
