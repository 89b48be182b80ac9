"""The budgets of the whole server, and the worker threads that draw on them."""

import asyncio
import random
import threading

import pytest

from tests.support.engines import until
from trifocal_router.fairness.budget import Budget
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.fairness.workers import Workers


async def taking(budget, amount, ticket=None):
    """Return an account, and the task in which it takes the amount if it may."""
    account = budget.account(ticket or Ticket())
    task = asyncio.create_task(account.take(amount))
    await asyncio.sleep(0)
    return account, task


@pytest.mark.parametrize("size", [10, 30, 50, 99, 500])
async def test_many_large_takers_leave_room_for_a_smaller_one(size):
    budget = Budget(100)
    large = [await taking(budget, size) for _ in range(20)]
    _, small = await taking(budget, min(size, 100) / 2)
    assert small.done() and budget.waiting and size <= budget.held <= 100 + size
    for _, task in large:
        task.cancel()


async def test_one_caller_gets_at_most_half_and_takes_turns_at_what_is_too_large():
    budget = Budget(100)
    hog = [await taking(budget, 5, Ticket(1)) for _ in range(30)]
    assert 45 <= budget.held <= 55
    _, other = await taking(budget, 1000, Ticket(2))
    hog[0][0].close()
    await asyncio.sleep(0)
    assert other.done()
    for _, task in hog:
        task.cancel()


async def test_a_callers_urgent_request_is_granted_first():
    budget = Budget(15)
    (_, _), (holder, _), (_, earlier) = [await taking(budget, 5, Ticket(1)) for _ in range(3)]
    _, urgent = await taking(budget, 5, Ticket(1, priority=-1))
    holder.close()
    await asyncio.sleep(0)
    assert urgent.done() and not earlier.done()
    earlier.cancel()


@pytest.mark.parametrize("seed", range(10))
async def test_accounts_that_grow_at_random_all_end_within_the_bound(seed):
    rng = random.Random(seed)
    budget = Budget(100)
    peaks = []

    async def request(amounts):
        with budget.account(Ticket(rng.randrange(4), rng.randrange(2))) as account:
            for amount in amounts:
                await account.take(amount)
                peaks.append(budget.held)
                for _ in range(rng.randrange(3)):
                    await asyncio.sleep(0)

    tasks = [asyncio.create_task(request(rng.choices([1, 20, 60], k=3))) for _ in range(60)]
    for task in rng.sample(tasks, 15):
        await asyncio.sleep(0)
        task.cancel()
    for _ in range(5000):
        await asyncio.sleep(0)
    assert all(task.done() for task in tasks)
    assert 100 < max(peaks) <= 100 + 3 * 60 and budget.held == budget.waiting == 0


async def test_a_small_job_passes_large_ones_and_a_cancelled_one_holds_its_place_until_its_thread_ends():
    workers = Workers()
    may_end = threading.Event()
    started = []

    def large():
        started.append(1)
        may_end.wait()

    try:
        jobs = [asyncio.create_task(workers.decode(Ticket(), 10**9, large)) for _ in range(40)]
        await until(lambda: started)
        assert await workers.decode(Ticket(), 100, lambda: "small") == "small"
        for job in jobs[:-1]:
            job.cancel()
        await until(lambda: workers.images.waiting == 1)
        assert len(started) == 1
    finally:
        may_end.set()
    await jobs[-1]
    assert len(started) == 2
