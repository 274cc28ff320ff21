"""The pool for a model whose state is not all kept: it has recurrent layers, or gives back the
pages that leave a window. A sequence can go on only from a length at which that state is known.

The state is indexed at the end of each page, by that page's digest. Most of it is soon discarded.
What lasts is at the *marks*: the end of a prompt, where requests branch, and for slots at
intervals. A rewind or a prefix hit takes the nearest, and the scheduler computes again from there.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import TypeAlias

from kvdecode.engine.books import Books
from kvdecode.engine.pages import PagePool, TokenSequence
from kvdecode.runtime import Row, Runner, Sampler

_INTERVAL = 1024
"""Between lasting snapshots. Pages stay findable for as long after they leave their window."""
_REPLY_HEADER = 16
"""A template may write the last tokens of a prompt otherwise once the reply is in the past."""

Key: TypeAlias = tuple[bytes, int]
"""A page's digest, and a lineage."""


@dataclass(slots=True)
class Passing:
    """A sequence's part of that state."""

    lineage: int = 0
    """If not 0, only sequences with the same find its state: itself, and its forks."""
    window_pages: list[int] = field(default_factory=list)
    """Like `pages`, with -1 for those given back."""
    slot: int = -1
    before: list[int] = field(default_factory=list)
    """After a step of one token, the slot that it read: a context may feed that token again."""
    spares: list[int] = field(default_factory=list)
    """The slots that the next step may write."""
    saves: list[tuple[int, int]] = field(default_factory=list)
    marks: set[int] = field(default_factory=set)
    start: int = 0
    """It computed what follows this length itself, so it may discard that."""
    latest: Key | None = None
    """The key of its snapshot that lasts only until its next."""
    prompt_mark: int = 0
    prompt: Key | None = None
    """The key of the snapshot that serves its next turn if the template rewrites the reply."""


class SnapshotPool(PagePool):
    def __init__(self, runner: Runner, prefix_cache: bool) -> None:
        super().__init__(runner, prefix_cache)
        self._limits = limits = runner.limits
        self.windows, self.slots = Books[Key](limits.window_pages), Books[Key](limits.slots)
        self._indexes = runner.hidden_size is None  # A row of hidden states has no id to hash.
        self._reach = limits.max_length if runner.signature.continues_with_many else 64
        """How far before a row's end it is worth a cut. Some graphs go on a token at a time."""
        self._lineages = count(1)
        self._passing: dict[TokenSequence, Passing] = {}

    def row(self, sequence: TokenSequence, end: int, results: int, sampler: Sampler | None) -> Row:
        own, start = self._of(sequence), sequence.cached
        row = super().row(sequence, end, results, sampler)
        if self.slots.count:
            first = max(start, end - self._reach) // self.page_tokens + 1
            inside = range(first * self.page_tokens, end, self.page_tokens)
            lengths = [length for length in inside if self._lasts(own, length)]
            del lengths[: len(lengths) + 1 - self._spare(own, len(lengths) + 1)]
            last, wanted = own.prompt_mark + self.page_tokens, len(lengths) + 2
            is_due = self._indexes and last in inside and last not in lengths
            if is_due and self._spare(own, wanted, optional=True) == wanted:
                lengths.append(last)  # The prompt's last full page is kept until the reply has one.
            own.saves = list(zip([*lengths, end], own.spares, strict=False))
        return row._replace(window_pages=own.window_pages, slot=own.slot, saves=own.saves)

    def lengthen(self, sequence: TokenSequence, row: Row, draft: list[int]) -> Row:
        """The state is kept after each token, since any may be the last that is right."""
        own, end = self._of(sequence), sequence.cached + 1
        if self.slots.count:
            del draft[self._spare(own, 1 + len(draft), optional=True) - 1 :]
        row = super().lengthen(sequence, row, draft)
        own.saves = list(zip(range(end, end + len(row.tokens)), own.spares, strict=False))
        return row._replace(saves=own.saves)

    def reuse(self, sequence: TokenSequence, limit: int) -> None:
        if not self._prefix_cache or self._of(sequence).lineage:
            return
        size = self.page_tokens
        index = sequence.cached // size
        while self._digest_within(sequence, index, limit) in self.pages.by_key:
            index += 1
        if (length := self._nearest(sequence, index * size)) > sequence.cached:
            self._resume(sequence, length)
            super().reuse(sequence, length)
        if index * size > sequence.cached:
            self._of(sequence).marks.add(index * size)

    def will_provide(self, other: TokenSequence, sequence: TokenSequence, limit: int) -> bool:
        """If so, `other` is asked to keep its state where the two branch."""
        index = first = sequence.cached // self.page_tokens
        while (digest := self._digest_within(sequence, index, limit)) and (
            digest == self._digest_within(other, index, len(other.tokens))
        ):
            index += 1
        branch, theirs = index * self.page_tokens, self._of(other)
        if index == first or other.cached >= branch or theirs.lineage or self._of(sequence).lineage:
            return False
        theirs.marks.add(branch)
        return True

    def reserve(self, sequence: TokenSequence, length: int) -> bool:
        """Only for one step, where pages are given back."""
        own, start = self._of(sequence), sequence.cached
        self.slots.drop_from(own.before, 0)
        near = min(length, start + self._limits.step_tokens)
        slots = 1 + (own.slot < 0) if self.slots.count else 0
        if slots - len(own.spares) > self.slots.room:
            return False
        if self.windows.count and not self._has_room(self.windows, own.window_pages, start, near):
            return False
        if not super().reserve(sequence, length):
            return False
        self._spare(own, slots)
        if self.windows.count:
            self._extend(self.windows, own.window_pages, start, near)
        if start + 1 < length <= len(sequence.tokens):  # A draft goes beyond the tokens.
            self._mark_prompt(sequence, length)
        return True

    def advance(self, sequence: TokenSequence, count: int) -> None:
        own, start = self._of(sequence), sequence.cached
        super().advance(sequence, count)
        for length, slot in own.saves:
            if start < length <= sequence.cached:
                own.spares.remove(slot)
                self.slots.drop_from(own.before, 0)
                if count == 1 and own.slot >= 0:
                    own.before.append(self.slots.hold(own.slot))
                self._take_slot(own, slot)
                if length % self.page_tokens == 0 and self._indexes:
                    self._snapshot(sequence, length)
        if self.windows.count:
            self._slide(sequence, start)

    def share(self, source: TokenSequence, target: TokenSequence) -> None:
        super().share(source, target)
        own, count = self._of(source), len(target.pages)
        pages = [p if p < 0 else self.windows.hold(p) for p in own.window_pages[:count]]
        slot = own.slot if own.slot < 0 else self.slots.hold(own.slot)
        own.latest, own.start = None, source.cached  # Either may now want what the other has.
        self._passing[target] = Passing(
            own.lineage, pages, slot, start=source.cached, prompt=own.prompt
        )

    def uncache(self, sequence: TokenSequence, length: int = 0) -> None:
        """It gives up more, back to the nearest length from which it can go on."""
        if (own := self._passing.get(sequence)) is None:
            return
        self.trim(sequence, sequence.cached)
        self.slots.refresh(own.prompt)
        if length == sequence.cached - 1 and own.before and not self.windows.count:
            self._take_slot(own, own.before.pop())
        elif length < sequence.cached:
            self._resume(sequence, length := self._nearest(sequence, length))
            own.marks = {mark for mark in own.marks if mark <= length}
            own.prompt_mark = min(own.prompt_mark, length)
        super().uncache(sequence, length)
        if sequence.cached == 0:
            del self._passing[sequence]
            if own.lineage and all(kin.lineage != own.lineage for kin in self._passing.values()):
                for books in (self.slots, self.windows):
                    for number in [n for n in books.idle if books.key_of[n][1] == own.lineage]:
                        books.discard(books.key_of[number])

    def trim(self, sequence: TokenSequence, length: int) -> None:
        super().trim(sequence, length)
        own = self._of(sequence)
        self.windows.drop_from(own.window_pages, len(sequence.pages))
        self.slots.drop_from(own.spares, 0)

    def held(self, sequence: TokenSequence) -> Row:
        own = self._of(sequence)
        return super().held(sequence)._replace(window_pages=own.window_pages, slot=own.slot)

    def held_before_reply(self, sequence: TokenSequence, prompt: int) -> Row | None:
        length = self._nearest(sequence, min(prompt - _REPLY_HEADER, sequence.cached))
        if length <= 0:
            return None
        slot, pages = self._state_at(sequence, length)
        return self.held(sequence)._replace(position=length, window_pages=pages, slot=slot)

    def adopt(self, sequence: TokenSequence, length: int, is_whole: bool) -> Row | None:
        own, size = self._of(sequence), self.page_tokens
        self.windows.drop_from(own.window_pages, 0)
        live = range(self._first_needed(length), -(-length // size) if self.windows.count else 0)
        if length == 0 or len(live) > self.windows.room:
            return None
        own.slot = own.spares.pop() if own.spares else -1
        own.lineage, own.start = next(self._lineages), length
        if own.slot >= 0 and length % size == 0 and self._indexes:
            own.prompt = self._key(sequence, length // size - 1)
            self.slots.index(own.prompt, own.slot)
        pages = []
        if live:
            first = max(live.stop - self.windows.room, 0) if is_whole else live.start
            pages = [-1] * first + [self.windows.allocate() for _ in range(first, live.stop)]
            for index in range(first, length // size):
                self.windows.index(self._key(sequence, index), pages[index])
            for page in pages[first : live.start]:
                self.windows.drop(page)
            own.window_pages = [-1] * live.start + pages[live.start :]
        super().adopt(sequence, length, is_whole)
        return self.held(sequence)._replace(window_pages=pages)

    def reset(self, sequences: Iterable[TokenSequence]) -> None:
        super().reset(sequences)
        self._passing.clear()
        self.windows.reset()
        self.slots.reset()

    def _of(self, sequence: TokenSequence) -> Passing:
        if (own := self._passing.get(sequence)) is None:
            lineage = 0 if self._prefix_cache else next(self._lineages)
            own = self._passing[sequence] = Passing(lineage)
        return own

    def _key(self, sequence: TokenSequence, index: int) -> Key:
        return self._digest(sequence, index), self._of(sequence).lineage

    def _lasts(self, own: Passing, length: int) -> bool:
        return self._indexes and (length in own.marks or length % _INTERVAL == 0)

    def _mark_prompt(self, sequence: TokenSequence, length: int) -> None:
        own = self._of(sequence)
        mark = max(length - _REPLY_HEADER, 0) // self.page_tokens * self.page_tokens
        if own.prompt_mark != mark <= sequence.cached:  # It has passed, so the latest must serve.
            own.prompt, own.latest = own.latest or own.prompt, None
        own.prompt_mark = mark
        own.marks.add(mark)

    def _spare(self, own: Passing, wanted: int, optional: bool = False) -> int:
        """Take spare slots up to so many, as far as there is room. Returns how many it has.

        The snapshots that serve a live sequence's next turn go last, and never for optional ones.
        """
        slots = self.slots
        while len(own.spares) < wanted and slots.room:
            if slots.room == len(slots.idle):
                live = self._passing.values()
                spared = [*(each.latest for each in live), *(each.prompt for each in live)]
                for key in spared:
                    slots.refresh(key)
                if optional and slots.key_of[next(iter(slots.idle))] in spared:
                    break
            own.spares.append(slots.allocate())
        return min(len(own.spares), wanted)

    def _take_slot(self, own: Passing, slot: int) -> None:
        if own.slot >= 0:
            self.slots.drop(own.slot)
        own.slot = slot

    def _snapshot(self, sequence: TokenSequence, length: int) -> None:
        own, key = self._of(sequence), self._key(sequence, length // self.page_tokens - 1)
        is_new = self.slots.index(key, own.slot) == own.slot
        if own.latest is not None and own.latest != key:
            self.slots.discard(own.latest)
        own.latest = key if is_new and not self._lasts(own, length) else None
        if length <= own.prompt_mark:
            own.prompt = key

    def _first_needed(self, length: int) -> int:
        """The first page that the window reaches from this length, or from one token before."""
        return max(length - self._limits.window, 0) // self.page_tokens

    def _slide(self, sequence: TokenSequence, start: int) -> None:
        """Index the window's pages that a step has filled, and give back those that it has left."""
        own, size, books = self._of(sequence), self.page_tokens, self.windows
        for index in range(start // size, sequence.cached // size):
            books.index(self._key(sequence, index), own.window_pages[index])
        for index in range(self._first_needed(start), self._first_needed(sequence.cached)):
            books.drop(own.window_pages[index])
            own.window_pages[index] = -1
            old = index - _INTERVAL // size
            is_marked = any(self._first_needed(mark) <= old < mark // size for mark in own.marks)
            if old * size >= own.start and not is_marked:
                books.discard(self._key(sequence, old))

    def _window_page(self, sequence: TokenSequence, index: int, length: int) -> int | None:
        """One that has the tokens at this index, as far as `length`."""
        pages, needed = self._of(sequence).window_pages, min((index + 1) * self.page_tokens, length)
        if needed <= sequence.cached and pages[index] >= 0:
            return pages[index]
        return self.windows.by_key.get(self._key(sequence, index))

    def _nearest(self, sequence: TokenSequence, length: int) -> int:
        """The greatest length up to this one at which the state is known."""
        size = self.page_tokens
        while length > 0:
            index = -(-length // size) - 1
            if self.slots.count and (
                length % size or self._key(sequence, index) not in self.slots.by_key
            ):
                length = index * size
                continue
            needed = range(self._first_needed(length), index + 1 if self.windows.count else 0)
            lost = (i for i in needed if self._window_page(sequence, i, length) is None)
            if (first_lost := next(lost, None)) is None:
                break
            length = first_lost * size
        return length

    def _state_at(self, sequence: TokenSequence, length: int) -> tuple[int, list[int]]:
        """The slot and the window's pages at a length that `_nearest` gave."""
        first, end = self._first_needed(length), -(-length // self.page_tokens)
        slot = self.slots.by_key[self._key(sequence, end - 1)] if self.slots.count and end else -1
        if not self.windows.count:
            return slot, []
        found = (self._window_page(sequence, index, length) for index in range(first, end))
        return slot, [-1] * first + [page for page in found if page is not None]

    def _resume(self, sequence: TokenSequence, length: int) -> None:
        """Take the state at a length that `_nearest` gave."""
        own, (slot, pages) = self._of(sequence), self._state_at(sequence, length)
        self.slots.drop_from(own.before, 0)
        self._take_slot(own, slot if slot < 0 else self.slots.hold(slot))
        pages = [page if page < 0 else self.windows.hold(page) for page in pages]
        self.windows.drop_from(own.window_pages, 0)
        own.window_pages, own.start, own.latest = pages, length, None
        own.prompt = self.slots.key_of.get(slot)


def open_pool(runner: Runner, prefix_cache: bool) -> PagePool:
    limits = runner.limits
    return (SnapshotPool if limits.slots or limits.window_pages else PagePool)(runner, prefix_cache)
