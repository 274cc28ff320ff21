"""Edits to a copy of an export's graph, in memory. Each returns what it did, in words."""

import onnx
from onnx import TensorProto, helper

from kvdecode.exports.probing.graph_index import GraphIndex, branches, graphs_in
from kvdecode.exports.probing.input_roles import named_kind
from kvdecode.graphs.signature import Cache, Input

FIRST_RESULT = Input(name="kvdecode/first_result", role="first_result", dtype="int64", axes=(1,))
NEW_LENGTH = Input(name="kvdecode/new_length", role="new_length", dtype="int64", axes=(1,))

_HEADS = {"MatMul", "Gemm", "FusedMatMul", "MatMulNBits", "MatMulBnb4", "MatMulInteger"}
_HEADS |= {"MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QLinearMatMul"}
_ELEMENTWISE = {"Identity", "Cast", "Tanh", "Add", "Sub", "Mul", "Div"}
_ELEMENTWISE |= {"QuantizeLinear", "DequantizeLinear"}
_SLICE_OPSET = 10
"""The first in which Slice takes its bounds as inputs."""


def declare_honestly(model: onnx.ModelProto, graph: GraphIndex, free_sizes: bool) -> list[str]:
    """Leave only shapes that cannot lie, from which ORT infers the rest.

    ORT takes equal names for equal sizes. So each open size gets a name of its own, except among
    the inputs that have a value for each token, where equal names let it fuse nodes.
    """
    stale = 0
    for each in graphs_in(model.graph):
        stale += len(each.value_info)
        del each.value_info[:]
        for value in each.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    for value in model.graph.input:
        if (port := graph.inputs.get(value.name)) is None:
            continue
        per_token = named_kind(port) in ("ids", "hidden", "positions") and "past" not in port.name
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if free_sizes or dim.dim_value <= 0:
                shares = per_token and dim.dim_param and len(port.dims) > 1
                dim.dim_param = f"{dim.dim_param}/{axis}" if shares else f"{port.name}/{axis}"
    done = ["Gave the inputs honest dimension names, and left the outputs' shapes to be inferred."]
    if stale:
        done.append(f"Dropped {stale} declared shapes of inner values.")
    if free_sizes:
        done.append("Dropped the inputs' fixed sizes, which failed shape inference.")
    return done


def keep_whole_caches(model: onnx.ModelProto) -> list[str]:
    """Stop GroupQueryAttention from evicting what has left its window. The logits are the same."""
    attributes = (attribute for node in model.graph.node for attribute in node.attribute)
    evicting = [each for each in attributes if each.name == "sliding_window_cache" and each.i]
    for attribute in evicting:
        attribute.i = 0
    return ["Layers with a window keep all of their cache, for rewinds and reuse."] * bool(evicting)


def slice_before_head(model: onnx.ModelProto, graph: GraphIndex, axis: int) -> list[str]:
    """Compute the output only from `FIRST_RESULT` on, if it ends in a product with weights."""
    varying = graph.reached(graph.inputs, through_shapes=True)
    scales = [n.output[1] for n in graph.nodes if n.op_type == "DynamicQuantizeLinear"]
    varying -= {
        *scales,
        *(n.output[0] for s in scales for n, _ in graph.consumers[s] if n.op_type == "Mul"),
    }
    heads = _find_heads(model.graph, graph.result.name, varying)
    if not heads or _opset(model) < _SLICE_OPSET:
        return []
    add_input(model, FIRST_RESULT)
    for number, (owner, head) in enumerate(heads):
        rows = f"kvdecode/needed_rows/{number}"
        bounds = [FIRST_RESULT.name, constant(model, 2**62), constant(model, axis)]
        place = next(i for i, node in enumerate(owner.node) if node.output == head.output)
        cut = helper.make_node("Slice", [head.input[0], *bounds], [rows])
        head.input[0] = rows
        owner.node.insert(place, cut)
    return ["The output is computed only for the rows that are needed."]


def extend_presents(
    model: onnx.ModelProto, caches: tuple[Cache, ...], *, joins: bool, window: int
) -> list[str]:
    """Add an output for each cache, named by `extended`, that can be the next run's past.

    With `joins` the past goes in front of the present. With a `window` the oldest columns go.
    """
    nodes = model.graph.node
    if window:
        add_input(model, NEW_LENGTH)
        end = "kvdecode/window_end"
        nodes.append(helper.make_node("Add", [NEW_LENGTH.name, constant(model, window)], [end]))
    for cache in caches:
        value, final = cache.present, extended(cache.present)
        if joins:
            value = f"{final}/joined" if window else final
            parts = [cache.past, cache.present]
            nodes.append(helper.make_node("Concat", parts, [value], axis=cache.time_axis))
        if window:
            bounds = [NEW_LENGTH.name, end, constant(model, cache.time_axis)]
            nodes.append(helper.make_node("Slice", [value, *bounds], [final]))
        _output(model, cache.present).name = final
    done = ["The presents hold only the new tokens, so each is joined to its past."] * joins
    return done + [f"The presents are cut to the past's {window} columns."] * bool(window)


def extended(present: str) -> str:
    return f"kvdecode/{present}"


def rename_outputs(model: onnx.ModelProto, names: dict[str, str]) -> list[str]:
    """`names` gives the new name for each old one."""
    outputs = [_output(model, old) for old in names]
    for output, (old, new) in zip(outputs, names.items(), strict=True):
        model.graph.node.append(helper.make_node("Identity", [old], [new]))
        output.name = new
    return ["The presents of the two files were given the same names."]


def _find_heads(
    owner: onnx.GraphProto, name: str, varying: set[str]
) -> list[tuple[onnx.GraphProto, onnx.NodeProto]]:
    """The product that a value comes from row by row: one, one for each branch, or none."""
    producers = {output: node for node in owner.node for output in node.output}
    while node := producers.get(name):
        if node.op_type == "If":
            index = list(node.output).index(name)
            found = [_find_heads(each, each.output[index].name, varying) for each in branches(node)]
            return [head for heads in found for head in heads] if all(found) else []
        if node.op_type in _HEADS:
            return [] if node.input[1] in varying else [(owner, node)]
        operands = varying.intersection(node.input)
        if node.op_type not in _ELEMENTWISE or len(operands) != 1:
            break
        name = operands.pop()
    return []


def _opset(model: onnx.ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)


def _output(model: onnx.ModelProto, name: str) -> onnx.ValueInfoProto:
    outputs: list[onnx.ValueInfoProto] = list(model.graph.output)
    return next(value for value in outputs if value.name == name)


def add_input(model: onnx.ModelProto, given: Input) -> None:
    value = helper.make_tensor_value_info(given.name, TensorProto.INT64, given.axes)
    model.graph.input.append(value)


def constant(model: onnx.ModelProto, number: int) -> str:
    name = f"kvdecode/constant/{number}"
    if not any(name in node.output for node in model.graph.node):
        value = helper.make_tensor(name, TensorProto.INT64, [1], [number])
        model.graph.node.insert(0, helper.make_node("Constant", [], [name], value=value))
    return name
