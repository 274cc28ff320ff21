"""A draft, and what it takes for a model to write one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvdecode.engine.acceptance import Tally
from kvdecode.engine.generation import Generation
from kvdecode.engine.ngram_lookup import Lookup
from kvdecode.engine.task import Logits
from kvdecode.runtime import Row, Sampler


@dataclass(slots=True, eq=False)
class Request:
    """What is kept of one while it decodes."""

    lookup: Lookup
    record: Tally
    failed: bool = False
    """The drafter cannot go on with it."""


@dataclass(slots=True, eq=False)
class Draft:
    request: Request
    task: Generation
    row: Row
    """The row that decodes, without the draft."""
    most: int
    tokens: list[int] = field(default_factory=list)
    guesses: list[tuple[int, int]] = field(default_factory=list)
    """A drafter's tokens, each with its certainty. The last may not be worth checking."""
    chance: float = 1
    """That all of them are right."""


class Drafter(ABC):
    """A model that drafts a token at a time."""

    price: float
    """Its step over one of the target's, as far as is known before any draft."""

    def is_ready(self, fed: int) -> bool:
        """It is asked before each step that decodes, with the count of that step's tokens."""
        return True

    def unread(self, request: Request, task: Generation) -> int:
        """How many tokens it would have to read first."""
        return 0

    def forget(self, request: Request | None) -> None:  # noqa: B027 (it may keep nothing)
        """Let go of what it keeps for a request, or for all."""

    @abstractmethod
    def step(self, drafts: dict[Draft, tuple[Row, Sampler]]) -> Iterator[tuple[Draft, int, Logits]]:
        """One more token for each draft that it can, with the logits that it was drawn from.

        The row is the target's, with the draft so far and room for that token.
        """

    @abstractmethod
    def close(self) -> None: ...
