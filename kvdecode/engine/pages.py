"""Which sequence holds which KV pages, and which pages hold a known prefix."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import takewhile
from typing import Any, NamedTuple

from kvdecode.engine.books import Books
from kvdecode.runtime import Row, Runner, Sampler

_LEAST_TAIL = 4  # Fewer tokens would not repay a copy.
_TAIL = b"tail"


class Namespace(NamedTuple):
    """All that makes equal tokens give other KV, or must keep them apart. It seeds page digests."""

    salt: str | None = None
    adapter: str | None = None
    """Its digest."""
    position_offset: int = 0
    """`PagePool.classify` keeps it true to the sequence's length."""


@dataclass(slots=True, eq=False)
class TokenSequence:
    tokens: list[int]
    namespace: Namespace = Namespace()  # noqa: RUF009 (a tuple)
    cached: int = 0
    """How many of the tokens have their KV in `pages`."""
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    """For full pages: a hash of the page's tokens and of all before them. Filled on demand."""
    private: bool = False
    """Its KV came from a file, so other requests must not find it."""
    branch: int = 0
    """If not 0, the first page after those that it found cached, whose tail it will index."""


class PagePool:
    """Pages are shared until written. A full page stays findable until its memory is needed.

    Prompts seldom branch at the end of a page. So where one has found full pages, a copy of its
    next is indexed as their *tail*, and later prompts take as much of that as they have in common.
    """

    def __init__(self, runner: Runner, prefix_cache: bool) -> None:
        self.pages = Books[bytes](runner.limits.pages)
        self.page_tokens = runner.limits.page_tokens
        self.ceiling = runner.signature.ceiling
        self._position_offset = runner.signature.position_offset
        self._adapters = {each: n for n, each in enumerate([None, *runner.signature.adapters])}
        self._copy = runner.copy_page
        self._prefix_cache = prefix_cache
        self._tails: dict[int, list[int]] = {}
        """The tokens in each page that is, or last was, a tail."""

    def row(self, sequence: TokenSequence, end: int, results: int, sampler: Sampler | None) -> Row:
        """The row that feeds a sequence from what is cached up to `end`."""
        start, (_, adapter, offset) = sequence.cached, sequence.namespace
        tokens, number = sequence.tokens[start:end], self._adapters[adapter]
        return Row(tokens, start, sequence.pages, results, sampler, offset, (), -1, (), number)

    def lengthen(self, sequence: TokenSequence, row: Row, draft: list[int]) -> Row:
        """Add a draft to a row that decodes. It is cut short rather than take anyone's pages."""
        end = row.position + 1
        del draft[self.ceiling(end) - end :]
        while draft and not self.reserve(sequence, end + len(draft)):
            draft.pop()
        if not draft:
            return row
        return row._replace(tokens=row.tokens + draft, results=1 + len(draft), sampler=None)

    def held(self, sequence: TokenSequence) -> Row:
        """Where all that is cached lies, as a row that feeds nothing."""
        return Row([], sequence.cached, sequence.pages, 0)

    def held_before_reply(self, sequence: TokenSequence, prompt: int) -> Row | None:
        """As `held`, for a state within the first `prompt` tokens that `held` cannot go back to."""
        return None

    def adopt(self, sequence: TokenSequence, length: int, is_whole: bool) -> Row | None:
        """Count a new sequence's reserved pages as cached. The caller fills or uncaches them.

        If the caller's KV `is_whole`, it also has what has left a window.
        """
        sequence.cached, sequence.private = length, True
        return self.held(sequence)

    def classify(self, sequence: TokenSequence) -> None:
        """Drop the KV of a sequence whose length has changed its namespace, before a feed."""
        offset = self._position_offset(len(sequence.tokens))
        if offset != sequence.namespace.position_offset:
            self.invalidate(sequence, 0)
            sequence.namespace = sequence.namespace._replace(position_offset=offset)

    def reuse(self, sequence: TokenSequence, limit: int) -> None:
        """Take over indexed pages that continue the sequence, up to `limit` tokens."""
        index = first = sequence.cached // self.page_tokens
        while digest := self._digest_within(sequence, index, limit):
            if (page := self.pages.by_key.get(digest)) is None:
                break
            self.pages.hold(page)
            self.pages.drop_from(sequence.pages, index)
            sequence.pages.append(page)
            index += 1
            sequence.cached = index * self.page_tokens
        if index > first and limit - sequence.cached >= _LEAST_TAIL:
            sequence.branch = 0 if self._take_tail(sequence, index, limit) else index

    def will_provide(self, other: TokenSequence, sequence: TokenSequence, limit: int) -> bool:
        """Whether `other` is about to compute the page that `sequence` needs next."""
        index = sequence.cached // self.page_tokens
        if other.private or other.cached // self.page_tokens > index:
            return False
        digest = self._digest_within(sequence, index, limit)
        return bool(digest) and digest == self._digest_within(other, index, len(other.tokens))

    def reserve(self, sequence: TokenSequence, length: int) -> bool:
        """Make the sequence writable from its cached length to `length`, or change nothing."""
        if fits := self._has_room(self.pages, sequence.pages, sequence.cached, length):
            self._extend(self.pages, sequence.pages, sequence.cached, length)
        return fits

    def advance(self, sequence: TokenSequence, count: int) -> None:
        """Record that `count` more tokens are cached, and index the pages that they filled."""
        first = sequence.cached // self.page_tokens
        sequence.cached += count
        if not self._prefix_cache or sequence.private:
            return
        for index in range(first, sequence.cached // self.page_tokens):
            page = sequence.pages[index]
            if (twin := self.pages.index(self._digest(sequence, index), page)) != page:
                sequence.pages[index] = self.pages.hold(twin)
                self.pages.drop(page)
        if sequence.branch:
            self._index_tail(sequence)

    def fork(self, sequence: TokenSequence) -> TokenSequence:
        self.share(sequence, copy := TokenSequence(sequence.tokens.copy(), sequence.namespace))
        return copy

    def inherit(self, sequence: TokenSequence, origin: TokenSequence) -> None:
        """Let one that has nothing cached share what `origin` has, if that is its own beginning."""
        length, is_alike = origin.cached, sequence.namespace == origin.namespace
        if length and is_alike and sequence.tokens[:length] == origin.tokens[:length]:
            self.uncache(sequence)
            self.share(origin, sequence)

    def share(self, source: TokenSequence, target: TokenSequence) -> None:
        count = -(-source.cached // self.page_tokens)
        target.pages = [self.pages.hold(page) for page in source.pages[:count]]
        target.cached, target.private = source.cached, source.private

    def uncache(self, sequence: TokenSequence, length: int = 0) -> None:
        """Give up the KV beyond `length` tokens. The tokens stay."""
        sequence.cached = min(sequence.cached, length)
        sequence.branch = 0
        sequence.private &= sequence.cached > 0
        self.pages.drop_from(sequence.pages, -(-sequence.cached // self.page_tokens))

    def trim(self, sequence: TokenSequence, length: int) -> None:
        """Give up what was reserved beyond `length` tokens, none of which is cached."""
        self.pages.drop_from(sequence.pages, -(-length // self.page_tokens))

    def invalidate(self, sequence: TokenSequence, length: int) -> None:
        """Prepare for the tokens beyond `length` to change."""
        self.uncache(sequence, length)
        del sequence.digests[length // self.page_tokens :]

    def reset(self, sequences: Iterable[TokenSequence]) -> None:
        """Start again from nothing cached, when an interrupt has left the books half written."""
        for sequence in sequences:
            sequence.cached, sequence.private, sequence.branch = 0, False, 0
            sequence.pages.clear()
            sequence.digests.clear()
        self.pages.reset()

    def _take_tail(self, sequence: TokenSequence, index: int, limit: int) -> bool:
        tail = self.pages.by_key.get(self._digest(sequence, index - 1) + _TAIL)
        if tail is None or self.pages.room < 2:
            return False
        known = self._tails[tail]
        pairs = zip(
            known,
            sequence.tokens[sequence.cached : min(limit, sequence.cached + len(known))],
            strict=False,
        )
        # A whole page would have been found as one, and must be indexed when it is filled.
        count = min(
            sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)), self.page_tokens - 1
        )
        if count < _LEAST_TAIL:
            return False
        self.pages.hold(tail)
        sequence.pages.append(self.pages.allocate())
        self._copy(tail, sequence.pages[-1], False)
        self.pages.drop(tail)
        sequence.cached += count
        return True

    def _index_tail(self, sequence: TokenSequence) -> None:
        index, sequence.branch = sequence.branch, 0
        start = index * self.page_tokens
        tokens = sequence.tokens[start : min(start + self.page_tokens, sequence.cached)]
        key = self._digest(sequence, index - 1) + _TAIL
        known = self._tails.get(self.pages.by_key.get(key, -1), [])
        if (
            len(tokens) >= _LEAST_TAIL
            and known[:_LEAST_TAIL] != tokens[:_LEAST_TAIL]
            and self.pages.room
        ):
            self.pages.discard(key)
            self._copy(sequence.pages[index], tail := self.pages.allocate(), False)
            self._tails[tail] = tokens
            self.pages.drop(self.pages.index(key, tail))

    def _has_room(self, books: Books[Any], pages: list[int], start: int, end: int) -> bool:
        index = start // self.page_tokens
        shared = index < len(pages) and books.holders[pages[index]] > 1
        return -(-end // self.page_tokens) - len(pages) + shared <= books.count - len(books.holders)

    def _extend(self, books: Books[Any], pages: list[int], start: int, end: int) -> None:
        if (index := start // self.page_tokens) < len(pages):
            if books.holders[written := pages[index]] > 1:
                target = books.allocate()
                self._copy(written, target, books is not self.pages)
                pages[index] = target
                books.drop(written)
            elif written in books.key_of:
                books.forget(written)
        for _ in range(-(-end // self.page_tokens) - len(pages)):
            pages.append(books.allocate())

    def _digest_within(self, sequence: TokenSequence, index: int, limit: int) -> bytes:
        """The digest of a page that is full within `limit` tokens and may be shared, else empty."""
        if not self._prefix_cache or (index + 1) * self.page_tokens > limit:
            return b""
        return self._digest(sequence, index)

    def _digest(self, sequence: TokenSequence, index: int) -> bytes:
        size, digests = self.page_tokens, sequence.digests
        for start in range(len(digests) * size, (index + 1) * size, size):
            tokens = array("i", sequence.tokens[start : start + size]).tobytes()
            before = digests[-1] if digests else _hash(ascii(sequence.namespace).encode())
            digests.append(_hash(before + tokens))
        return digests[index]


def _hash(data: bytes) -> bytes:
    return blake2b(data, digest_size=32).digest()
