"""The steps that a runner is tried on: each way of feeding tokens that the engine has."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, cycle, islice, pairwise
from typing import NamedTuple

import numpy as np

from kvdecode import runtime
from kvdecode.text import Tokenizer
from kvdecode.weights.rows import Array

_PROMPTS = 44, 29, 5
"""The first passes the 32 tokens at which kernels change, and the second decodes across a page."""
_RESULTS = 8
_LONG = 700
"""Beyond 512 tokens, CUDA decodes with another capture and another kernel."""
_RUNS, _RUN_COLUMNS = 16, 32
_PASSAGE = (
    "The ferry left the harbour at seven, an hour before the rain began. Maria counted 38 "
    "passengers, two bicycles and a crate of oranges, and wrote the numbers in her notebook. "
    '"Will we reach the island by noon?" asked a boy in a yellow coat. She told him that it '
    "depended on the wind. Water boils at 100 degrees Celsius at sea level, but on a high "
    "mountain the air is thinner, so an egg takes longer to cook. To sort a list in Python, call "
    "sorted(items), which returns a new list and leaves the old one as it was. Paris is the "
    "capital of France, and the river that runs through it is called the Seine."
)


class PlannedRow(NamedTuple):
    """A sequence's part in a step."""

    phase: str
    sequence: int
    start: int
    stop: int
    results: int

    @property
    def places(self) -> list[tuple[int, int]]:
        """The sequence and position of each row of logits."""
        return [(self.sequence, at) for at in range(self.stop - self.results, self.stop)]


@dataclass(frozen=True)
class Plan:
    sequences: list[list[int]]
    steps: list[list[PlannedRow]]
    columns: list[slice]
    """The logits that are compared: runs from all over the vocabulary."""
    adapters: int = 0
    """How many the runner has."""

    @classmethod
    def of(cls, runner: runtime.Runner, tokenizer: Tokenizer | None, *, is_long: bool) -> "Plan":
        """As much as the runner has room for. If it `is_long`, it crosses even a large page."""
        limits, signature = runner.limits, runner.signature
        first = max(_PROMPTS[0], is_long * (limits.page_tokens - 3))
        longest, last_only = signature.ceiling(0), (signature.start or signature.call).last_only
        for count in range(min(len(_PROMPTS), limits.slots // 2 or len(_PROMPTS)), 0, -1):
            lengths = [0] * count
            steps = [*_steps(first, lengths, longest, limits, 1 if last_only else _RESULTS)]
            if sum(-(-length // limits.page_tokens) for length in lengths) <= _pool(limits):
                break
        width = runner.vocab_size
        run = min(_RUN_COLUMNS, max(width // _RUNS, 1))
        starts = sorted({i * (width - run) // (_RUNS - 1) for i in range(_RUNS)})
        ids = [_ids(tokenizer, width, number, length) for number, length in enumerate(lengths)]
        columns = [slice(start, start + run) for start in starts]
        return cls(ids, steps, columns, len(signature.adapters))

    def adapter_of(self, sequence: int) -> int:
        """As in `Row`: the first, none and the last, so that a batch mixes them."""
        return min((1, 0, self.adapters)[sequence], self.adapters)

    def long(self, runner: runtime.Runner, tokenizer: Tokenizer | None) -> "Plan | None":
        """Decoding at the end of a long sequence. It is run after the same places `as_prompts`,
        which fill the cache and are its reference: the CPU would take too long.
        """
        signature = runner.signature
        if runner.name != "paged" or signature.states or signature.ceiling(0) < _LONG:
            return None
        if _pool(runner.limits) * runner.limits.page_tokens < _LONG:
            return None
        steps = [
            [PlannedRow("long context", 0, at, at + 1, 1)] for at in range(_LONG - _RESULTS, _LONG)
        ]
        return Plan(
            [_ids(tokenizer, runner.vocab_size, 0, _LONG)], steps, self.columns, self.adapters
        )

    def as_prompts(self, limits: runtime.Limits) -> list[list[PlannedRow]]:
        """Other steps for a `long` plan."""
        cuts = [*range(0, _LONG - _RESULTS, limits.step_tokens), _LONG - _RESULTS, _LONG]
        return [[PlannedRow("", 0, a, b, _RESULTS * (b == _LONG))] for a, b in pairwise(cuts)]

    @property
    def feeds(self) -> list[PlannedRow]:
        return [feed for step in self.steps for feed in step]

    @property
    def places(self) -> list[tuple[int, int]]:
        return [place for feed in self.feeds for place in feed.places]

    def run(self, runner: runtime.Runner, steps: list[list[PlannedRow]] | None = None) -> Array:
        """The `columns` at each of the `places`, from these steps or others that give them.

        A row is all NaN if any of its logits is unsound. No sequence may be using the runner.
        """
        size, pool = runner.limits.page_tokens, _pool(runner.limits)
        ends = [0, *accumulate(-(-len(ids) // size) for ids in self.sequences)]
        columns, found, slots = np.r_[*self.columns], {}, [-1] * len(self.sequences)
        for step in steps or self.steps:
            rows = []
            for _, number, start, stop, results in step:
                # The last pages, where an index is likeliest to overflow.
                pages = [pool - 1 - ends[number] - i for i in range(-(-stop // size))]
                tokens = _fed(self.sequences[number][start:stop], runner.hidden_size)
                row = runtime.Row(
                    tokens,
                    start,
                    pages,
                    results,
                    slot=slots[number],
                    adapter=self.adapter_of(number),
                )
                if runner.signature.states:  # Each sequence takes turns with two slots.
                    slots[number] = 2 * number + (row.slot == 2 * number)
                    row = row._replace(saves=[(stop, slots[number])])
                rows.append(row)
            runner.step(rows)
            for index, place in enumerate(place for feed in step for place in feed.places):
                is_sound = (runner.logits[index] < np.inf).all()
                found[place] = np.where(is_sound, runner.logits[index, columns], np.nan)
        return np.array([found[place] for place in self.places], np.float32)

    def one_by_one(self) -> list[list[PlannedRow]]:
        """Other steps, with neither batches nor a long prompt."""
        return [
            [PlannedRow("", number, start, (stop := min(start + _RESULTS, len(ids))), stop - start)]
            for number, ids in enumerate(self.sequences)
            for start in range(0, len(ids), _RESULTS)
        ]


def _steps(
    first: int, lengths: list[int], longest: int, limits: runtime.Limits, most_results: int
) -> Iterator[list[PlannedRow]]:
    """It advances `lengths`. What does not fit one step takes several."""
    room = max(longest - 17, longest // 2, 1)  # for a prompt, and then for all that follows it
    first, second, third = (min(count, room) for count in (first, *_PROMPTS[1:]))
    script = [
        ("prompt", {0: first}),
        *[("cached steps", {0: 1})] * 7,
        ("mixed prompts", {0: 5, 1: second, 2: third}),
        *[("ragged batch", {0: 1, 1: 1, 2: 1})] * 3,
        *[("ragged batch", {2: 1, 0: 1, 1: 1})] * 2,
        # Whatever was captured for the first sequence now meets other pages and positions.
        *[("repeated steps", {1: 1})] * 5,
    ]
    for phase, counts in script:
        step: list[PlannedRow] = []
        for number in (number for number in counts if number < len(lengths)):
            end = min(lengths[number] + counts[number], longest)
            while (start := lengths[number]) < end:
                lengths[number] = stop = min(end, start + limits.step_tokens)
                tokens = stop - start + sum(feed.stop - feed.start for feed in step)
                if tokens > limits.step_tokens or len(step) == limits.max_batch:
                    yield step
                    step = []
                step.append(PlannedRow(phase, number, start, stop, min(stop - start, most_results)))
        if step:
            yield step


def _pool(limits: runtime.Limits) -> int:
    return min(limits.pages, limits.window_pages or limits.pages)


def _ids(tokenizer: Tokenizer | None, vocab_size: int, number: int, length: int) -> list[int]:
    """Prose if possible, in which every token moves the next one's logits far."""
    prose = tokenizer.encode(_PASSAGE, add_special_tokens=False) if tokenizer else []
    if tokenizer and len(set(prose)) > _RESULTS:
        skipped = number * len(prose) // len(_PROMPTS)
        return [*tokenizer.encode("")[:1], *islice(cycle(prose), skipped, skipped + length)][
            :length
        ]
    draws = np.random.default_rng(number).random(length)
    return [int(vocab_size * draw**3) for draw in draws]  # Common tokens come first.


def _fed(ids: list[int], hidden_size: int | None) -> list[int]:
    if hidden_size is None:
        return ids
    rows = (np.random.default_rng(id).standard_normal(hidden_size, np.float32) for id in ids)
    return [runtime.Embedding(row) for row in rows]
