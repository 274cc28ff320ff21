"""One graph of an export while it is probed: its repaired copy, and a session of that."""

import copy
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from kvdecode import runtime
from kvdecode.errors import ModelError
from kvdecode.exports.probing import repairs
from kvdecode.exports.probing.graph_index import GraphIndex
from kvdecode.exports.probing.tolerance import distance
from kvdecode.graphs.signature import Call
from kvdecode.weights.rows import Array

_SHAPE_FAULTS = ("ShapeInferenceError", "Can't merge shape info")
_TOO_NEW = re.compile(r"(?i)(opset|IR version):? (\d+).*(?:till opset|max supported.*:) (\d+)")


def load_session(
    path: Path,
    graph: bytes,
    data_folder: Path,
    threads: int,
    device: runtime.Device | None = None,
    *,
    spins: bool = True,
) -> runtime.Session:
    try:
        return runtime.Session(graph, threads, data_folder, device, spins=spins)
    except ModelError as error:
        if found := _TOO_NEW.search(str(error)):
            what, version, newest = found[1].replace("Opset", "opset"), found[2], found[3]
            raise ModelError(
                f"{path} has ONNX {what} {version}, but this ONNX Runtime supports up to {newest}. "
                "Upgrade the package that `kvdecode doctor` names, or export the model again with "
                f"{what} {newest} or lower."
            ) from error
        raise ModelError(
            f"ONNX Runtime cannot load {path}: {str(error).strip()} "
            "The file may be damaged: download or export the model again."
        ) from error


class RepairedGraph:
    """A session is loaded only when one is needed and the edits have changed.

    The first one already has the likeliest slice before the head, so it is usually the last.
    """

    def __init__(self, graph: GraphIndex, threads: int) -> None:
        self.graph, self._threads = graph, threads
        self._free_sizes = False
        self._edits: list[Callable[[onnx.ModelProto], list[str]]] = []
        self._session: runtime.Session | None = None
        self._rebuild(None if graph.result.dims[-2:-1] == (1,) else -2)
        try:
            self.session()
        except ModelError:
            self._retry_loading()

    def session(self) -> runtime.Session:
        if self._session is None:
            graph = self.graph
            self._session = load_session(graph.path, self.bytes, graph.data_folder, self._threads)
        return self._session

    def run(
        self, feeds: dict[str, Array], outputs: list[str], first_result: int = 0
    ) -> list[Array]:
        if self._head_axis is not None:
            feeds = feeds | {repairs.FIRST_RESULT.name: np.array([first_result], np.int64)}
        return self.session().run(feeds, outputs)

    def edit(self, change: Callable[[onnx.ModelProto], list[str]]) -> None:
        self._edits.append(change)
        self._rebuild(self._head_axis)

    def undo(self) -> None:
        """Take back the last edit."""
        self._edits.pop()
        self._rebuild(self._head_axis)

    def settle_head(self, call: Call, feeds: dict[str, Array] | None, tolerance: float) -> Call:
        """Keep a slice before the head only if it works on `feeds`, which hold several tokens."""
        if self._head_axis is None:
            return call
        if feeds is not None:
            self._rebuild(0 if call.time_first else -2)
            if self._slices(call, feeds, tolerance):
                return replace(call, inputs=(*call.inputs, repairs.FIRST_RESULT))
        self._rebuild(None)
        return call

    def _slices(self, call: Call, feeds: dict[str, Array], tolerance: float) -> bool:
        try:
            whole, tail = (self.run(feeds, [call.output], first)[0] for first in (0, 2))
        except ModelError:
            return False
        rows, last = whole.reshape(-1, whole.shape[-1]), tail.reshape(-1, whole.shape[-1])
        return len(last) == len(rows) - 2 and distance(rows[2:], last) <= tolerance

    def _retry_loading(self) -> None:
        """Load without the slice, and then without the declared sizes if they conflict."""
        self._rebuild(None)
        try:
            self.session()
        except ModelError as error:
            if not any(fault in str(error) for fault in _SHAPE_FAULTS):
                raise
            self._free_sizes = True
            self.graph.doubt_sizes()
            self._rebuild(None)
            self.session()

    def _rebuild(self, head_axis: int | None) -> None:
        model = copy.deepcopy(self.graph.model)
        done = repairs.declare_honestly(model, self.graph, self._free_sizes)
        done += repairs.keep_whole_caches(model)
        sliced = (
            repairs.slice_before_head(model, self.graph, head_axis) if head_axis is not None else []
        )
        self._head_axis = head_axis if sliced else None
        self.repairs = done + sliced + [text for change in self._edits for text in change(model)]
        edited: bytes = model.SerializeToString()
        if self._session is not None and edited != self.bytes:
            self._session = None
        self.bytes: bytes = edited
