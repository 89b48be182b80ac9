"""Finds what Triton would compile while serving: warms a shard up on the `meta` device, and then sends it traffic."""

import itertools

import torch

from tests.support.drafts import ScriptedDrafter
from tests.support.engines import chat
from tests.support.launches import META, note_launches
from tests.support.meta_outputs import make_up_tokens
from tests.support.pictures import picture
from tests.support.prompts import build_prompt
from trifocal_kernels.check import cases, run_case
from trifocal_kernels.gpu.backend import TritonKernels
from trifocal_kernels.gpu.card import Card
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import ModelConfig
from trifocal_models.ranks import ONE_RANK
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_proto import generate_pb2 as pb
from trifocal_router.adapters import with_adapter
from trifocal_router.generation import Generation
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.params import Params
from trifocal_router.scheduling.new_request import new_request
from trifocal_shard.cache.page_pool import PAGE_SIZE
from trifocal_shard.core import EngineCore
from trifocal_shard.execution.model_runner import ModelRunner
from trifocal_shard.startup.profile_run import time_steps

PAGES = 2000
STATES = 700  # of a hybrid: enough for snapshots beside all the rows
MAX_PAGES_PER_ROW = 64
SMALL_CARD = Card(capability=90, multiprocessors=4)  # on which a twin's narrow layers get every tile
# The choices of each request, which bring the running rows to 1, 2, 3, 16, 17, 33, 64, 65, 129, 193, 257 and 300.
CHOICES = [1, 1, 1, 13, 1, 16, 31, 1, 64, 64, 64, 43]
PROMPT_LETTERS = [1, 700, 15, 64, 129, 2, 300]
PICTURE_SIZES = [(60, 90), None, (200, 170), None, None]
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 1, "top_k": 1, "top_p": 0.5},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "prompt_logprobs": 2},
    {"temperature": 1, "top_k": 32, "typical_p": 0.5, "repetition_penalty": 1.05},
    {"temperature": 1, "top_p": 0.9, "top_logprobs": 5, "frequency_penalty": 0.5},
    {"temperature": 1, "top_k": 200, "min_p": 0.1, "logit_bias": {3: 1.0}, "prompt_logprobs": 0},
    {"temperature": 1, "typical_p": 0.9, "presence_penalty": 1, "allowed_token_ids": [0, 1, 2]},
]


def find_late_compiles(folder, monkeypatch, quantize=None, lora_modules=None):
    """Return the specialisations that the warm-up reached, and those that only the traffic did.

    The warm-up is the least that any start runs: no graphs, and no search for the peak memory.
    """
    launches = note_launches(monkeypatch)
    make_up_tokens(monkeypatch)
    checkpoint = Checkpoint(folder, lora_modules=lora_modules or {})
    config = ModelConfig(checkpoint, quantize=quantize)
    kernels = TritonKernels(META, torch.bfloat16, SMALL_CARD)
    for case in cases(kernels, config.layer_shapes(PAGE_SIZE)):
        run_case(kernels, case)
    model = config.load(kernels)
    runner = ModelRunner(model.decoder, PAGES, states=STATES)
    time_steps(model, runner, PAGES, MAX_PAGES_PER_ROW * PAGE_SIZE)
    warm = list(launches)

    settings = pb.WarmupCall(max_batch_prefill_tokens=512, overlap_scheduling=True, prefix_caching=True)
    drafter = ScriptedDrafter(lambda row: [0] * (row.slot % 3 + len(row) % 2))
    core = EngineCore(runner, DataParallelEncoder(model.tower, ONE_RANK), PAGES, settings, drafter=drafter)
    _serve(core, runner, PromptBuilder(checkpoint), model.tower, len(lora_modules or ()))
    return warm, list(launches)[len(warm) :]


def _serve(core, runner, builder, tower, adapter_count):
    """Add requests of every kind to a growing batch, which decodes eagerly and then from graphs, with drafts."""
    drafted = 0
    adapters = itertools.cycle([None, *range(adapter_count)])
    info = pb.ShardInfo(tower_adapters=tower.adapters)
    kinds = zip(CHOICES, *map(itertools.cycle, [PROMPT_LETTERS, PICTURE_SIZES, SAMPLINGS]), strict=False)
    for number, (choices, letters, size, sampling) in enumerate(kinds):
        pictures = [picture(number, *size)] if size else []
        prompt = build_prompt(builder, chat(*pictures, ("q7" * letters)[:letters]))
        prompt = with_adapter(prompt, next(adapters), info)
        params = Params(max_tokens=500, n=choices, ignore_eos=True, **sampling)
        request = new_request(Generation(prompt, params, builder.tokenizer, []), number)
        pixels = [pb.Pixels(digest=image.digest, data=image.pixels.tobytes()) for _, image in prompt.images]
        # With an image, slices are so small that the tower pauses at odd places.
        flops = sum(tower.flops(image.pixels.shape) for _, image in prompt.images) / 2.7 or 1e18
        call = pb.PrefillCall(new_batch_id=1, requests=[request], pixels=pixels, flops=flops, idle_flops=flops)
        for _ in range(100):
            (reply,) = core.prefill(call)
            assert not reply.failures
            list(core.concatenate(pb.ConcatenateCall(batch_ids=[0, 1])))
            if any(token.request_id == number for token in reply.tokens):
                break
            call = pb.PrefillCall(new_batch_id=1, flops=4 * call.flops, idle_flops=4 * call.flops)
        replies = list(core.decode(pb.DecodeCall(steps=2)))
        drafted += replies[-1].drafted_tokens
        if number == 4:
            runner.capture_graphs(MAX_PAGES_PER_ROW)
    assert len(replies[-1].tokens) == sum(CHOICES) and drafted
