"""Losses of the shard that the requests in flight do not explain, or explain only too well."""

import asyncio
import os
import signal
from unittest.mock import patch

import pytest

from tests.support.engines import chat, finished, greedy, outcome, running, until
from tests.support.forked_shards import ForkedShard
from trifocal.runtime import processes
from trifocal_router.errors import GenerationError, InvalidRequestError
from trifocal_router.shard_client import ShardClient
from trifocal_router.structured.formats import Format

pytestmark = pytest.mark.slow  # each restarts a shard, or outwaits the watchdog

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


async def test_requests_whose_clients_leave_after_one_crash_are_no_crash_loop(engine):
    """No trial ever finds these culprits."""

    def deadly(self, call, send=ShardClient.send):
        engine.shards[-1].kill()
        return send(self, call)

    with patch.object(ShardClient, "send", deadly):
        for _ in range(6):
            generation = await engine.start(greedy(chat("Hi"), 900))
            await until(lambda: engine.scheduler.quarantine)
            generation.end()
    assert (await finished(engine, greedy(chat("Hi"), 5))).choices[0].finish


async def test_a_grammar_that_kills_the_shard_fails_after_the_second_time(engine):
    async def deadly(self, *grammar, compile=ShardClient.compile):
        engine.shards[-1].kill()
        return await compile(self, *grammar)

    with patch.object(ShardClient, "compile", deadly), pytest.raises(GenerationError, match="lost twice"):
        await engine.start(DIGIT)
    await finished(engine, DIGIT)
    assert len(engine.shards) == 3


async def test_a_shard_that_hangs_with_only_a_grammar_to_compile_is_replaced(engine):
    os.kill(engine.shards[0].pid, signal.SIGSTOP)
    assert (await finished(engine, DIGIT)).choices[0].text.isdigit() and len(engine.shards) == 2


async def test_grammars_that_compile_do_not_hide_a_hung_model_thread(engine):
    def lose_a_call(self, call, send=ShardClient.send):
        call.number += len(engine.shards) == 1  # the first shard's model thread waits for the number in between
        return send(self, call)

    await finished(engine, DIGIT)
    with patch.object(ShardClient, "send", lose_a_call):
        waiting = await engine.start(greedy(chat("Hi"), 5))
        for length in range(2, 600):
            (await engine.start(greedy(chat("Hi"), 5, format=Format(regex=f"a{{{length}}}")))).end()
            if len(engine.shards) > 1:
                break
            await asyncio.sleep(0.1)
        assert len(engine.shards) == 2 and (await waiting.result())[0].finish


async def test_a_slow_compile_restarts_nothing_and_holds_up_no_step(engine):
    may_answer = asyncio.Event()

    async def slow(self, *grammar, compile=ShardClient.compile):
        await may_answer.wait()
        return await compile(self, *grammar)

    with patch.object(ShardClient, "compile", slow):
        constrained = asyncio.create_task(finished(engine, DIGIT))
        await until(lambda: engine.grammars.awaits_shard)
        await finished(engine, greedy(chat("Hi"), 5))
        await asyncio.sleep(engine.options.shard_timeout + 1)
        may_answer.set()
        assert (await constrained).choices[0].text.isdigit() and len(engine.shards) == 1


async def test_after_a_crash_only_those_with_a_grammar_wait_for_its_compile(engine):
    request = greedy(chat("Hi"), 300, format=Format(regex="[0-9]{300}"))
    expected = outcome(await finished(engine, request))
    may_answer = asyncio.Event()

    async def slow(self, *grammar, compile=ShardClient.compile):
        await may_answer.wait()
        return await compile(self, *grammar)

    with patch.object(ShardClient, "compile", slow):
        generation = await engine.start(request)
        await anext(aiter(generation))
        engine.shards[0].kill()
        await finished(engine, greedy(chat("Hi"), 5))
        assert not generation.ended and not generation.is_ready
        may_answer.set()
        await generation.result()
    assert outcome(generation) == expected


async def test_a_grammar_that_new_shards_refuse_ends_its_requests(engine):
    generation = await engine.start(greedy(chat("Hi"), 900, format=Format(regex="[0-9]{900}")))
    await anext(aiter(generation))
    with patch.object(ShardClient, "compile", return_value="no"), pytest.raises(InvalidRequestError, match="valid: no"):
        engine.shards[0].kill()
        await generation.result()
