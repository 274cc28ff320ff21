"""How long drafts should be. Costs are in steps of the model for one token."""

from collections.abc import Callable
from typing import NamedTuple

Cost = Callable[[int], float]
"""Of a step, by its count of tokens."""


class Offer(NamedTuple):
    chances: list[float]
    """For each token that can be drafted, the chance that it is right if those before are."""
    price: float = 0
    """Of drafting one token."""


def draft_lengths(offers: list[Offer], fed: int, cost: Cost, spare: int) -> tuple[list[int], float]:
    """Add up to `spare` tokens to a step that feeds `fed`, for the most tokens for its cost.

    Returns that rate too. A fuller step already has a better one, so drafts shrink as it grows.
    """
    best = plain = fed / cost(fed)
    tokens = []
    for index, (chances, price) in enumerate(offers):
        reached = 1.0
        for chance in chances:
            reached *= chance
            tokens.append((price * plain - reached, index, reached, price))
    tokens.sort()

    gain, spent, taken = float(fed), 0.0, 0
    # The cost may rise in stairs, so a token that does not pay can lead to some that do.
    for count, (_, _, reached, price) in enumerate(tokens[: max(spare, 0)], 1):
        gain, spent = gain + reached, spent + price
        if (rate := gain / (cost(fed + count) + spent)) > best:
            best, taken = rate, count
        elif count > taken + 3:
            break
    lengths = [0] * len(offers)
    for _, index, _, _ in tokens[:taken]:
        lengths[index] += 1
    return lengths, best


def rate_of(offer: Offer, fed: int, cost: Cost) -> float:
    """The best rate of a step in which every one of `fed` sequences had this offer."""
    shared = Offer(offer.chances, offer.price * fed)
    return draft_lengths([shared], 1, lambda each: cost(fed * each), len(offer.chances))[1] * fed
