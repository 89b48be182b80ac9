"""Learns from one row's answer how often each kind of candidate is right."""

from trifocal_shard.speculation.lookup import SURE_PRIOR, Candidate

# How many tries each estimate counts for, against those that refine it.
_PRIOR_WEIGHT = 6
_BROADER_WEIGHT = 1.5  # over the row's success: where little is predictable, a single hit is more likely luck
_LEAST_SUCCESS = 0.1
_MEMORY = 64  # tries, beyond which old ones fade


class HitRates:
    """Estimates a candidate's chance from its prior, and refines that by ever more particular counts.

    They are of candidates with its rule and prior, of those with its token, and of those after the same token. So a row
    learns that a tag's opening is certain, that the number in it is not, and that the page's text comes after its end.
    """

    def __init__(self) -> None:
        self._counts: dict[tuple, tuple[float, float]] = {}  # hits and tries

    def chance(self, candidate: Candidate, previous_id: int, success: float) -> float:
        """Return a candidate's chance, in a row of whose recent tokens a share of `success` was guessed."""
        chance = candidate.prior
        weight: float = _PRIOR_WEIGHT
        for key in _keys(candidate, previous_id):
            if counts := self._counts.get(key):
                hits, tries = counts
                chance = (hits + weight * chance) / (tries + weight)
            weight = _BROADER_WEIGHT / max(success, _LEAST_SUCCESS)
        return chance

    def count(self, candidate: Candidate, previous_id: int, is_hit: bool) -> None:
        for key in _keys(candidate, previous_id):
            hits, tries = self._counts.get(key, (0, 0))
            if tries < _MEMORY:
                self._counts[key] = hits + is_hit, tries + 1
            else:
                self._counts[key] = hits - hits / tries + is_hit, tries


def _keys(candidate: Candidate, previous_id: int) -> tuple[tuple, ...]:
    token_id, source, rule, prior = candidate
    kind = source, rule, prior > SURE_PRIOR  # a lost lookup's misses do not count once it has found its place
    return (kind, "prior", prior), (kind, "of", token_id), (kind, "after", previous_id)
