"""Accounts for the pixels and tokens of one body's prompts, from their making until the shard has computed them."""

from collections.abc import Sequence

from trifocal_router.fairness.budget import Account
from trifocal_router.generation import Generation
from trifocal_router.request import InputPrompt

_BYTES_PER_TOKEN = 16  # its id and its three positions


class PromptMemory:
    """Reserves for all of a body's images at the first, taking the others to be alike.

    If it waited for each image, the budget would fill with half-made prompts, and only one could go on at a time.
    """

    def __init__(self, account: Account, prompts: Sequence[InputPrompt]) -> None:
        self.ticket = account.ticket
        self.used = 0
        self._account = account
        self._media_left = sum(len(prompt.media) for prompt in prompts)
        self._prompts_left = len(prompts)
        self._settled = 0  # of `used`

    async def reserve(self, image_bytes: int, at_least: int) -> None:
        """Wait until there is room for the next image."""
        spare = self._account.held - self.used
        if spare < max(image_bytes, at_least):
            for_all = min(image_bytes * self._media_left, self._account.budget.capacity // 4)
            await self._account.take(max(image_bytes, at_least, for_all) - spare)

    def use(self, image_bytes: int) -> None:
        self.used += image_bytes
        self._media_left -= 1
        if self.used > self._account.held:
            self._account.add(self.used - self._account.held)

    async def settle(self, generation: Generation) -> int:
        """Add a finished prompt's tokens and settings. Return all its bytes, for `release`."""
        more = _BYTES_PER_TOKEN * len(generation.prompt) + generation.sampling.ByteSize()
        more += generation.prompt.draft_sources.ByteSize()
        if generation.prompt.images:
            self._account.add(more)
        else:
            await self._account.take(more)
        self.used += more
        self._prompts_left -= 1
        if not self._prompts_left:
            self._account.give_back(self._account.held - self.used)
        own = self.used - self._settled
        self._settled = self.used
        return own

    def release(self, amount: int) -> None:
        """Return one prompt's part, and close the account with the last."""
        self._account.give_back(amount)
        if not self._account.held:
            self._account.close()
