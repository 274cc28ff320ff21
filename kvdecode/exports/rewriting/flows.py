"""Values that depend on the tokens, held as labels that say how each element is computed.

A label names a term, which is one arithmetic operation, and an element of its result. Reshaping,
slicing and the like just move labels. So a pattern can ask what some elements are made of, and
gets the operands in the same arrangement, however the exporter shuffled them on the way.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from kvdecode.exports.rewriting.refusal import require
from kvdecode.weights.rows import Array

_INDEX_BITS = 32
_HOLLOW = np.dtype([])
"""Elements of no size, for arrays of which only the shape matters."""


class Known:
    """A value that depends at most on how many tokens there are. It is computed on demand."""

    def __init__(self, compute: Callable[[], Any], *, varies: bool = False) -> None:
        self._compute, self.varies = compute, varies

    @cached_property
    def values(self) -> Any:
        return self._compute()


@dataclass(frozen=True)
class Term:
    op: str
    operands: tuple["Flow | Known", ...]
    shape: tuple[int, ...]
    node: str
    """Where in the graph it comes from, in words."""
    detail: Any = None


@dataclass
class Ledger:
    """All that one pass over a graph computes. Every pass fills it in the same order."""

    hollow: bool
    """Flows have shapes but no labels, so that they can be of any length."""
    terms: list[Term] = field(default_factory=list)
    knowns: list[Known] = field(default_factory=list)
    """Those that have a bearing on a flow."""
    node: str = "an input"

    def term(
        self, op: str, shape: tuple[int, ...], *operands: "Flow | Known", detail: Any = None
    ) -> "Flow":
        self.knowns += [each for each in operands if isinstance(each, Known)]
        self.terms.append(Term(op, operands, shape, self.node, detail))
        return self.whole(len(self.terms) - 1)

    def whole(self, number: int) -> "Flow":
        shape = self.terms[number].shape
        if self.hollow:
            return Flow(np.empty(shape, _HOLLOW), self)
        first = number << _INDEX_BITS
        return Flow(np.arange(first, first + math.prod(shape)).reshape(shape), self)


@dataclass(frozen=True, eq=False)
class Flow:
    labels: Array
    ledger: Ledger

    @property
    def shape(self) -> tuple[int, ...]:
        return self.labels.shape

    def __getitem__(self, where: Any) -> "Flow":
        return Flow(self.labels[where], self.ledger)

    def reshape(self, *shape: int) -> "Flow":
        return Flow(self.labels.reshape(shape), self.ledger)

    def swap(self, one: int, other: int) -> "Flow":
        return Flow(self.labels.swapaxes(one, other), self.ledger)

    def broadcast(self, *shape: int) -> "Flow":
        return Flow(np.broadcast_to(self.labels, shape), self.ledger)

    def same(self, other: "Flow") -> bool:
        return np.array_equal(self.labels, other.labels)

    @property
    def index(self) -> Array:
        """Each element's place in its term's flattened result."""
        return self.labels & ((1 << _INDEX_BITS) - 1)

    @property
    def numbers(self) -> Array:
        """Each element's term."""
        return self.labels >> _INDEX_BITS

    @cached_property
    def is_mixed(self) -> bool:
        return bool(self.labels.min() >> _INDEX_BITS != self.labels.max() >> _INDEX_BITS)

    @cached_property
    def number(self) -> int:
        """That of the one term that all the elements come from."""
        last = int(self.labels.max() >> _INDEX_BITS)
        require(not self.is_mixed, f"{self.ledger.terms[last].node} gives only part of a vector")
        return last

    @property
    def term(self) -> Term:
        return self.ledger.terms[self.number]

    def operands(self, *ops: str) -> "list[Flow | Given]":
        """The elements that these are computed from by one of the elementwise `ops`, or none."""
        term = self.term
        if term.op not in ops:
            return []
        return [
            Given(each, self)
            if isinstance(each, Known)
            else Flow(np.broadcast_to(each.labels, term.shape).flat[self.index], self.ledger)
            for each in term.operands
        ]

    def flows(self, op: str, what: str) -> list["Flow"]:
        """Like `operands`, where nothing will do but `op` on flows alone."""
        flows = [each for each in self.operands(op) if isinstance(each, Flow)]
        self.expect(flows and len(flows) == len(self.term.operands), what)
        return flows

    def expect(self, condition: object, what: str) -> None:
        require(condition, f"{self.term.node} is not understood as {what}")


@dataclass(frozen=True)
class Given:
    """A known operand of `result`."""

    known: Known
    result: Flow

    def arranged(self, values: Array) -> Array:
        """An array of the operand's shape, with an element for each of the result's."""
        arranged: Array = np.broadcast_to(values, self.result.term.shape).flat[self.result.index]
        return arranged

    @property
    def values(self) -> Array:
        return self.arranged(self.known.values)

    @property
    def scalar(self) -> float | None:
        values = self.known.values
        return float(values.item()) if values.size == 1 else None


def elementwise(op: str, *operands: Flow | Known | float) -> Flow:
    flows = [each for each in operands if isinstance(each, Flow)]
    shape = np.broadcast_shapes(*(flow.shape for flow in flows))
    known = (each if isinstance(each, Flow | Known) else constant(each) for each in operands)
    return flows[0].ledger.term(op, shape, *known)


def constant(value: float) -> Known:
    return Known(lambda: np.float64(value))


def joined(*parts: Flow, axis: int) -> Flow:
    ledger = parts[0].ledger
    if not ledger.hollow:
        return Flow(np.concatenate([part.labels for part in parts], axis), ledger)
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return Flow(np.empty(shape, _HOLLOW), ledger)
