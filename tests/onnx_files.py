"""Small ONNX files, for tests of how they are found and read."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def model_of(nodes, weights, inputs=None, output=onnx.TensorProto.FLOAT):
    """A model from `inputs`, which maps names to types, to "y"."""
    inputs = {"x": onnx.TensorProto.FLOAT} if inputs is None else inputs
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, kind, None) for name, kind in inputs.items()],
        [helper.make_tensor_value_info("y", output, None)],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def linear(precision="fp32", width=64):
    """One matrix, stored as exports of that precision store theirs."""
    values = np.random.default_rng(0).standard_normal((width, width))
    if precision == "int4":
        node = helper.make_node("MatMulNBits", ["x", "w"], ["y"], K=width, N=width, bits=4)
        return model_of([node], {"w": np.ones((width, width // 32, 16), np.uint8)})
    dtype = {"fp32": np.float32, "fp16": np.float16, "int8": np.int8}[precision]
    return model_of([helper.make_node("MatMul", ["x", "w"], ["y"])], {"w": values.astype(dtype)})


def split(model, location):
    """The bytes of the graph and of its data, with the first weight moved to `location`."""
    weight = model.graph.initializer[0]
    data = weight.raw_data
    onnx.external_data_helper.set_external_data(weight, "placeholder", 0, len(data))
    weight.external_data[0].value = location
    weight.ClearField("raw_data")
    return model.SerializeToString(), data


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
