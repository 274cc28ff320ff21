"""What a step costs by its count of tokens, learnt from the steps that run anyway.

Machines change pace, and sequences grow. So no time is kept: only how it changes between two
neighbouring steps of one batch. A Kalman filter fits the slopes of log time over log count to
those changes, and limits how far any one of them can move it.
"""

import math

import numpy as np

_KNOTS = np.array([1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64, 256])
_MOST = int(_KNOTS[-1])
_SPANS = np.clip(
    np.log(np.arange(_MOST + 1).clip(1)[:, None] / _KNOTS[:-1]), 0, np.diff(np.log(_KNOTS))
)
"""For each count, how far it reaches into each stretch between two knots."""
_PLACES = np.arange(len(_KNOTS) - 1)
_DOUBT = 0.3**2 * 0.6 ** abs(_PLACES[:, None] - _PLACES)
"""The slopes' covariance before any step is timed. Neighbours tend to be alike."""
_FITTING_INTERVAL = 0.02
"""Seconds of steps between two fits, so that fitting takes no share of a fast model's time."""
_AGEING = 256
"""After so many steps, a part of the doubt returns."""


class StepCosts:
    """Costs are in steps of one token."""

    def __init__(self, cheap_tokens: int) -> None:
        """Until steps show otherwise, those of up to `cheap_tokens` mostly wait for the weights."""
        self._slopes = (0.6 * _KNOTS[:-1] / cheap_tokens).clip(0.02, 0.8)
        self._covariance = _DOUBT
        self._noise = 0.05
        self._before: tuple[int, float] | None = None
        self._unfitted = 0.0
        self._steps = 0
        self._tabulate()

    def likely(self, tokens: int) -> float:
        return self._likely[tokens] if tokens < _MOST else self._likely[-1] * tokens / _MOST

    def hoped(self, tokens: int) -> float:
        """Lower where little is known, so that plans try what may have been misjudged."""
        return self._hoped[tokens] if tokens < _MOST else self._hoped[-1] * tokens / _MOST

    def add(self, tokens: int, seconds: float, follows: bool) -> bool:
        """`follows` says that the step before decoded the same sequences, as this one did.

        Returns whether the change from that one was far from what it expected.
        """
        before, self._before = self._before, (tokens, seconds) if seconds > 0 else None
        self._unfitted += seconds
        self._steps += 1
        if self._steps % _AGEING == 0 and seconds > 0:
            self._doubt()
            self._tabulate()
        if not (follows and before and self._before):
            return False
        change = math.log(seconds / before[1])
        if tokens == before[0]:
            self._noise += 0.05 * (min(max(abs(change), 0.02), 3 * self._noise) - self._noise)
        elif self._unfitted >= _FITTING_INTERVAL and max(tokens, before[0]) <= _MOST:
            self._unfitted = 0
            return self._fit(before[0], tokens, change)
        return False

    def _fit(self, first: int, second: int, change: float) -> bool:
        spans = _SPANS[second] - _SPANS[first]
        surprise = float(change - spans @ self._slopes)
        shared = self._covariance @ spans
        variance = float(spans @ shared) + 2 * self._noise**2
        limit = 2.5 * math.sqrt(variance)
        step = min(max(surprise, -limit), limit) / variance
        self._slopes = np.maximum(self._slopes + shared * step, 0)
        if is_odd := abs(surprise) > limit:  # A stall, or it was too sure. The next steps will say.
            self._doubt()
        else:
            self._covariance = self._covariance - np.outer(shared, shared / variance)
        self._tabulate()
        return is_odd

    def _doubt(self) -> None:
        self._covariance = 0.95 * self._covariance + 0.05 * _DOUBT

    def _tabulate(self) -> None:
        hoped = self._slopes - np.sqrt(abs(self._covariance.diagonal())) / 3
        self._likely: list[float] = np.exp(_SPANS @ self._slopes).tolist()
        self._hoped: list[float] = np.exp(_SPANS @ np.maximum(hoped, self._slopes / 2)).tolist()
