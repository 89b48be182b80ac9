"""A drafter whose guesses a test dictates."""

from itertools import chain, repeat
from types import SimpleNamespace

from trifocal_proto import generate_pb2 as pb
from trifocal_shard.speculation.cost import StepCost
from trifocal_shard.speculation.draft import Guess
from trifocal_shard.speculation.drafter import Drafter

ALMOST_FREE = StepCost(weights=1e9, token=1, key_of_token=0, key_of_row=0, max_drafts=1000)


class ScriptedDrafter(Drafter):
    """`script` gives the token ids that a row is to guess, each with the same `chance`."""

    def __init__(self, script, cost=ALMOST_FREE, chance=1, max_tokens=1000):
        super().__init__(max_tokens, cost, tokenizer=None)
        self.script = script
        self.chance = chance

    def _guesser_of(self, row):
        def guesses(_):
            listed = [Guess(token_id, self.chance, pb.DRAFT_SOURCE_PREDICTION) for token_id in self.script(row)]
            return chain(listed, repeat(None))

        return SimpleNamespace(success=self.chance, guesses=guesses)
