"""Guesses at the next tokens, which a step checks beside the one that it must compute.

Nothing here decides a token: the loop draws each one as ever, and a draft that turns out to
equal the draw has only saved it a step.
"""

from dataclasses import dataclass

from kvdecode.engine.draft_lengths import Offer, draft_lengths, step_cost
from kvdecode.engine.draft_model import DraftModel, Shadow
from kvdecode.engine.generation import Generation
from kvdecode.engine.ngram_lookup import Lookup
from kvdecode.engine.task import Task
from kvdecode.runtime import Row, Runner

_LONGEST = 7
_REST = 64
"""Plain steps after one that failed with its drafts."""


@dataclass(slots=True)
class _Request:
    lookup: Lookup
    shadow: Shadow | None


@dataclass(slots=True)
class Draft:
    tokens: list[int]
    shadow: Shadow | None = None
    """If it came from the draft model."""


class Speculator:
    """Lookup costs nothing, so it also stands in for a draft model wherever it is as good."""

    def __init__(self, target: Runner, model: DraftModel | None) -> None:
        self.model = model
        self.cheap_rows = 4 if target.device == "cpu" else 32
        self.drafted = self.accepted = 0
        self._limits = target.limits
        self._mixes_rows = target.name == "paged"
        """Other runners take a row of several tokens out of the batch, and run it alone."""
        self._requests: dict[tuple[int, int], _Request] = {}
        self._resting = 0
        self._torn = False
        """An interrupt may have left the books half written."""

    def propose(self, tasks: list[Task], rows: list[Row]) -> dict[Task, Draft]:
        """Drafts for some of the rows that decode, which together fit the step."""
        if self._torn:
            self._requests = {}
            if self.model is not None:
                self.model.pool.reset([])
        self._torn = True
        requests = self._follow(tasks, rows)
        drafts = {}
        if self._resting:
            self._resting -= 1
        elif requests and (self._mixes_rows or len(rows) == 1):
            drafts = self._draft(requests, rows)
        self._torn = False
        return drafts

    def review(self, draft: Draft, accepted: int) -> None:
        self.drafted += len(draft.tokens)
        self.accepted += accepted
        if self.model is not None and draft.shadow is not None:
            self.model.review(draft.shadow, len(draft.tokens), accepted)

    def rest(self) -> None:
        self._resting = _REST

    def close(self) -> None:
        if self.model is not None:
            self.model.runner.close()

    def _follow(self, tasks: list[Task], rows: list[Row]) -> dict[Generation, _Request]:
        """The requests that decode now. One that has ended, waits or has shifted is forgotten."""
        model, before = self.model, self._requests
        self._requests, requests = {}, {}
        for task, row in zip(tasks, rows, strict=True):
            decodes = len(row.tokens) == row.results == task.end - row.position == 1
            if decodes and isinstance(task, Generation):
                key = (task.id, task.shifted)
                if key not in before:
                    shadow = None if model is None else model.follow(task)
                    before[key] = _Request(Lookup(task.sequence.tokens), shadow)
                requests[task] = self._requests[key] = before.pop(key)
        for gone in before.values():
            if model is not None and gone.shadow is not None:
                model.pool.uncache(gone.shadow.sequence)
        return requests

    def _draft(self, requests: dict[Generation, _Request], rows: list[Row]) -> dict[Task, Draft]:
        model, limits = self.model, self._limits
        share = step_cost(len(requests), self.cheap_rows) / len(requests)
        offers: list[Offer] = []
        sources: list[tuple[Generation, Lookup | Shadow]] = []
        probing = False
        for task, request in requests.items():
            # The last position gives a token too.
            if (most := min(_LONGEST, task.room - 1)) < 1:
                continue
            source: Lookup | Shadow = request.lookup
            offer = Offer(request.lookup.chances(most))
            if model is not None and request.shadow is not None:
                other = model.offer(task, request.shadow, most, share)
                other.least *= not probing
                if other.worth > offer.worth or (other.least and not offer.chances):
                    source, offer, probing = request.shadow, other, probing or bool(other.least)
            offers.append(offer)
            sources.append((task, source))

        fed = sum(len(row.tokens) for row in rows)
        spare = min(limits.step_tokens - fed, limits.step_results - sum(r.results for r in rows))
        lengths = draft_lengths(offers, fed, self.cheap_rows, spare)
        drafts: dict[Task, Draft] = {}
        orders = []
        for (task, source), count in zip(sources, lengths, strict=True):
            if count and isinstance(source, Lookup):
                drafts[task] = Draft(source.draft(count))
            elif count and isinstance(source, Shadow):
                orders.append((task, source, count))
        if model is not None:
            for (task, shadow, _), tokens in zip(orders, model.draft(orders), strict=True):
                if tokens:
                    drafts[task] = Draft(tokens, shadow)
        return drafts
