"""Refuse a graph that is newer than the installed ONNX Runtime.

ORT has no call that gives its limits, and a table of them would age. So it is shown graphs of one
node, which differ only in their versions.
"""

import bisect
import functools
from collections.abc import Callable
from pathlib import Path

import onnx
from onnx import helper

from kvdecode import runtime
from kvdecode.errors import DeviceError, ModelError
from kvdecode.runtime import library

_IR_VERSION, _OPSET = 8, 17
"""Every ORT that kvdecode loads can run these."""


def refuse_too_new(model: onnx.ModelProto, path: Path) -> None:
    for opset in model.opset_import:
        if opset.domain in ("", "ai.onnx"):
            _check(path, "opset", opset.version, _OPSET, lambda v: _loads(_IR_VERSION, v))
    _check(path, "IR version", model.ir_version, _IR_VERSION, lambda v: _loads(v, _OPSET))


def _check(path: Path, what: str, version: int, known: int, loads: Callable[[int], bool]) -> None:
    if version <= known:
        return
    release = library.start()
    if not loads(version):
        newest = known + bisect.bisect(range(known + 1, version), False, key=lambda v: not loads(v))
        raise ModelError(
            f"{path} has ONNX {what} {version}, but ONNX Runtime {release} supports up to "
            f"{newest}. Upgrade the package that `kvdecode doctor` names, or export the model "
            f"again with {what} {newest} or lower."
        )


@functools.cache
def _loads(ir_version: int, opset: int) -> bool:
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "versions", [x], [y])
    opsets = [helper.make_opsetid("", opset)]
    model = helper.make_model(graph, ir_version=ir_version, opset_imports=opsets)
    try:
        runtime.Session(model.SerializeToString(), threads=1)
    except (ModelError, DeviceError):
        return False
    return True
