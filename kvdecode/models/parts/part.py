"""What a block asks of each of its parts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from kvdecode.models.modules import Linear, Module, Paged, Place, Slot
from kvdecode.models.ops import Ops, T


class Part(ABC):
    @abstractmethod
    def inward(self, at: Place) -> list[Linear]:
        """The large projections of its input."""

    @abstractmethod
    def modules(self, at: Place) -> Sequence[Module | None]:
        """All that it has, in the order of their use. None stands for one that it lacks."""

    @abstractmethod
    def forward(self, ops: Ops[T], at: Place, x: T) -> T: ...

    def states(self, at: Place) -> Sequence[Paged | Slot]:
        """What it keeps from one step to the next."""
        return []
