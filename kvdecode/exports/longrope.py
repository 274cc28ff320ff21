"""LongRoPE in an export that runs as it is.

onnxruntime-genai's graphs choose their rotary tables by the longest sequence in a run, as far as it
has been fed. So the first chunks of a long prompt would get the short tables, and a short sequence
in a batch with a long one would get the long tables. The engine knows each whole length, and says
that a sequence is long by shifting its positions.
"""

import onnx
from onnx import TensorProto, helper, numpy_helper

from kvdecode.contract import Call, Input
from kvdecode.exports.graph import Graph, graphs_in
from kvdecode.exports.repairs import add_input, constant

FIRST_POSITION = Input(name="kvdecode/first_position", role="positions", dtype="int64", axes=(1,))

_IS_LONG, _SHIFT = "kvdecode/is_long", "kvdecode/shift"
_ROTATING = {"GroupQueryAttention", "RotaryEmbedding"}


def find_switch(graph: Graph, call: Call) -> tuple[str, int] | None:
    """The condition on which the rotary tables change, and the greatest length that is short."""
    masks = [given.name for given in call.inputs if given.role == "mask"]
    lengths = graph.reached(masks, through_shapes=True)
    for node in graph.model.graph.node:
        if node.op_type != "If" or not graph.used_by(node.output[0]) & _ROTATING:
            continue
        test = graph.producers.get(node.input[0])
        if test is None or test.op_type != "Greater" or test.input[0] not in lengths:
            continue
        bound = graph.weight(test.input[1])
        if bound is None or bound.data_location == TensorProto.EXTERNAL:
            continue
        if (values := numpy_helper.to_array(bound)).size == 1:
            return node.input[0], int(values.item())
    return None


def follow_the_engine(
    model: onnx.ModelProto, call: Call, condition: str, short_length: int
) -> list[str]:
    """Take the condition from `FIRST_POSITION`, and the shift off the graph's own positions."""
    add_input(model, FIRST_POSITION)
    last, short, zero = (constant(model, n) for n in (short_length - 1, short_length, 0))
    added = [
        helper.make_node("Greater", [FIRST_POSITION.name, last], [_IS_LONG]),
        helper.make_node("Where", [_IS_LONG, short, zero], [_SHIFT]),
    ]
    renamed = {condition: _IS_LONG}
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    for name in (given.name for given in call.inputs if given.role == "positions"):
        renamed[name], shift = f"kvdecode/{name}", f"{_SHIFT}/{name}"
        added.append(helper.make_node("Cast", [_SHIFT], [shift], to=types[name]))
        added.append(helper.make_node("Sub", [name, shift], [renamed[name]]))
    for node in (node for graph in graphs_in(model.graph) for node in graph.node):
        node.input[:] = [renamed.get(name, name) for name in node.input]
    place = next(i for i, node in enumerate(model.graph.node) if node.op_type != "Constant")
    for offset, node in enumerate(added):
        model.graph.node.insert(place + offset, node)
    return [
        f"LongRoPE's switch after {short_length} tokens follows the length of the whole sequence. "
        "Unless max_length is within that, sequences take turns."
    ]
