"""Drafts from a smaller model, which has its own runner and pages."""

import math
from dataclasses import dataclass
from time import perf_counter

from kvdecode.engine.draft_lengths import CHEAP_ROW, FULL_ROW, Offer
from kvdecode.engine.generation import Generation
from kvdecode.engine.pages import TokenSequence
from kvdecode.engine.snapshots import open_pool
from kvdecode.errors import KVDecodeError
from kvdecode.runtime import Row, Runner, Sampler

_ALLOWANCE = 0.015
"""The share of each step that may be spent on drafts that are expected to fail."""
_SAVINGS = 2
"""The most steps, of those that drafts have saved, that may be spent so too."""
_HORIZON = 256
"""The most tokens that a request is trusted to go on for, to repay reading its prompt."""


@dataclass(slots=True)
class _Tally:
    """Recent drafted tokens, up to the first wrong one of each draft."""

    right: float
    tried: float

    @property
    def chance(self) -> float:
        return self.right / self.tried

    def add(self, right: int, tried: int) -> None:
        kept = 0.96**tried
        self.right, self.tried = self.right * kept + right, self.tried * kept + tried


@dataclass(slots=True, eq=False)
class Shadow:
    """A request as the draft model has it: the tokens that it last saw, then its draft."""

    tally: _Tally
    sequence: TokenSequence
    real: int = 0
    """How many of the tokens are the request's."""
    spent: float = 0
    """On the draft that is being checked."""
    failed: bool = False


class DraftModel:
    def __init__(self, runner: Runner, target: Runner, prefix_cache: bool) -> None:
        self.runner = runner
        self.pool = open_pool(runner, prefix_cache)
        self.price = _relative_cost(runner, target)
        self._vocab_size = min(runner.vocab_size, target.vocab_size)
        self._tally = _Tally(2.4, 3)
        self._credit = 0.0

    def follow(self, task: Generation) -> Shadow:
        """A new request starts from the record of those before it."""
        return Shadow(_Tally(3 * self._tally.chance, 3), TokenSequence([], task.sequence.namespace))

    def offer(self, task: Generation, shadow: Shadow, most: int, share: float) -> Offer:
        """`share` is what a token costs in this batch, if it costs 1 alone."""
        if shadow.failed:
            return Offer([])
        most = min(most, self.pool.ceiling(task.end) - task.end + 1)
        reading = max(task.end - shadow.sequence.cached - 2, 0) * FULL_ROW * self.price
        price = self.price * share + reading / min(task.room, _HORIZON)
        probes = self._credit >= reading + self.price + CHEAP_ROW
        return Offer([shadow.tally.chance] * most, price, int(probes))

    def draft(self, orders: list[tuple[Generation, Shadow, int]]) -> list[list[int]]:
        """Up to so many tokens for each request. One with much to read first takes some steps."""
        self._credit += _ALLOWANCE
        lengths: dict[Shadow, int] = {}
        samplers: dict[Shadow, Sampler] = {}
        for task, shadow, count in orders:
            self._align(shadow, task.sequence.tokens)
            if len(lengths) < self.runner.limits.max_batch and not shadow.failed:
                lengths[shadow], samplers[shadow] = task.end + count, task.copy_sampler()
        while samplers := self._step(samplers):
            samplers = {s: v for s, v in samplers.items() if len(s.sequence.tokens) < lengths[s]}
        return [shadow.sequence.tokens[shadow.real :] for _, shadow, _ in orders]

    def review(self, shadow: Shadow, drafted: int, accepted: int) -> None:
        for tally in (self._tally, shadow.tally):
            tally.add(accepted, min(accepted + 1, drafted))
        saved = accepted - shadow.spent - drafted * CHEAP_ROW
        self._credit, shadow.spent = min(max(self._credit + saved, 0), _SAVINGS), 0

    def _align(self, shadow: Shadow, tokens: list[int]) -> None:
        """Take on the request's new tokens, and keep the KV of as much draft as came true."""
        sequence, same, last = shadow.sequence, shadow.real, len(tokens) - 1
        while same < min(len(sequence.tokens), last) and sequence.tokens[same] == tokens[same]:
            same += 1
        self.pool.invalidate(sequence, min(same, last))
        sequence.tokens[same:] = new = tokens[same:]
        shadow.real = len(tokens)
        shadow.failed |= max(new, default=0) >= self._vocab_size
        self.pool.classify(sequence)
        self.pool.reuse(sequence, last)

    def _step(self, samplers: dict[Shadow, Sampler]) -> dict[Shadow, Sampler]:
        """Feed each what it has not read, as far as fits. Returns those that drew a token."""
        rows: dict[Shadow, Row] = {}
        budget = self.runner.limits.step_tokens
        for shadow, sampler in samplers.items():
            sequence = shadow.sequence
            start, length = sequence.cached, len(sequence.tokens)
            end = min(length, start + budget)
            if end == start:
                break
            if not self.pool.reserve(sequence, length):
                self._give_up(shadow)
                continue
            budget -= end - start
            draws = end == length
            rows[shadow] = self.pool.row(sequence, end, int(draws), sampler if draws else None)

        try:
            tokens = self.runner.step([*rows.values()]) if rows else []
        except (KVDecodeError, MemoryError, IndexError):  # the last: a bias beyond its vocabulary
            for shadow in rows:
                self._give_up(shadow)
            return {}
        drew = {}
        for (shadow, row), token in zip(rows.items(), tokens, strict=True):
            if row.results and not 0 <= token < self._vocab_size:
                self._give_up(shadow)
                continue
            self.pool.advance(shadow.sequence, len(row.tokens))
            shadow.spent += self.price * (1 + (len(row.tokens) - 1) * FULL_ROW)
            if row.results:
                shadow.sequence.tokens.append(token)
                drew[shadow] = samplers[shadow]
                drew[shadow].accept(token)
        return drew

    def _give_up(self, shadow: Shadow) -> None:
        shadow.failed = True
        self.pool.uncache(shadow.sequence)


def _relative_cost(runner: Runner, target: Runner) -> float:
    """A step of one over a step of the other. Both must be fresh: it writes their first page."""
    best = {runner: math.inf, target: math.inf}
    try:
        for timed in [runner, target] * 6:
            start = perf_counter()
            timed.step([Row([0], 0, [0], 1)])
            best[timed] = min(best[timed], perf_counter() - start)
    except (KVDecodeError, MemoryError):
        return 1
    return best[runner] / best[target]
