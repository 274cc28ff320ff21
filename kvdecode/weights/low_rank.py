"""An adapter that stays apart from its base, so that each row of a batch can have its own."""

from collections.abc import Mapping
from dataclasses import dataclass

from kvdecode.weights.rows import Array


@dataclass(frozen=True)
class LowRank:
    """A module gives `gains * (weight @ x) + up @ down @ x + bias`. In a lookup, x is one-hot."""

    down: Array
    """[rank, inputs]"""
    up: Array
    """[outputs, rank]"""
    gains: Array | None = None


@dataclass(frozen=True)
class Unmerged:
    digest: str
    """Of its values, wherever and under whatever name they are stored."""
    modules: Mapping[str, LowRank]
    """By canonical name."""


def distinct(adapters: Mapping[str | None, Unmerged]) -> list[Unmerged]:
    """Names that have the same values share one place in a graph."""
    return [*{adapter.digest: adapter for adapter in adapters.values()}.values()]
