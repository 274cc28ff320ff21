"""Leaves a reply's reasoning free, within its budget, and holds only the answer to a grammar."""

import copy
from collections.abc import Collection
from enum import Enum, auto

import numpy as np

from kvdecode.text import Tokenizer
from kvdecode.text.grammar.guide import Guide, Mask, allows, mask_of
from kvdecode.text.replies.formats import ReasoningFormat

_MOST_GAPS = 2


class _Phase(Enum):
    UNDECIDED = auto()
    """The text so far could begin either the reasoning or the answer."""
    REASONING = auto()
    ANSWER = auto()


class ReasoningGuide:
    """It is used as a `Guide` is, but its `mask` is also None while any token may come."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        marks: ReasoningFormat,
        grammar: Guide | None,
        vocab_size: int,
        stop_ids: Collection[int],
        *,
        budget: int | None,
        is_open: bool,
    ) -> None:
        """The reasoning `is_open` already, or else may open where the grammar would not let it."""

        def encode(text: str) -> tuple[int, ...]:
            return tuple(tokenizer.encode(text, False)) if text else ()

        self._tokenizer, self._grammar, self._size = tokenizer, grammar, vocab_size
        self._open, self._close = marks.open.encode(), marks.close.encode()
        opening = encode(marks.open)
        self._invited = {
            b"".join(map(self._bytes, opening[:count])).lstrip(): token
            for count, token in enumerate(opening)
        }
        """The token that goes on with the opening mark, by the text so far."""
        self._closing = encode(marks.before_close + marks.close)
        self._resume = encode(marks.resume)
        breaks = {token for text in ("\n", "\n\n") for token in encode(text)}
        self._breaks = [token for token in breaks if not self._bytes(token).strip(b"\n")]
        everything = np.packbits(np.arange(vocab_size // 8 * 8 + 8) < vocab_size, bitorder="little")
        self._no_stop = everything & ~mask_of(stop_ids, vocab_size)
        # Harmony's headers all start with the same token.
        self._no_reopening = everything & ~mask_of(opening[marks.channels :][:1], vocab_size)

        self._phase = _Phase.REASONING if is_open else _Phase.UNDECIDED
        self._answer = grammar and grammar.copy()
        """None without a grammar, and while the text is one that it does not match."""
        self._left = budget
        self._has_closed = False
        self._gaps = 0
        self._seen = b""
        self._forced: tuple[int, ...] = ()
        self.mask: Mask | None = None
        self._look_ahead()

    @property
    def is_complete(self) -> bool:
        answering = self._phase is not _Phase.REASONING and not self._forced
        return answering and self._answer is not None and self._answer.is_complete

    @property
    def fault(self) -> str | None:
        return None if self._answer is None else self._answer.fault

    def copy(self) -> "ReasoningGuide":
        other = copy.copy(self)
        other._answer = self._answer and self._answer.copy()  # noqa: SLF001 (its own kind)
        return other

    def accept(self, token: int) -> None:
        if self._forced:
            self._forced = self._forced[1:]
        elif self._phase is _Phase.REASONING:
            self._seen = self._seen[-len(self._close) :] + self._bytes(token)
            self._left = self._left and self._left - 1
            if self._close in self._seen:
                self._end_reasoning(())
        elif self._gaps and token in self._breaks:
            self._gaps -= 1
        elif self._phase is _Phase.UNDECIDED:
            self._decide(token)
        elif self._answer is not None:
            self._gaps = 0
            self._answer.accept(token)
        self._look_ahead()

    def _decide(self, token: int) -> None:
        self._seen = (self._seen + self._bytes(token)).lstrip()
        if self._seen.startswith(self._open):
            self._phase, self._seen = _Phase.REASONING, b""
            self._answer = self._grammar and self._grammar.copy()
            return
        if self._answer is not None and allows(self._answer.mask, token):
            self._answer.accept(token)
        else:
            self._answer = None
        if not self._open.startswith(self._seen):
            self._phase = _Phase.ANSWER

    def _end_reasoning(self, closing: tuple[int, ...]) -> None:
        self._forced, self._seen, self._has_closed = closing + self._resume, b"", True
        if self._grammar is None:
            self._phase = _Phase.UNDECIDED
        else:
            self._phase, self._gaps = _Phase.ANSWER, 0 if self._resume else _MOST_GAPS

    def _look_ahead(self) -> None:
        if self._phase is _Phase.REASONING and self._left == 0:
            self._end_reasoning(self._closing)
        if self._forced:
            self.mask = mask_of(self._forced[:1], self._size)
        elif self._grammar is None:
            is_spent = self._phase is _Phase.UNDECIDED and self._has_closed and self._left == 0
            self.mask = self._no_reopening if is_spent else None
        elif self._phase is _Phase.REASONING:
            # A token that ran on from the closing mark into the answer would escape the grammar.
            last = self._closing[-1]
            before_last = self._close.removesuffix(self._bytes(last))
            is_closing = len(before_last) == len(self._close) - 1 and self._seen.endswith(
                before_last
            )
            self.mask = mask_of([last], self._size) if is_closing else self._no_stop
        else:
            self.mask = None if self._answer is None else self._answer.mask
            others = self._breaks if self._gaps else []
            if self._phase is _Phase.UNDECIDED and self._seen in self._invited:
                others = [self._invited[self._seen]]
            if others:
                extra = mask_of(others, self._size)
                self.mask = extra if self.mask is None else extra | self.mask

    def _bytes(self, token: int) -> bytes:
        special = self._tokenizer.backend.specials.get(token)
        return self._tokenizer.token_bytes(token) if special is None else special.encode()
