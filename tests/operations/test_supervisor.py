"""Losses of the shard that the requests in flight do not explain, or explain only too well."""

import os
import signal
from unittest.mock import patch

import pytest

from tests.support.engines import chat, finished, greedy, running
from tests.support.forked_shards import ForkedShard
from trifocal.runtime import processes
from trifocal_router.errors import GenerationError
from trifocal_router.shard_client import ShardClient
from trifocal_router.structured.formats import Format

DIGIT = greedy(chat("Hi"), 5, format=Format(regex="[0-9]"))


@pytest.fixture
async def engine(qwen):
    shards = []

    def spawn(command, environment):
        shards.append(ForkedShard(command, environment))
        return shards[-1]

    async with running(qwen, spawned=shards, shard_timeout=3) as engine:
        with patch.object(processes, "spawn_shard", spawn):
            engine.shards = shards
            yield engine


async def test_requests_that_each_kill_the_shard_are_no_crash_loop(engine):
    def deadly(self, call, send=ShardClient.send):
        engine.shards[-1].kill()
        return send(self, call)

    with patch.object(ShardClient, "send", deadly):
        for _ in range(5):
            with pytest.raises(GenerationError, match="failed twice"):
                await finished(engine, greedy(chat("Hi"), 900))
    assert (await finished(engine, DIGIT)).choices[0].text.isdigit()


async def test_a_grammar_that_kills_the_shard_fails_after_the_second_time(engine):
    async def deadly(self, grammar, compile=ShardClient.compile):
        engine.shards[-1].kill()
        return await compile(self, grammar)

    with patch.object(ShardClient, "compile", deadly), pytest.raises(GenerationError, match="lost twice"):
        await engine.start(DIGIT)
    await finished(engine, DIGIT)
    assert len(engine.shards) == 3


async def test_a_shard_that_hangs_with_only_a_grammar_to_compile_is_replaced(engine):
    os.kill(engine.shards[0].pid, signal.SIGSTOP)
    assert (await finished(engine, DIGIT)).choices[0].text.isdigit() and len(engine.shards) == 2
