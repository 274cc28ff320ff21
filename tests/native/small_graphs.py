"""Graphs of a few stages, run by the native runner with nothing else in the way."""

from dataclasses import asdict

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from kvdecode import _core
from kvdecode.graphs.cpu_packing import pack
from kvdecode.graphs.signature import PAGED_INPUTS, Cache, Call, Signature
from kvdecode.runtime import Row, library
from kvdecode.weights.formats import FP32
from kvdecode.weights.rows import Rows

STEP = {given.role: place for place, given in enumerate(PAGED_INPUTS)}
PAST = len(STEP)


def matrix(rows):
    outputs, inputs = rows.values.shape
    fields = asdict(rows.format) | ({} if rows.order is None else {"order": rows.order})
    return {"weights": pack(rows), "outputs": outputs, "inputs": inputs, **fields}


def lookup(values):
    """A stage that gives `values[input_ids]` exactly."""
    return {"kind": "embed", "ids": STEP["ids"], **matrix(Rows(FP32, values))}


def load(path, stages, width, results, threads=1, cache=None):
    """An array among a stage's fields is a constant. `cache` is (dtype, pages, a page's shape)."""
    value = helper.make_tensor_value_info
    inputs = [value(each.name, TensorProto.INT32, [None] * len(each.axes)) for each in PAGED_INPUTS]
    outputs = [value("logits", TensorProto.FLOAT, ["results", width])]
    caches, pages = (), 1
    if cache:
        dtype, pages, shape = cache
        cell = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        inputs.append(value("past", cell, [pages, *shape]))
        outputs.append(value("present", cell, [pages, *shape]))
        names = {"past": "past", "present": "present"}
        caches = (Cache(**names, dtype=dtype, shape=shape, batch_axis=None, time_axis=0),)

    constants, fields = [], {"count": len(stages)}
    for index, stage in enumerate(stages):
        for name, given in stage.items():
            key = f"{index}.{name}"
            is_constant = isinstance(given, np.ndarray)
            fields[key] = len(inputs) + len(constants) if is_constant else given
            constants += [numpy_helper.from_array(given, key)] if is_constant else []
    names = [each.name for each in (*inputs, *constants)], [each.name for each in outputs]
    node = helper.make_node("Stages", *names, domain="kvdecode", **fields)
    model = helper.make_model(
        helper.make_graph([node], "test", inputs, outputs, constants),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("kvdecode", 1)],
        ir_version=10,
    )
    path.write_bytes(model.SerializeToString())
    library.start()
    call = Call(inputs=PAGED_INPUTS, output="logits")
    signature = Signature(layout="paged", caches=caches, call=call, width=width, max_length=1024)
    session = _core.NativeSession(path, threads)
    return _core.NativePagedRunner(signature, session, pages, _core.PAGE_TOKENS, 1, results)


def run(runner, tokens, position=0, pages=(0,)):
    """The graph's output for each of one row's tokens."""
    tokens = list(tokens)
    runner.step([Row(tokens, position, list(pages), len(tokens))])
    return runner.logits()[: len(tokens)].copy()
