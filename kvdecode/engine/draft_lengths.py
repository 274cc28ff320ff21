"""How long drafts should be. Costs are in steps of the model for one token."""

from dataclasses import dataclass

CHEAP_ROW = 0.07
"""One more token in a step that mostly waits for the weights."""
FULL_ROW = 0.22
"""One more token in a step that is bound by arithmetic."""


@dataclass(slots=True)
class Offer:
    chances: list[float]
    """For each token that can be drafted, the chance that it is right if those before are."""
    price: float = 0
    """Of drafting one token."""
    least: int = 0
    """So many are wanted even at a loss, to find out whether the chances have changed."""

    @property
    def worth(self) -> float:
        return self.chances[0] - self.price if self.chances else 0


def step_cost(rows: int, cheap_rows: int) -> float:
    return 1 + CHEAP_ROW * (min(rows, cheap_rows) - 1) + FULL_ROW * max(rows - cheap_rows, 0)


def draft_lengths(offers: list[Offer], rows: int, cheap_rows: int, spare: int) -> list[int]:
    """Add up to `spare` tokens to a step of `rows`, while each raises its tokens per cost.

    A fuller step already gets more for its cost, so drafts shrink as the batch grows.
    """
    lengths, reached = [0] * len(offers), [1.0] * len(offers)
    gain, cost, most = float(rows), step_cost(rows, cheap_rows), rows + spare
    growing = list(enumerate(offers))
    while growing:
        trying, growing = growing, []
        for i, offer in trying:
            if rows >= most or lengths[i] == len(offer.chances):
                continue
            reached[i] *= offer.chances[lengths[i]]
            extra = offer.price + (CHEAP_ROW if rows < cheap_rows else FULL_ROW)
            if reached[i] * cost > extra * gain or lengths[i] < offer.least:
                rows, gain, cost = rows + 1, gain + reached[i], cost + extra
                lengths[i] += 1
                growing.append((i, offer))
    return lengths
