"""A piece of work for the loop: feed a sequence, and take in the results."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvdecode.engine.pages import TokenSequence
from kvdecode.results import FinishReason
from kvdecode.runtime import Sampler

Logits: TypeAlias = NDArray[np.float32]


def shifted_out(length: int, head: int) -> slice:
    """What a full sequence gives up: the earlier half of all that follows its `head`."""
    return slice(head, length - max((length - head) // 2, 1))


class Task(ABC):
    sampler: Sampler | None = None
    """Draws from the result at `end - 1`, in the same native call."""
    kept_on_shift: int | None = None
    """How many first tokens stay when the sequence is full. None if it may not shift."""
    origin: "Task | None" = None
    """It waits for this one to read its prompt, and then starts from a fork of that."""
    lends = False
    """It is an origin, so its sequence is kept until it is released."""

    def __init__(self, sequence: TokenSequence, wanted: int, end: int) -> None:
        self.sequence = sequence
        self.call = object()
        """The same for tasks that were submitted together. Calls get equal shares of the batch."""
        self.wanted = wanted
        """The first position whose logits are still needed."""
        self.end = end
        """The sequence is fed up to this length."""
        self.cached_tokens: int | None = None
        """How much of the sequence was cached when it first ran."""
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None

    @property
    def goes_on(self) -> bool:
        """Whether the token that is drawn next will be fed, unless it is one that stops."""
        return False

    @abstractmethod
    def record(self, token: int, logits: Logits, first: int, count: int) -> FinishReason | None:
        """Take in a step: its draw, and its `count` results from row `first` of `logits`."""

    @abstractmethod
    def repair(self) -> None:
        """Undo a `record` or a `finish` that was interrupted, so that it can be done again."""

    def finish(self, reason: FinishReason, error: Exception | None = None) -> None:
        self.error, self.finish_reason = error, reason

    def take_error(self) -> Exception | None:
        """For raising. If the task kept it, its traceback would close a cycle around the model."""
        error, self.error = self.error, None
        return error


class Forward(Task):
    """Feeds a sequence up to `end`, and hands over each position's logits from `wanted` on."""

    def __init__(
        self,
        sequence: TokenSequence,
        wanted: int,
        end: int,
        take: Callable[[int, Logits], None] | None = None,
    ) -> None:
        super().__init__(sequence, wanted, end)
        self._take = take

    def record(self, token: int, logits: Logits, first: int, count: int) -> FinishReason | None:
        if self._take is not None:
            for i in range(count):
                self._take(self.wanted + i, logits[first + i])
        self.wanted += count
        return "stop" if self.sequence.cached == self.end else None

    def repair(self) -> None:
        """There is nothing to undo, though `take` may get a position twice."""
