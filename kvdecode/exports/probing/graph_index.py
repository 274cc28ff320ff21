"""What an export's graph says about itself. All of it is a hint until a run confirms it."""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import onnx

from kvdecode.errors import ModelError
from kvdecode.exports.files.joining import read_joined

CARRIERS = {"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Flatten"}
CARRIERS |= {"Expand", "Tile", "Slice", "Split", "Gather", "DequantizeLinear"}
"""These pass the values of their first input on."""
MEASURES = {"Shape", "Size"}
_SOURCES = {"Constant", "RandomNormal", "RandomUniform", "SequenceEmpty", "Optional"}
"""The standard operators that need no input."""
_LONGEST_AXIS = 1 << 24


@dataclass(frozen=True)
class Port:
    """A graph's input or output, as declared. A size that is not fixed is a name, or ""."""

    name: str
    dtype: str
    dims: tuple[int | str, ...]

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


class GraphIndex:
    """An index of a model's values, those in subgraphs included."""

    def __init__(self, model: onnx.ModelProto, path: Path, data_folder: Path) -> None:
        self.model, self.path, self.data_folder = model, path, data_folder
        graphs = list(graphs_in(model.graph))
        if fault := next((fault for graph in graphs for fault in _faults(graph)), None):
            raise ModelError(f"{path} is damaged: {fault}. Download or export the model again.")
        self.nodes = [node for graph in graphs for node in graph.node]
        self.ops = {node.op_type for node in self.nodes}
        self.constants: dict[str, onnx.TensorProto] = {
            tensor.name: tensor for graph in graphs for tensor in graph.initializer
        }
        self.producers = {name: node for node in self.nodes for name in node.output if name}
        self.consumers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        for node in self.nodes:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                self.constants[node.output[0]] = node.attribute[0].t
            for index, name in enumerate(node.input):
                self.consumers[name].append((node, index))
        given = [value for value in model.graph.input if value.name not in self.constants]
        for value in given:
            if not value.type.tensor_type.elem_type:
                raise ModelError(
                    f"{path}: the input {value.name!r} is not a tensor. "
                    "Export the model with a tensor for each input."
                )
        self.inputs = {value.name: _port(value) for value in given}
        self.outputs = [_port(v) for v in model.graph.output if v.type.tensor_type.elem_type]

    @classmethod
    def read(cls, path: Path, embedding: Path | None = None) -> "GraphIndex":
        model, data_folder = read_joined(path, embedding)
        return cls(model, path, data_folder)

    def doubt_sizes(self) -> None:
        """Take the fixed sizes of caches and hidden states, if they have open ones too, as open."""
        for name, port in self.inputs.items():
            if port.is_float and any(isinstance(dim, str) for dim in port.dims):
                dims = tuple(dim if isinstance(dim, str) else "" for dim in port.dims)
                self.inputs[name] = replace(port, dims=dims)

    def uses(self, name: str) -> list[tuple[onnx.NodeProto, int]]:
        """The nodes that first compute with a value, each with the index that it arrives at."""
        found, waiting, seen = [], [name], {name}
        while waiting:
            for node, index in self.consumers[waiting.pop()]:
                if node.op_type in CARRIERS and index == 0:
                    waiting += set(node.output) - seen
                    seen.update(node.output)
                elif node.op_type not in MEASURES:
                    found.append((node, index))
        return found

    def used_by(self, name: str) -> set[str]:
        return {node.op_type for node, _ in self.uses(name)}

    def weight(self, name: str) -> onnx.TensorProto | None:
        """The constant that a value is, apart from its type."""
        while name not in self.constants:
            node = self.producers.get(name)
            if node is None or node.op_type not in ("Identity", "Cast", "DequantizeLinear"):
                return None
            name = node.input[0]
        return self.constants[name]

    def table(self, name: str) -> onnx.TensorProto | None:
        """The largest matrix whose rows a value picks."""
        picked = [
            self.weight(node.input[0])
            for node, index in self.uses(name)
            if index == 1 and node.op_type in ("Gather", "GatherBlockQuantized")
        ]
        tables = [table for table in picked if table is not None and len(table.dims) >= 2]
        return max(tables, key=lambda table: math.prod(table.dims), default=None)

    def reached(self, names: Iterable[str], *, through_shapes: bool) -> set[str]:
        """Every value that is computed from these."""
        found, waiting = set(names), list(names)
        while waiting:
            for node, _ in self.consumers[waiting.pop()]:
                if through_shapes or node.op_type not in MEASURES:
                    fresh = set(node.output) - found - {""}
                    found |= fresh
                    waiting += fresh
        return found

    def nearest(self, name: str, among: set[str]) -> str | None:
        """Which of these values is the fewest nodes away, with or against the flow."""
        waiting, seen = deque([name]), {name, ""}
        while waiting:
            if (value := waiting.popleft()) in among:
                return value
            nodes = [node for node, _ in self.consumers[value]]
            nodes += [self.producers[value]] if value in self.producers else []
            for node in nodes:
                if node.op_type not in MEASURES:
                    inputs = node.input[:1] if node.op_type in CARRIERS else node.input
                    fresh = [n for n in (*inputs, *node.output) if n not in seen]
                    seen.update(fresh)
                    waiting += [n for n in fresh if n not in self.constants]
        return None

    @cached_property
    def widths(self) -> list[int]:
        """The sizes that the weights have, the commonest first. That is usually the hidden size."""
        weights = [t for t in self.constants.values() if t.data_type != onnx.TensorProto.INT64]
        counts = Counter(size for t in weights if len(t.dims) <= 2 for size in t.dims if size > 1)
        return [size for size, _ in counts.most_common()]

    @cached_property
    def result(self) -> Port:
        """The output that holds the logits, or else the last hidden states."""
        tables = map(self.table, self.inputs)
        vocabularies = {table.dims[0] for table in tables if table is not None}
        depths: dict[str, int] = {}
        _measure_depths(self.model.graph, depths)

        def merit(port: Port) -> tuple[int, ...]:
            producer = self.producers.get(port.name)
            return (
                port.name == "logits",
                "logit" in port.name.lower(),
                len(port.dims) <= 3 and port.dims[-1:] != (1,),
                producer is None or "Softmax" not in producer.op_type,
                bool(port.dims) and port.dims[-1] in vocabularies,
                depths.get(port.name, 0),
            )

        floats = [port for port in self.outputs if port.is_float]
        if not floats:
            raise ModelError(
                f"{self.path} has no floating-point output, so it gives no logits to draw from. "
                "Export the decoder alone, without a search or an ArgMax after it."
            )
        return max(floats, key=merit)


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph and all of its subgraphs."""
    yield graph
    for node in graph.node:
        for branch in branches(node):
            yield from graphs_in(branch)


def branches(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def whole_attribute(node: onnx.NodeProto, name: str) -> int | None:
    return next((int(found.i) for found in node.attribute if found.name == name), None)


def says(name: int | str, pattern: str) -> bool:
    return re.search(pattern, str(name), re.IGNORECASE) is not None


def _faults(graph: onnx.GraphProto) -> Iterator[str]:
    """What is relied on before ONNX Runtime has seen the graph, and before a probe is allocated."""
    for node in graph.node:
        needs_input = node.domain in ("", "ai.onnx") and node.op_type not in _SOURCES
        is_blank = node.op_type == "Constant" and not node.attribute
        if is_blank or not node.output or (needs_input and not node.input):
            yield f"the {node.op_type} node {node.name!r} is incomplete"
    types = {0, *onnx.helper.get_all_tensor_dtypes()}
    for value in (*graph.input, *graph.output):
        if (kind := value.type.tensor_type.elem_type) not in types:
            yield f"{value.name!r} has the unknown type {kind}"
    for value in graph.input:
        size = max((dim.dim_value for dim in value.type.tensor_type.shape.dim), default=0)
        if size > _LONGEST_AXIS:
            yield f"the input {value.name!r} has an axis of {size:,}"
    sources = {name: list(node.input) for node in graph.node for name in node.output if name}
    try:
        TopologicalSorter(sources).prepare()
    except CycleError as error:
        yield f"{error.args[1][0]!r} is computed from itself"


def _port(value: onnx.ValueInfoProto) -> Port:
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    dims = tuple(d.dim_value if d.dim_value > 0 else d.dim_param for d in tensor.shape.dim)
    if not tensor.HasField("shape"):
        dims = ("",) * (
            2 if "float" not in dtype else 3 if says(value.name, "hid|emb|logit") else 4
        )
    return Port(value.name, dtype, dims)


def _measure_depths(graph: onnx.GraphProto, depths: dict[str, int]) -> None:
    for node in graph.node:
        depth = 1 + max((depths.get(name, 0) for name in node.input), default=0)
        depths.update(dict.fromkeys(node.output, depth))
        for branch in branches(node):
            _measure_depths(branch, depths)
            for name, inner in zip(node.output, branch.output, strict=False):
                depths[name] = max(depths[name], depths.get(inner.name, 0))
