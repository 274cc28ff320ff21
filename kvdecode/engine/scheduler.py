"""Chooses the rows of each step. It handles only integers."""

from collections import Counter, OrderedDict

from kvdecode.engine.pages import PagePool, TokenSequence
from kvdecode.engine.task import Task, shifted_out
from kvdecode.engine.waiting import Waiting
from kvdecode.runtime import Limits, Row

_MOST_PASSED = 64
"""A step looks past so many calls whose prompts must wait, for one whose prompt need not."""


class Scheduler:
    """Calls are served in order. Decoding always runs, and prompts share a budget of tokens.

    A call with many tasks fills the batch only while no other wants a place, and short prompts
    pass a long one. When pages run out, contexts that are not running lose theirs first, then the
    youngest task of the largest call. Both keep their tokens and are recomputed later. The oldest
    task always makes progress, because one sequence fits the pool.
    """

    def __init__(self, limits: Limits, pool: PagePool) -> None:
        self.limits = limits
        self.pool = pool
        self.waiting = Waiting()
        self.running: list[Task] = []
        self.kept: OrderedDict[TokenSequence, None] = OrderedDict()
        """The sequences of contexts, which outlive their tasks, the least recently used first."""
        self.preemptions = 0
        self.cached_tokens = 0

    def keep(self, sequence: TokenSequence) -> TokenSequence:
        self.kept[sequence] = None
        return sequence

    def remove(self, task: Task) -> None:
        if task in self.waiting:
            self.waiting.remove(task)
        elif task in self.running:
            self.running.remove(task)
        if task.lends:
            self.keep(task.sequence)
        if task.sequence in self.kept:
            self.kept.move_to_end(task.sequence)
            self.pool.uncache(task.sequence, task.sequence.cached)
        else:
            self.pool.uncache(task.sequence)

    def schedule(self) -> tuple[list[Task], list[Row]]:
        self._grow_running()
        if self.waiting.count:
            self._admit()

        tasks: list[Task] = []
        rows: list[Row] = []
        tokens = self.limits.step_tokens
        spare_results = self.limits.step_results - len(self.running)
        for task in self.running:
            sequence = task.sequence
            start = sequence.cached
            end = task.end
            if end - start > 1:
                share = tokens if end - start <= tokens else tokens - self._owed(task, tokens)
                end = min(end, start + share, task.wanted + 1 + spare_results)
                tokens -= end - start
                if end == start:
                    continue
            results = max(end - task.wanted, 0)
            if results > 1:
                spare_results -= results - 1
            sampler = task.sampler if end == task.end else None
            tasks.append(task)
            rows.append(self.pool.row(sequence, end, results, sampler))
        return tasks, rows

    def reserve(self, sequence: TokenSequence, length: int) -> bool:
        """Reserve pages, at the cost of contexts that are not running if need be."""
        if self.pool.reserve(sequence, length):
            return True
        busy = {sequence, *(task.sequence for task in self.running)}
        for other in self.kept:
            if other.pages and other not in busy:
                self.pool.uncache(other)
                self.preemptions += 1
                if self.pool.reserve(sequence, length):
                    return True
        return False

    def trim(self, task: Task) -> None:
        """Free the pages that only drafts needed."""
        if task in self.running:
            self.pool.trim(task.sequence, task.end)

    def _grow_running(self) -> None:
        preempted: set[Task] = set()
        for task in self.running.copy():
            if task.kept_on_shift is not None:
                self._shift_if_full(task, task.kept_on_shift)
            self.pool.classify(task.sequence)
            while task not in preempted and not self.reserve(task.sequence, task.end):
                preempted.add(self._preempt(self._shares()))

    def _owed(self, task: Task, tokens: int) -> int:
        """Of a step's `tokens`, what a long prompt leaves for far shorter ones behind it."""
        behind = map(_unread, self.running[self.running.index(task) + 1 :])
        return min(sum(count for count in behind if 2 * count <= _unread(task)), tokens // 2)

    def _shares(self) -> Counter[object]:
        return Counter(task.call for task in self.running)

    def _preempt(self, shares: Counter[object]) -> Task:
        """Send the youngest task of the largest call back to wait."""
        task = max(reversed(self.running), key=lambda task: shares[task.call])
        self.waiting.add(task, first=True)
        self.running.remove(task)
        self.pool.uncache(task.sequence)
        self.preemptions += 1
        shares[task.call] -= 1
        return task

    def _make_way(self, task: Task, shares: Counter[object]) -> bool:
        """Preempt for `task`, if some call would then still have as many places as its own."""
        if is_owed := max(shares.values(), default=0) > shares[task.call] + 1:
            self._preempt(shares)
        return is_owed

    def _shift_if_full(self, task: Task, head: int) -> None:
        tokens = task.sequence.tokens
        if len(tokens) < self.limits.max_length or task.wanted < len(tokens) - 1:
            return
        gone = shifted_out(len(tokens), head)
        end = len(tokens) - len(tokens[gone])
        self.pool.invalidate(task.sequence, head)
        # No call between these two, so no interrupt either.
        del tokens[gone]
        task.wanted, task.end = end - 1, end

    def _admit(self) -> None:
        pool, limits = self.pool, self.limits
        backlog = [count for task in self.running if (count := _unread(task) - 1)]
        shares = self._shares()
        passed: set[object] = set()
        while len(passed) < _MOST_PASSED and (task := self.waiting.next(shares, passed)):
            ahead = (count for count in backlog if count < 2 * _unread(task))
            # Prompts that are being read hold back a new one, unless it is far shorter.
            if sum(ahead) >= limits.step_tokens or (task.origin and not task.origin.finish_reason):
                passed.add(task.call)
                continue
            if len(self.running) >= limits.max_batch and not self._make_way(task, shares):
                return
            sequence = task.sequence
            if task.kept_on_shift is not None:
                self._shift_if_full(task, task.kept_on_shift)
            pool.classify(sequence)
            # At least one token is fed, and every one whose logits are wanted.
            reusable = min(task.wanted, task.end - 1)
            if task.origin is not None and sequence.cached == 0:
                pool.inherit(sequence, task.origin.sequence)
            pool.uncache(sequence, reusable)
            pool.reuse(sequence, reusable)
            awaits_prefix = any(
                pool.will_provide(other.sequence, sequence, reusable) for other in self.running
            )
            fits = False
            while not awaits_prefix and not (fits := self.reserve(sequence, task.end)):
                if not self._make_way(task, shares):
                    break
            if not fits:
                if sequence not in self.kept:
                    pool.uncache(sequence)
                if not awaits_prefix:
                    return
                passed.add(task.call)
                continue
            self.running.append(task)
            self.waiting.remove(task)
            shares[task.call] += 1
            if task.cached_tokens is None:
                task.cached_tokens = sequence.cached
                self.cached_tokens += sequence.cached
            backlog.append(_unread(task) - 1)


def _unread(task: Task) -> int:
    return task.end - task.sequence.cached
