"""One pass over an export's graph, for so many new tokens after so many cached ones.

What depends on the tokens becomes a flow. Everything else is simply computed, when it is needed.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import onnx

from kvdecode.exports.probing.graph_index import GraphIndex, branches, graphs_in
from kvdecode.exports.probing.guesses import token_input
from kvdecode.exports.probing.numpy_runner import cache_shape
from kvdecode.exports.rewriting.constants import Constants
from kvdecode.exports.rewriting.flows import Flow, Known, Ledger, Term
from kvdecode.exports.rewriting.lowering import LOWERINGS
from kvdecode.exports.rewriting.operators import MOVES, OPERATORS
from kvdecode.exports.rewriting.refusal import FAULTS, RefusalError, require
from kvdecode.graphs.signature import Signature
from kvdecode.weights.rows import Array

_TOLERANCES = {onnx.TensorProto.BFLOAT16: 1.6e-2, onnx.TensorProto.FLOAT16: 2e-3}


@dataclass(frozen=True)
class _Node:
    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


class Program:
    """The graph, parsed once for all its traces."""

    def __init__(
        self,
        graph: GraphIndex,
        signature: Signature,
        only: Literal["starts", "continues"] | None = None,
    ) -> None:
        """`only` is for a graph that another one completes. See start_graphs.py."""
        self.graph, self.signature, self.only = graph, signature, only
        self.constants = Constants(graph.data_folder)
        self.tensors = {name: self.constants.read(each) for name, each in graph.constants.items()}
        floats = {each.data_type for each in graph.constants.values()}
        self.tolerance = next((_TOLERANCES[kind] for kind in _TOLERANCES if kind in floats), 1e-5)
        """What rounding to the graph's coarsest floats can do to a value near 1."""
        self.is_single = floats.isdisjoint(_TOLERANCES)
        nodes = [self._parse(node) for node in graph.nodes if node.output[0] not in self.tensors]
        self.producers = {name: node for node in nodes for name in node.outputs}

        sources = [token_input(signature.call).name, *(cache.past for cache in signature.caches)]
        self.flowing = graph.reached(sources, through_shapes=False)
        self.varying = graph.reached(graph.inputs, through_shapes=True)
        for node in graph.nodes:
            inner = (n for branch in branches(node) for g in graphs_in(branch) for n in g.node)
            require(
                not any(self.flowing.intersection(each.input) for each in inner),
                "its layers lie inside an If or a Loop",
            )
            if branches(node):
                self.varying |= graph.reached(node.output, through_shapes=True)
        results = [signature.call.output, *(cache.present for cache in signature.caches)]
        needed = self._needed(results)
        self.steps = [n for n in nodes if self.flowing.intersection(needed.intersection(n.outputs))]

    def feeds(self, ids: Array, past: int) -> dict[str, Array]:
        """The inputs other than the caches, for one sequence."""
        new, total = len(ids), past + len(ids)
        sizes = {"batch": 1, "new": new, "total": total}
        feeds = {}
        for given in self.signature.call.inputs:
            if given.name not in self.graph.inputs:
                continue
            values = {
                "ids": ids,
                "positions": np.arange(past, total) + given.offset,
                "mask": np.full(total, given.visible),
            }.get(given.role)
            shape = [sizes[axis] if isinstance(axis, str) else axis for axis in given.axes]
            if values is None or (given.role == "mask" and "new" in given.axes):
                raise RefusalError(f"its input {given.name} is not ids, positions or a 2-D mask")
            feeds[given.name] = values.astype(given.dtype).reshape(shape)
        return feeds

    def _needed(self, results: Iterable[str]) -> set[str]:
        found, waiting = set(), list(results)
        while waiting:
            if (name := waiting.pop()) and name not in found:
                found.add(name)
                waiting += self.producers[name].inputs if name in self.producers else ()
        return found

    def _parse(self, node: onnx.NodeProto) -> _Node:
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        for name, value in attributes.items():
            if isinstance(value, onnx.TensorProto):
                attributes[name] = self.constants.read(value)
        if node.op_type == "Split":
            attributes.setdefault("num_outputs", len(node.output))
        op = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        inputs = list(node.input)
        while inputs and not inputs[-1]:
            inputs.pop()
        name = f"the {node.op_type} node {node.name or node.output[0]!r}"
        return _Node(op, name, tuple(inputs), tuple(node.output), attributes)


class Trace:
    def __init__(self, program: Program, new: int, past: int, *, hollow: bool = True) -> None:
        self.new, self.past, self.total = new, past, past + new
        self.ledger = Ledger(hollow)
        self.prunings: list[str] = []
        """The outputs of the nodes that keep one token's state and drop the others'."""
        self._program, self._steps = program, iter(program.steps)
        self._values: dict[str, Any] = program.tensors | program.feeds(np.zeros(new), past)
        ids = token_input(program.signature.call).name
        self._values[ids] = self.ledger.term("Ids", self._values[ids].shape)
        for cache in program.signature.caches:
            self._values[cache.past] = self.ledger.term(
                "Past", cache_shape(cache, past), detail=cache.present
            )

    def flow(self, name: str) -> Flow:
        require(name in self._program.flowing, f"it has no output {name} that follows the tokens")
        while name not in self._values:
            self._step()
        flow: Flow = self._values[name]
        return flow

    def presents(self) -> list[Flow]:
        return [self.flow(cache.present) for cache in self._program.signature.caches]

    def known(self, number: int) -> Any:
        """The values of `ledger.knowns[number]`. The pass goes no further than it must."""
        while len(self.ledger.knowns) <= number:
            self._step()
        return self.ledger.knowns[number].values

    def term(self, number: int) -> Term:
        while len(self.ledger.terms) <= number:
            self._step()
        return self.ledger.terms[number]

    def _step(self) -> None:
        if (node := next(self._steps, None)) is None:
            raise RefusalError("what it computes changes with the length of the sequence")
        inputs: list[Any] = [self._operand(name) for name in node.inputs]
        self.ledger.node = node.name
        with _blaming(node):
            if node.op in MOVES and node.op != "Concat" and isinstance(inputs[0], Flow):
                results = self._move(node, *inputs)
            else:
                require(node.op in LOWERINGS, "no supported model computes that")
                results = LOWERINGS[node.op](*inputs, **node.attributes)
        self._keep(node, results)

    def _move(self, node: _Node, x: Flow, *where: Known | None) -> list[Flow]:
        if node.op not in ("Reshape", "Expand"):  # whose shapes rightly follow the lengths
            self.ledger.knowns += filter(None, where)
        moved = MOVES[node.op](x.labels, *(k and k.values for k in where), **node.attributes)
        if node.op in ("Gather", "Slice") and x.shape[:-1] == (1, self.new):
            self.prunings += node.outputs * (moved.size == moved.shape[-1] == x.shape[-1])
        return [Flow(each, self.ledger) for each in (moved if node.op == "Split" else [moved])]

    def _operand(self, name: str) -> Flow | Known | None:
        if name in self._program.flowing:
            return self.flow(name)
        varies = name in self._program.varying
        return Known(partial(self._value, name), varies=varies) if name else None

    def _value(self, name: str) -> Any:
        if name in self._program.flowing:
            return self.flow(name).labels  # to be measured
        if name and name not in self._values:
            node = self._program.producers[name]
            inputs = [self._value(each) for each in node.inputs]
            with _blaming(node), np.errstate(all="ignore"):
                if node.op == "If":
                    branch = node.attributes["then_branch" if inputs[0].item() else "else_branch"]
                    results = [self._value(output.name) for output in branch.output]
                else:
                    require(node.op in OPERATORS, "no supported model computes that")
                    results = OPERATORS[node.op](*inputs, **node.attributes)
            self._keep(node, results if node.op in ("If", "Split") else [np.asarray(results)])
        return self._values.get(name)

    def _keep(self, node: _Node, results: Flow | Sequence[Any]) -> None:
        results = [results] if isinstance(results, Flow) else results
        self._values.update(zip(node.outputs, results, strict=False))
        self._values.pop("", None)
        used = [name for name in node.outputs if name and self._program.graph.consumers[name]]
        require(
            all(self._values.get(name) is not None for name in used),
            f"{node.name} has an output that is not understood",
        )


@contextmanager
def _blaming(node: _Node) -> Iterator[None]:
    try:
        yield
    except (RefusalError, *FAULTS) as error:
        if isinstance(error, _NodeError):
            raise
        raise _NodeError(f"{node.name} is not understood ({error})") from error


class _NodeError(RefusalError):
    """It already names its node."""
