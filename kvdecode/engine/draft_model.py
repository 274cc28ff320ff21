"""Drafts from a smaller model, which has its own runner and pages."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter

from kvdecode.engine.drafter import Draft, Drafter, Request
from kvdecode.engine.generation import Generation
from kvdecode.engine.pages import TokenSequence
from kvdecode.engine.snapshots import open_pool
from kvdecode.engine.task import Logits
from kvdecode.errors import KVDecodeError
from kvdecode.runtime import Row, Runner, Sampler


@dataclass(slots=True)
class _Shadow:
    """A request as the draft model has it: the tokens that it last saw, then its draft."""

    sequence: TokenSequence
    real: int = 0
    """How many of the tokens are the request's."""


class DraftModel(Drafter):
    def __init__(self, runner: Runner, target: Runner, prefix_cache: bool) -> None:
        self.runner = runner
        self.pool = open_pool(runner, prefix_cache)
        self.price = _relative_cost(runner, target)
        self._vocab_size = min(runner.vocab_size, target.vocab_size)
        self._shadows: dict[Request, _Shadow] = {}

    def unread(self, request: Request, task: Generation) -> int:
        shadow = self._shadows.get(request)
        return max(task.end - (shadow.sequence.cached if shadow else 0) - 2, 0)

    def forget(self, request: Request | None) -> None:
        if request is None:
            self._shadows = {}
            self.pool.reset([])
        elif shadow := self._shadows.pop(request, None):
            self.pool.uncache(shadow.sequence)

    def step(self, drafts: dict[Draft, tuple[Row, Sampler]]) -> Iterator[tuple[Draft, int, Logits]]:
        """Feed each what it has not read, as far as fits. Much takes the turns of several steps."""
        rows: dict[Draft, Row] = {}
        budget = self.runner.limits.step_tokens
        for draft, (_, sampler) in drafts.items():
            if not budget or len(rows) == self.runner.limits.max_batch:
                break
            if (sequence := self._writable(draft)) is not None:
                end = min(len(sequence.tokens), sequence.cached + budget)
                budget -= end - sequence.cached
                draws = end == len(sequence.tokens)
                rows[draft] = self.pool.row(sequence, end, int(draws), sampler if draws else None)

        try:
            tokens = self.runner.step([*rows.values()]) if rows else []
        except (KVDecodeError, MemoryError, IndexError):  # the last: a bias beyond its vocabulary
            for draft in rows:
                self._give_up(draft.request)
            return
        result = -1
        for (draft, row), token in zip(rows.items(), tokens, strict=True):
            result += row.results
            if row.results and not 0 <= token < self._vocab_size:
                self._give_up(draft.request)
                continue
            sequence = self._shadows[draft.request].sequence
            self.pool.advance(sequence, len(row.tokens))
            if row.results:
                sequence.tokens.append(token)
                yield draft, token, self.runner.logits[result]

    def close(self) -> None:
        self.runner.close()

    def _writable(self, draft: Draft) -> TokenSequence | None:
        """The draft's sequence, with pages for all that is unread."""
        request, theirs = draft.request, draft.task.sequence
        if request not in self._shadows:
            self._shadows[request] = _Shadow(
                TokenSequence([], theirs.namespace._replace(adapter=None))
            )
        shadow = self._shadows[request]
        knows_all = bool(draft.guesses) or self._align(shadow, theirs.tokens)
        sequence, length = shadow.sequence, len(shadow.sequence.tokens)
        if draft.guesses and length > self.pool.ceiling(shadow.real):
            return None
        fits = knows_all and length <= self.runner.limits.max_length
        if fits and self.pool.reserve(sequence, length):
            return sequence
        self._give_up(request)
        return None

    def _align(self, shadow: _Shadow, tokens: list[int]) -> bool:
        """Take on the request's new tokens, and keep the KV of as much draft as came true.

        False if one of them is beyond its vocabulary.
        """
        sequence, same, last = shadow.sequence, shadow.real, len(tokens) - 1
        while same < min(len(sequence.tokens), last) and sequence.tokens[same] == tokens[same]:
            same += 1
        self.pool.invalidate(sequence, min(same, last))
        sequence.tokens[same:] = new = tokens[same:]
        shadow.real = len(tokens)
        self.pool.classify(sequence)
        self.pool.reuse(sequence, last)
        return max(new, default=0) < self._vocab_size

    def _give_up(self, request: Request) -> None:
        request.failed = True
        self.forget(request)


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
