"""The places where a graph may hold the length of a run against a number.

One pass follows each length, be it a shape, an input, the last position or a mask's sum, until it
meets a constant. What is found is only a suspicion, which switches.py puts to the test.
"""

import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter
from typing import Literal, TypeAlias

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from kvdecode.exports.probing.graph_index import (
    CARRIERS,
    MEASURES,
    branches,
    graphs_in,
    whole_attribute,
)
from kvdecode.graphs.signature import Call

_FEW = 4
_SHAPE_OPERANDS = {("Reshape", 1), ("Expand", 1), ("Tile", 1), ("Split", 1), ("ConstantOfShape", 0)}
_LINEAR = {"Add", "Sub", "Mul", "Neg", "Sum", "Concat"}
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_FLOATS = {TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16}

Hazard: TypeAlias = Literal["sums the batch", "measures the cache"]
"""A length that is more than a sequence's own: in a batch, or with a cache of the full size."""


@dataclass(frozen=True, eq=False)
class Threshold:
    """An operand that is a length, in a node that does more with it than count."""

    node: onnx.NodeProto
    operand: int
    dtype: int
    kind: tuple[object, ...]
    """The same for each layer's copy of the node."""
    hazards: frozenset[Hazard]


@dataclass(frozen=True, kw_only=True)
class _Value:
    kind: Literal["constant", "filler", "length", "other", "content"]
    """A filler is a constant that was given a varying shape. Content follows the tokens."""
    whole: bool = False
    """It belongs to the run. Otherwise there is one for each token, like the positions."""
    dtype: int = 0
    literal: tuple[float, ...] | None = None
    hazards: frozenset[Hazard] = frozenset()
    pending: frozenset[Threshold] = frozenset()
    """Those it comes from. They count once it is whole, has met a number, and is bent or float."""
    numbers: frozenset[float] = frozenset()
    bent: bool = False
    """It is not linear in the length."""
    found: frozenset[tuple[Threshold, frozenset[float]]] = frozenset()


def find_thresholds(model: onnx.ModelProto, call: Call) -> dict[Threshold, set[float]]:
    """Those that an output depends on, each with the numbers that its length goes on to meet."""
    roles = {given.name: given.role for given in call.inputs}
    values: dict[str, _Value] = {}
    for value in model.graph.input:
        role, dtype = roles.get(value.name, "hidden"), value.type.tensor_type.elem_type
        values[value.name] = _Value(
            kind="content" if role == "hidden" else "other",
            whole=role not in ("ids", "positions", "mask"),
            dtype=dtype,
        )
        if role == "positions" or role.endswith("_length"):
            values[value.name] = replace(values[value.name], kind="length")
    thresholds: dict[Threshold, set[float]] = {}
    for output in _walk(model.graph, values):
        for threshold, numbers in output.found:
            thresholds.setdefault(threshold, set()).update(filter(math.isfinite, numbers))
    # Sets have no order, and the edited graph must be the same each time.
    return dict(
        sorted(thresholds.items(), key=lambda pair: (pair[0].node.output[0], pair[0].operand))
    )


def _walk(graph: onnx.GraphProto, values: MutableMapping[str, _Value]) -> list[_Value]:
    values.update((tensor.name, _constant(tensor)) for tensor in graph.initializer)
    unknown = _Value(kind="content")
    for node in _in_order(graph):
        operands = {i: values.get(name, unknown) for i, name in enumerate(node.input) if name}
        if inner := [_walk(branch, ChainMap({}, values)) for branch in branches(node)]:
            sides = zip(*inner, strict=False) if node.op_type == "If" else inner[:1]
            results = [_chosen(each, operands.values()) for each in sides]
        else:
            results = [_result(node, operands)]
        values.update(
            (name, results[min(i, len(results) - 1)]) for i, name in enumerate(node.output)
        )
    return [values.get(output.name, unknown) for output in graph.output]


def _in_order(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """ONNX Runtime takes nodes in any order."""
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    order: TopologicalSorter[int] = TopologicalSorter()
    for index, node in enumerate(nodes):
        inner = (each for branch in branches(node) for g in graphs_in(branch) for each in g.node)
        read = {makers.get(name, index) for each in (node, *inner) for name in each.input}
        order.add(index, *read - {index})
    return (nodes[index] for index in order.static_order())


def _constant(given: object) -> _Value:
    if isinstance(given, TensorProto):
        if given.data_location == TensorProto.EXTERNAL or math.prod(given.dims) > _FEW:
            return _Value(kind="constant", dtype=given.data_type)
        array = numpy_helper.to_array(given)
    else:
        array = np.asarray(given)
    if array.dtype.kind not in "biuf" or array.size > _FEW:
        return _Value(kind="constant")
    dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
    return _Value(kind="constant", dtype=dtype, literal=tuple(map(float, array.flat)))


def _chosen(sides: Sequence[_Value], conditions: Iterable[_Value]) -> _Value:
    """The output of an If, or of a loop."""
    varying = next((side for side in sides if side.kind != "constant"), _Value(kind="content"))
    return replace(varying, found=frozenset().union(*(v.found for v in (*sides, *conditions))))


def _result(node: onnx.NodeProto, operands: dict[int, _Value]) -> _Value:
    op, first = node.op_type, operands.get(0, _Value(kind="constant"))
    if op == "Constant":
        return _constant(helper.get_attribute_value(node.attribute[0]))
    if op == "ConstantOfShape":
        given = [helper.get_attribute_value(each) for each in node.attribute]
        first = _constant(given[0] if given else np.float32(0))
    if op == "Cast":
        first = replace(first, dtype=whole_attribute(node, "to") or 0)
    if op == "CastLike":
        return replace(first, dtype=operands[1].dtype)
    if all(value.kind == "constant" for value in operands.values()):
        return first if op in (*CARRIERS, "ConstantOfShape") else _Value(kind="constant")
    if op in MEASURES and any(each.node.op_type == "Slice" for each in first.pending):
        found = frozenset((each, first.numbers) for each in first.pending)
        return replace(first, whole=True, dtype=TensorProto.INT64, found=found)
    if op in MEASURES:
        hazards: set[Hazard] = {"measures the cache"} if first.kind == "content" else set()
        hazards |= {"sums the batch"} if op == "Size" else set()
        return _Value(
            kind="length", whole=True, dtype=TensorProto.INT64, hazards=frozenset(hazards)
        )

    operands = {i: value for i, value in operands.items() if (op, i) not in _SHAPE_OPERANDS}
    value = _computed(node, first, operands)
    found = frozenset().union(*(each.found for each in operands.values()))
    if value.whole and value.numbers and (value.bent or value.dtype in _FLOATS):
        found |= {(threshold, value.numbers) for threshold in value.pending}
    return replace(value, found=found)


def _computed(node: onnx.NodeProto, first: _Value, operands: dict[int, _Value]) -> _Value:
    op, is_given = node.op_type, first.kind != "constant"
    varying = {i: v for i, v in operands.items() if v.kind not in ("constant", "filler")}
    if any(value.kind == "content" for value in varying.values()):
        return _Value(kind="content")
    if op in ("Range", "CumSum"):
        return _Value(kind="length", dtype=first.dtype or operands[1].dtype)
    if op.startswith(("Reduce", "ArgM", "TopK")) or (is_given and _picks(op, operands)):
        return _reduced(node, first, operands)
    if not varying:
        return replace(first, kind="filler", literal=first.literal if len(operands) < 2 else None)
    second = operands.get(1, first)
    counts = 0 in varying and first.dtype not in _FLOATS
    is_tail = op == "Slice" and counts and max(second.literal or [0]) > _FEW
    if is_tail or (
        op == "Gather" and not is_given and second.kind == "length" and not second.whole
    ):
        # Whether a tail is empty, or a table's greatest entry for the positions, can be a switch.
        numbers = frozenset(_numbers(second if is_tail else first))
        hazards: frozenset[Hazard] = frozenset(["sums the batch"])
        pending = frozenset([Threshold(node, 1, second.dtype, (op, 1, *sorted(numbers)), hazards)])
        return _Value(kind="other", dtype=first.dtype, pending=pending, numbers=numbers, bent=True)
    if op in CARRIERS and 0 in varying:
        return first
    if op == "Slice" or ("Gather" in op and not all(v.whole for v in varying.values())):
        return _Value(kind="content")  # rows of a table
    return _combined(node, operands, varying)


def _picks(op: str, operands: dict[int, _Value]) -> bool:
    """Whether it takes one token's value, such as the last position."""
    if op == "Gather":
        return operands[1].kind == "constant" or operands[1].whole
    if op != "Slice" or not {1, 2} <= operands.keys():
        return False
    bounds = zip(operands[1].literal or (), operands[2].literal or (), strict=False)
    return any(start == -1 or end == start + 1 for start, end in bounds)


def _reduced(node: onnx.NodeProto, x: _Value, operands: dict[int, _Value]) -> _Value:
    dtype = TensorProto.INT64 if node.op_type.startswith("ArgM") else x.dtype
    hazards = x.hazards
    if node.op_type in ("ReduceSum", "ReduceProd"):
        given = [tuple(each.ints) for each in node.attribute if each.name == "axes"]
        axes = given[0] if given else operands[1].literal if 1 in operands else None
        if x.whole or axes not in ((1,), (-1,)):
            hazards |= {"sums the batch"}
    kind: Literal["length", "other"] = "other" if x.pending else "length"
    return replace(x, kind=kind, whole=True, dtype=dtype, literal=None, hazards=hazards)


def _combined(
    node: onnx.NodeProto, operands: dict[int, _Value], varying: dict[int, _Value]
) -> _Value:
    op, values = node.op_type, list(varying.values())
    typed = (value.dtype for i, value in operands.items() if (op, i) != ("Where", 0))
    dtype = TensorProto.BOOL if op in _COMPARISONS else next(filter(None, typed), 0)
    whole = all(value.whole for value in values)
    lengths = {i: v for i, v in varying.items() if v.kind == "length"}
    if len(values) > 1 and not whole:
        # A window is such a value: the distance between two tokens, whatever the run's length.
        counts = op == "Add" and len(lengths) == len(values) and any(v.whole for v in values)
        return _Value(kind="length" if counts else "other", dtype=dtype)

    met = frozenset().union(*(_numbers(v) for i, v in operands.items() if i not in varying))
    hazards = frozenset().union(*(value.hazards for value in values))
    adds = op == "Add" or (op == "Sub" and 0 in lengths) or (op in ("Max", "Min") and whole)
    multiplies = op == "Mul" and len(lengths) > 1
    if len(lengths) == len(values) and (op == "Concat" or multiplies or (adds and not met)):
        hazards |= {"sums the batch"} if multiplies else set()
        return _Value(kind="length", whole=whole, dtype=dtype, hazards=hazards)

    pending = frozenset().union(*(value.pending for value in values))
    if met or op not in _COMPARISONS:  # Asking whether there is a past at all is no threshold.
        pending |= {
            Threshold(node, i, v.dtype, (op, i, *sorted(met)), v.hazards)
            for i, v in lengths.items()
            if v.dtype not in (0, TensorProto.BOOL)
        }
    return _Value(
        kind="other",
        whole=whole,
        dtype=dtype,
        pending=pending,
        numbers=met.union(*(value.numbers for value in values)) if pending else frozenset(),
        bent=op not in _LINEAR or any(value.bent for value in values),
    )


def _numbers(constant: _Value) -> set[float]:
    """Any graph counts with ones and halves. Infinity stands for numbers that were not read."""
    if constant.literal is None:
        return {math.inf}
    return {abs(x) for x in constant.literal if abs(x) > _FEW or not (2 * x).is_integer()}
