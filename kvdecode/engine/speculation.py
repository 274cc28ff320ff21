"""Guesses at the next tokens, which a step checks beside the one that it must compute.

Nothing here decides a token: the loop draws each one as ever, and a draft that turns out to
equal the draw has only saved it a step.
"""

from collections import deque
from collections.abc import Callable
from time import perf_counter

from kvdecode.engine.acceptance import Acceptance, certainty
from kvdecode.engine.draft_lengths import Offer, draft_lengths, rate_of
from kvdecode.engine.drafter import Draft, Drafter, Request
from kvdecode.engine.generation import Generation
from kvdecode.engine.ngram_lookup import Lookup
from kvdecode.engine.step_costs import StepCosts
from kvdecode.engine.task import Task
from kvdecode.runtime import Row, Runner

Lengthen = Callable[[Task, Row, list[int]], Row]
"""Adds a draft to a row, as far as there is room."""

_LONGEST = 7
_REST = 64
"""Plain steps after one that failed with its drafts."""
_ALLOWANCE = 0.006
"""The share of each step that may be lost on looking for drafts, and on trying them."""
_DEBT, _SAVINGS = -3, 1
"""In steps: the loss at which it rests, and the most of its gains that it may spend on trials."""
_HORIZON = 256
"""The most tokens that a request is trusted to go on for, to repay reading its prompt."""


class Speculator:
    """Call `propose`, run the step, call `measure`, and then `review` each draft.

    Lookup costs nothing, so it also stands in for a drafter wherever it is as good.
    """

    def __init__(self, target: Runner, drafter: Drafter | None) -> None:
        self.drafter = drafter
        self.costs = StepCosts(8 if target.device == "cpu" else 32)
        self.clock = perf_counter
        self.drafted = self.accepted = 0
        self._limits = target.limits
        self._mixes_rows = target.name == "paged"
        """Other runners take a row of several tokens out of the batch, and run it alone."""
        self._acceptance = Acceptance()
        self._prices: dict[int, deque[float]] = {}
        """The latest of a drafter's token, by the bit length of a step's count of tokens."""
        self._requests: dict[tuple[int, int], Request] = {}
        self._balance = 0.0
        """The steps that drafts have lately saved, less all that they have cost."""
        self._resting = 0
        self._streak, self._longest_streak = 0, 2
        """Of steps with drafts. A plain one follows, for their costs to be compared with."""
        self._torn = False
        """An interrupt may have left the books half written."""

        self._times: tuple[float, float] | None = None
        """When `propose` began and ended."""
        self._follows = False
        self._fed = self._guessed = 0

    def propose(self, tasks: list[Task], rows: list[Row], lengthen: Lengthen) -> dict[Task, Draft]:
        """Drafts for some of the rows that decode, which together fit the step."""
        if self._resting:
            self._resting -= 1
            self._times, self._fed = None, 0
            return {}
        began = self.clock()
        if self._torn:
            self._requests = {}
            if self.drafter is not None:
                self.drafter.forget(None)
        self._torn = True
        drafts, self._guessed = self._follow(tasks, rows), 0
        if self._streak >= self._longest_streak:
            drafts, self._longest_streak = [], min(2 * self._longest_streak, 64)
        elif not (self._mixes_rows or len(rows) == 1):
            drafts = []
        chosen = self._draft(drafts, rows, lengthen) if drafts else {}
        self._streak = self._streak + 1 if chosen else 0
        self._torn = False
        self._times = began, self.clock()
        return chosen

    def measure(self, rows: list[Row]) -> None:
        """Take in the time of the step that has just run."""
        times, self._times = self._times, None
        if times is None or not self._requests:
            return
        seconds, fed, costs = self.clock() - times[1], self._fed, self.costs
        tokens = sum(len(row.tokens) for row in rows)
        if costs.add(tokens, seconds, self._follows) and self._streak < 2:
            self._longest_streak = 1
        cost, plain = costs.likely(tokens), costs.likely(fed)
        thinking = cost * (times[1] - times[0]) / seconds if seconds > 0 else 0
        if self._guessed:  # Either time is capped, since the process may have been kept waiting.
            price = self._price(fed)
            if thinking:
                prices = self._prices.setdefault(fed.bit_length(), deque([price] * 2, 9))
                prices.append(thinking / self._guessed)
            thinking = min(thinking, 2 * price * self._guessed) or price * self._guessed
        else:
            thinking = min(thinking, plain / 4)
        self._balance += _ALLOWANCE + 1 - (cost + thinking) / plain
        if self._balance < _DEBT and tokens == fed:
            self._resting = int(min((_DEBT - self._balance) / _ALLOWANCE, _REST)) + 1
            self._balance = min(self._balance + self._resting * _ALLOWANCE, 0)

    def review(self, draft: Draft, accepted: int) -> None:
        self.drafted += len(draft.tokens)
        self.accepted += accepted
        self._balance += accepted / max(self._fed, 1)
        drawn = draft.task.sequence.tokens[draft.row.position + 1 :]
        for (guess, sureness), token in zip(draft.guesses, drawn, strict=False):
            self._acceptance.add(draft.request.record, sureness, guess == token)
            if guess != token:
                break

    def rest(self) -> None:
        self._resting, self._times = _REST, None

    def close(self) -> None:
        if self.drafter is not None:
            self.drafter.close()

    def _follow(self, tasks: list[Task], rows: list[Row]) -> list[Draft]:
        """Empty drafts for the requests that decode now. Any other request is forgotten."""
        before, self._requests = self._requests, {}
        drafts, fed, known = [], 0, 0
        for task, row in zip(tasks, rows, strict=True):
            fed += len(row.tokens)
            decodes = len(row.tokens) == row.results == task.end - row.position == 1
            if decodes and isinstance(task, Generation):
                key = (task.id, task.shifted)
                if request := before.pop(key, None):
                    known += 1
                else:
                    record = Acceptance.new_record(is_edited=task.sampler is None)
                    request = Request(Lookup(task.sequence.tokens), record)
                self._requests[key] = request
                if (room := task.room) > 1:  # The last position gives a token too.
                    drafts.append(Draft(request, task, row, min(_LONGEST, room - 1)))
        self._follows, self._fed = known == fed == self._fed, fed
        if self.drafter is not None:
            for gone in before.values():
                self.drafter.forget(gone)
        return drafts

    def _draft(self, drafts: list[Draft], rows: list[Row], lengthen: Lengthen) -> dict[Task, Draft]:
        fed, cost, limits, drafter = self._fed, self.costs.hoped, self._limits, self.drafter
        self._balance = min(max(self._balance, _DEBT - 1), _SAVINGS)
        offers = [Offer(draft.request.lookup.chances(draft.most)) for draft in drafts]
        trial = None
        if drafter is not None and drafter.is_ready(fed):
            trial = self._offer_model(drafter, drafts, offers)
        if trial is None and not any(chances for chances, _ in offers):
            return {}

        spare = min(limits.step_tokens - fed, limits.step_results - sum(r.results for r in rows))
        lengths, rate = draft_lengths(offers, fed, cost, spare)
        modelled = []
        for draft, offer, length in zip(drafts, offers, lengths, strict=True):
            if length and offer.price:
                modelled.append(draft)
            elif length:
                draft.tokens = draft.request.lookup.draft(length)
                fed, spare = fed + length, spare - length
        if trial is not None and not (modelled or trial.tokens):
            modelled = [trial]
        if drafter is not None and modelled:
            self._run(drafter, modelled, lengthen, rate, fed, spare)
        return {draft.task: draft for draft in drafts if draft.tokens or draft.guesses}

    def _offer_model(
        self, drafter: Drafter, drafts: list[Draft], offers: list[Offer]
    ) -> Draft | None:
        """Put the drafter's offers where they beat the lookup's.

        Returns a draft that it can afford at a loss, to find out whether the chances have changed.
        """
        fed, cost, trial = self._fed, self.costs.hoped, None
        price, plain = self._price(fed), cost(fed)
        least = (price + cost(fed + 1) - plain) * fed / plain
        for index, draft in enumerate(drafts):
            if draft.request.failed:
                continue
            unread = drafter.unread(draft.request, draft.task)
            reading = drafter.price * self.costs.likely(unread) if unread else 0
            if self._balance * plain >= reading + drafter.price * self.costs.likely(fed) + 0.2:
                trial = draft
            if (chance := self._acceptance.chance(draft.request.record)) > least:
                repaying = reading / min(draft.task.room, _HORIZON)
                offer, lookup = Offer([chance] * draft.most, price + repaying), offers[index]
                if not lookup.chances or rate_of(offer, fed, cost) > rate_of(lookup, fed, cost):
                    offers[index] = offer
        return trial

    def _run(
        self,
        drafter: Drafter,
        drafts: list[Draft],
        lengthen: Lengthen,
        rate: float,
        fed: int,
        spare: int,
    ) -> None:
        """Draft while a token is expected to give more than `rate` tokens for its cost."""
        cost, price, chance = self.costs.hoped, self._price(self._fed), self._acceptance.chance
        samplers = {draft: draft.task.copy_sampler() for draft in drafts}
        while drafts:
            orders = {}
            for draft in drafts[: max(spare, 0)]:
                row = lengthen(draft.task, draft.row, [*draft.tokens, 0])
                if len(row.tokens) == len(draft.tokens) + 2:
                    orders[draft] = row, samplers[draft]
            drafts = []
            for draft, token, logits in drafter.step(orders) if orders else ():
                record, sampler = draft.request.record, samplers[draft]
                draft.guesses.append((token, sureness := certainty(sampler, logits, token)))
                draft.chance *= chance(record, sureness)
                self._guessed += 1
                if draft.chance <= rate * _least_rise(cost, fed):
                    continue
                draft.tokens.append(token)
                fed, spare = fed + 1, spare - 1
                pays = draft.chance * chance(record) > rate * (price + _least_rise(cost, fed))
                if pays and len(draft.tokens) < draft.most and not draft.task.stops_at(token):
                    sampler.accept(token)
                    drafts.append(draft)

    def _price(self, fed: int) -> float:
        """Of one of the drafter's tokens."""
        if prices := self._prices.get(fed.bit_length()):
            return sorted(prices)[len(prices) // 2]
        assert self.drafter is not None
        # Its step is less bound by bandwidth than the target's, so it gains less from a batch.
        return self.drafter.price * self.costs.likely(4 * fed) / self.costs.likely(4) / fed


def _least_rise(cost: Callable[[int], float], fed: int) -> float:
    """What one more token costs, or its share of a stair that two would climb."""
    return min(cost(fed + 1) - cost(fed), (cost(fed + 2) - cost(fed)) / 2)
