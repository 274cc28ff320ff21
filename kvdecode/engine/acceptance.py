"""The chance that a model's drafted token is right, learnt from those before it."""

from dataclasses import dataclass

from kvdecode.engine.task import Logits
from kvdecode.runtime import Sampler

_MARGINS = (0.15, 0.3, 0.6, 1.0, 1.5, 2.2, 3.5)
_CHANCES = (0.4, 0.55, 0.65, 0.8, 0.88, 0.93, 0.97, 0.99)
"""By how many of the margins a token wins, until drafts show otherwise."""
_USUAL_CHANCE = 0.8
_SUREST = 0.99
_LUCK = 0.15
"""A request that is this near to what was expected of it is taken to be like any other."""


def certainty(sampler: Sampler, logits: Logits, token: int) -> int:
    """By how many of the margins its logit could fall, and the sampler still draw `token`.

    That holds for any settings and constraint, and takes the request's random numbers into account.
    """
    logit, low, high = logits[token], 0, len(_MARGINS)
    while low < high:
        middle = (low + high) // 2
        logits[token] = logit - _MARGINS[middle]
        low, high = (middle + 1, high) if sampler.draw(logits) == token else (low, middle)
    logits[token] = logit
    return low


@dataclass(slots=True)
class Tally:
    """How many recent tokens were right, of how many were expected to be or were tried."""

    right: float
    total: float

    @property
    def share(self) -> float:
        return self.right / self.total

    def add(self, right: float, total: float, kept: float) -> None:
        self.right, self.total = self.right * kept + right, self.total * kept + total


class Acceptance:
    """All requests teach it, and a `record` says how far one of them departs from the rest."""

    def __init__(self) -> None:
        self._by_certainty = [Tally(8 * chance, 8) for chance in _CHANCES]
        self._overall = Tally(16 * _USUAL_CHANCE, 16)

    @staticmethod
    def new_record(is_edited: bool) -> Tally:
        """A request whose logits are edited, which no drafter sees, must earn its trust."""
        return Tally(0.6, 1) if is_edited else Tally(2, 2)

    def chance(self, record: Tally, certainty: int | None = None) -> float:
        """Without a `certainty`, of a token that is yet to be drafted."""
        tally = self._overall if certainty is None else self._by_certainty[certainty]
        share = record.share
        trust = min(share / (1 - _LUCK), max(share / (1 + _LUCK), 1))
        return min(tally.share * trust, _SUREST)

    def add(self, record: Tally, certainty: int, right: bool) -> None:
        record.add(right, self._by_certainty[certainty].share, 0.95)
        self._by_certainty[certainty].add(right, 1, 0.98)
        self._overall.add(right, 1, 0.99)
