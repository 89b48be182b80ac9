"""A real engine and shard process, driven from a test's event loop."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from unittest.mock import patch

from tests.support.forked_shards import ForkedShard
from trifocal.runtime import launcher, processes, supervisor
from trifocal_proto import generate_pb2 as pb
from trifocal_router.options import Options
from trifocal_router.params import Params
from trifocal_router.request import ChatPrompt, ImageItem, Request, VideoItem


@asynccontextmanager
async def running(folder, device="cpu", as_on_a_gpu=False, spawned=None, **options):
    """`as_on_a_gpu` turns on the padded static buffers of CUDA graphs, and launching steps ahead.

    `spawned` is a list that gets the shards' processes.
    """
    spawned = [] if spawned is None else spawned

    def spawn(*args, usual=processes.spawn_shard):
        spawned.append((ForkedShard if device == "cpu" else usual)(*args))
        return spawned[-1]

    def warmup_call(*args, usual=supervisor.warmup_call):
        call = usual(*args)
        call.MergeFrom(pb.WarmupCall(decode_graphs=as_on_a_gpu, overlap_scheduling=as_on_a_gpu))
        return call

    async with AsyncExitStack() as stack:
        with patch.object(supervisor, "warmup_call", warmup_call), patch.object(processes, "spawn_shard", spawn):
            settings = launcher.resolve(Options(model_id=str(folder), device=device, **{"num_shard": 1} | options))
            engine, _ = await stack.enter_async_context(launcher.launch(*settings))
        assert not engine.info.kernels.startswith("reference")
        yield engine
        health = await settled(engine)
        assert (health.free_pages, health.free_states) == (engine.info.pages, engine.info.states)


async def settled(engine):
    """The shard's health once it has heard of every cancellation, or after ten seconds."""
    for _ in range(200):
        if (health := await engine.health()).free_pages == engine.info.pages:
            break
        await asyncio.sleep(0.05)
    return health


async def until(condition):
    """Wait for a condition that has no event. It is an error if it does not come within two minutes."""
    async with asyncio.timeout(120):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def chat(*parts):
    """One user message of strings, images and videos."""
    content = []
    media = []
    for part in parts:
        if isinstance(part, str):
            content.append({"type": "text", "text": part})
        else:
            media.append(part if isinstance(part, VideoItem) else ImageItem(part))
            content.append({"type": media[-1].kind})
    return ChatPrompt([{"role": "user", "content": content}], media)


def greedy(prompt, max_tokens, **params):
    return Request(prompt, Params(max_tokens=max_tokens, temperature=0, **params))


async def finished(engine, request):
    generation = await engine.start(request)
    await generation.result()
    return generation


def outcome(generation):
    """What must not depend on anything but the request."""
    return [[(token.id, token.logprob) for token in choice.tokens] for choice in generation.choices]


async def together(engine, requests):
    """The scheduler sees all the requests at once, in this order, however long their intake takes."""
    with patch.object(engine.scheduler, "next_calls", list):
        generations = [await engine.start(request) for request in requests]
    engine._send_calls()
    for generation in generations:
        await generation.result()
    return generations


async def one_by_one(engine, requests):
    return [await finished(engine, request) for request in requests]


async def staggered(engine, requests):
    """Each request is sent when the one before has its first token, so that they join a running batch."""
    generations = []
    for request in requests:
        generations.append(await engine.start(request))
        await anext(aiter(generations[-1]))
    for generation in generations:
        await generation.result()
    return generations
