"""A budget of the whole server, such as of bytes or pixels, which its callers share."""

import asyncio
import math
from bisect import insort
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from trifocal_router.fairness.ticket import Ticket


class _Waiter(NamedTuple):
    account: "Account"
    amount: float
    granted: asyncio.Future[None]


@dataclass
class _Caller:
    held: float = 0
    accounts: dict["Account", None] = field(default_factory=dict)  # oldest first
    waiters: list[_Waiter] = field(default_factory=list)  # by priority, and then oldest first


class Budget:
    """Lets requests take from a capacity, and makes them wait when it is short. Use it only on its event loop.

    Two rules decide:

    - A caller may take only what leaves as much free as it then holds. So the last of the budget always goes to those
      who ask for little, and a small request does not wait for a large one.
    - The first account stands outside the budget, and may take whatever it asks for. When it closes, the oldest account
      of the next caller is first. So nobody starves, and accounts that each hold a part cannot deadlock.

    What is held is therefore at most the capacity, and what one account takes.
    """

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self.held: float = 0
        self._callers: OrderedDict[int, _Caller] = OrderedDict()  # that have an account, in the order of their turns
        self._least_wanted = math.inf  # no waiter asks for less

    def account(self, ticket: Ticket) -> "Account":
        """Return an empty account. It gets its place in the order when it first takes something."""
        return Account(self, ticket)

    @property
    def waiting(self) -> int:
        return sum(len(caller.waiters) for caller in self._callers.values())

    async def _take(self, account: "Account", amount: float) -> None:
        caller = self._callers.setdefault(account.ticket.caller, _Caller())
        caller.accounts[account] = None
        if self._allows(account, amount):
            self._add(account, amount)
            return
        waiter = _Waiter(account, amount, asyncio.get_running_loop().create_future())
        self._least_wanted = min(self._least_wanted, amount)
        insort(caller.waiters, waiter, key=lambda each: each.account.ticket.priority)
        try:
            await waiter.granted
        except asyncio.CancelledError:
            caller.waiters = [each for each in caller.waiters if each is not waiter]
            raise

    def _give_back(self, account: "Account", amount: float) -> None:
        self._add(account, -amount)
        self._wake()

    def _close(self, account: "Account") -> None:
        caller = self._callers.get(account.ticket.caller)
        if caller is None or account not in caller.accounts:
            return
        if account is self._first():
            self._callers.move_to_end(account.ticket.caller)
        self._add(account, -account.held)
        del caller.accounts[account]
        caller.waiters = [each for each in caller.waiters if each.account is not account]
        if not caller.accounts:
            del self._callers[account.ticket.caller]
        if not self._callers:
            self.held = 0  # and not what rounding has left
        self._wake()

    def _first(self) -> "Account":
        caller = next(iter(self._callers.values()))
        return next(iter(caller.accounts))

    def _free(self) -> float:
        return self.capacity - (self.held - self._first().held)

    def _allows(self, account: "Account", amount: float) -> bool:
        first = self._first()
        if account is first:
            return True
        held = self._callers[account.ticket.caller].held
        if account.ticket.caller == first.ticket.caller:
            held -= first.held
        return held + amount <= self._free() - amount

    def _add(self, account: "Account", amount: float) -> None:
        account.held += amount
        self._callers[account.ticket.caller].held += amount
        self.held += amount

    def _wake(self) -> None:
        """Grant what the rules now allow, caller by caller."""
        if not self._callers:
            return
        least_wanted = math.inf
        for caller in self._callers.values():
            if not caller.waiters:
                continue
            still_waiting = []
            for waiter in caller.waiters:
                if self._allows(waiter.account, waiter.amount) and not waiter.granted.cancelled():
                    self._add(waiter.account, waiter.amount)
                    waiter.granted.set_result(None)
                else:
                    still_waiting.append(waiter)
                    least_wanted = min(least_wanted, waiter.amount)
            caller.waiters = still_waiting
            if self._free() < 2 * self._least_wanted:
                return  # nothing more can be granted, however many callers wait
        self._least_wanted = least_wanted


class Account:
    """What one request holds of a budget. As a context manager, it closes at the end of the block."""

    def __init__(self, budget: Budget, ticket: Ticket) -> None:
        self.ticket = ticket
        self.held: float = 0
        self.budget = budget

    async def take(self, amount: float) -> None:
        """Wait until the budget allows so much more, and hold it."""
        await self.budget._take(self, amount)

    def add(self, amount: float) -> None:
        """Hold a little more at once, after a `take`. To wait for it half done would only keep the rest for longer."""
        self.budget._add(self, amount)

    def give_back(self, amount: float) -> None:
        """Return a part of what was taken."""
        self.budget._give_back(self, amount)

    def close(self) -> None:
        """Return all that was taken. Closing again does nothing."""
        self.budget._close(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
