"""Graphs of a few custom ops, run by the native runner with nothing else in the way."""

from onnx import TensorProto, helper, numpy_helper

from kvdecode import _core
from kvdecode.graphs.cpu_packing import pack
from kvdecode.runtime import library
from kvdecode.weights.rows import Rows

_STEP_INPUTS = ("input_ids", "position_ids", "cumulative_lengths", "past_lengths", "logit_rows")


def node(op, inputs, outputs, /, **attributes):
    result = helper.make_node(op, inputs, outputs, domain="kvdecode")
    result.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
    return result


def lookup(name, rows):
    """A node and its constant, which give `rows[input_ids]` exactly as the tensor `name`."""
    sizes = {"outputs": rows.shape[0], "inputs": rows.shape[1]}
    embed = node("Embed", ["input_ids", f"{name}.table"], [name], format="fp32", **sizes)
    return embed, {f"{name}.table": pack(Rows(rows), "fp32")}


def load(path, nodes, constants, width, results, threads=1, cache=None):
    """A runner whose last node writes `logits`. `cache` is (dtype name, pages, a page's shape)."""
    value = helper.make_tensor_value_info
    inputs = [value(name, TensorProto.INT32, [name]) for name in _STEP_INPUTS]
    inputs.append(value("page_table", TensorProto.INT32, ["rows", "pages"]))
    outputs = [value("logits", TensorProto.FLOAT, ["results", width])]
    specs, pages = [], 1
    if cache:
        dtype, pages, shape = cache
        cell = {"float32": TensorProto.FLOAT, "float16": TensorProto.FLOAT16}[dtype]
        inputs.append(value("past", cell, [pages, *shape]))
        outputs.append(value("present", cell, [pages, *shape]))
        specs.append(_core.CacheSpec("past", "present", dtype, shape))

    tensors = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    model = helper.make_model(
        helper.make_graph(nodes, "test", inputs, outputs, tensors),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("kvdecode", 1)],
        ir_version=10,
    )
    path.write_bytes(model.SerializeToString())
    library.start()
    return _core.NativePagedRunner(_core.NativeSession(path, threads), specs, pages, width, results)


def run(runner, tokens, position=0, pages=(0,)):
    """The graph's output for each of one row's tokens."""
    tokens = list(tokens)
    runner.step([(tokens, position, list(pages), len(tokens), None, 0)])
    return runner.logits()[: len(tokens)].copy()
