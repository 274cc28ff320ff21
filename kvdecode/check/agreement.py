"""Whether a runner's logits are as near to the reference's as rounding allows."""

from dataclasses import dataclass

import numpy as np

from kvdecode.check.plan import Plan
from kvdecode.weights.rows import Array


@dataclass(frozen=True)
class Reference:
    logits: Array
    """As `Plan.run` gives them."""
    tolerance: float
    """For the median of a sequence's `distances` in a phase."""
    outlier: float | None = None
    """For any one row. There is none where a near tie between experts may move a row far."""


@dataclass(frozen=True)
class Agreement:
    phase: str
    rows: int
    error: float | None
    """The median for the sequence that is furthest off. None if a logit is not finite."""
    worst: float | None
    tolerance: float
    passed: bool

    def __str__(self) -> str:
        if self.error is None or self.worst is None:
            return f"{self.phase}: the logits hold NaN or infinity"
        if self.error <= self.tolerance and not self.passed:
            return f"{self.phase}: one token's logits are off by {self.worst:.1%} of their spread"
        return (
            f"{self.phase}: the logits are off by {self.error:.2%} of their spread, "
            f"and rounding explains up to {self.tolerance:.1%}"
        )


def distances(found: Array, expected: Array) -> Array:
    """Each row's error as a share of its spread. Adding one number to all its logits is none."""
    is_banned = np.isneginf(found) & np.isneginf(expected)
    found, expected = (np.where(is_banned, 0, x).astype(np.float64) for x in (found, expected))
    with np.errstate(invalid="ignore"):
        # From the quartiles: unused tokens may lie hundreds below the rest, and would hide a fault.
        low, high = np.quantile(expected, [0.25, 0.75], axis=1)
        spread = np.maximum((high - low) / 1.35, expected.std(axis=1) / 100 + 1e-6)
        shares: Array = (found - expected).std(axis=1) / spread
    return shares


def compare(plan: Plan, found: Array, reference: Reference) -> list[Agreement]:
    phases: dict[str, dict[int, list[float]]] = {}
    feeds = (feed for feed in plan.feeds for _ in feed.places)
    for feed, distance in zip(feeds, distances(found, reference.logits), strict=True):
        phases.setdefault(feed.phase, {}).setdefault(feed.sequence, []).append(distance)
    return [_judge(phase, [*each.values()], reference) for phase, each in phases.items()]


def _judge(phase: str, sequences: list[list[float]], reference: Reference) -> Agreement:
    rows = np.concatenate(sequences)
    if not np.isfinite(rows).all():
        return Agreement(phase, len(rows), None, None, reference.tolerance, passed=False)
    error, worst = max(float(np.median(each)) for each in sequences), float(rows.max())
    passed = error <= reference.tolerance and worst <= (reference.outlier or worst)
    return Agreement(phase, len(rows), error, worst, reference.tolerance, passed)
