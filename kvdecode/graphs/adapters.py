"""A built graph with adapters added. It reads the base's weights where they lie."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import onnx

from kvdecode.errors import ModelError
from kvdecode.graphs import cpu_adapters, gpu_adapters, sites
from kvdecode.graphs.manifest import WEIGHTS_FILE
from kvdecode.graphs.signature import Input, Signature
from kvdecode.graphs.writer import GraphParts, declared
from kvdecode.weights.low_rank import Unmerged

_PAGED = (
    Input(name="adapters", role="adapters", dtype="int32", axes=("new",)),
    Input(name="result_adapters", role="result_adapters", dtype="int32", axes=("any",)),
)
_SHARED = Input(name="adapters", role="adapters", dtype="int32", axes=("batch", 1))


class AdaptedGraph(NamedTuple):
    graph: bytes
    data_folder: Path
    signature: Signature


@contextmanager
def adapted(
    graph: Path, signature: Signature, adapters: Sequence[Unmerged]
) -> Iterator[AdaptedGraph]:
    """The adapters' file lasts for the block. A session that was made within it keeps its data."""
    model, folder = onnx.load(graph, load_external_data=False), graph.parent.resolve()
    found = msgspec.json.decode((folder / sites.FILE_NAME).read_bytes(), type=list[sites.Site])
    changed = {module for adapter in adapters for module in adapter.modules}
    roles = _PAGED if signature.layout == "paged" else (_SHARED, _SHARED)
    chosen = [(site, roles[site.of_results]) for site in found if changed & site.modules.keys()]
    assert changed <= {module for site, _ in chosen for module in site.modules}
    inputs = [*dict.fromkeys(given for _, given in chosen)]
    back_end = cpu_adapters if model.graph.node[0].domain == "kvdecode" else gpu_adapters

    with tempfile.TemporaryDirectory(prefix="kvdecode-") as name:
        own = Path(name).resolve()
        try:
            with (own / WEIGHTS_FILE).open("wb") as file:
                parts = GraphParts(file)
                back_end.add(model.graph, parts, [(s, given.name) for s, given in chosen], adapters)
        except OSError as error:
            raise ModelError(
                f"The adapters cannot be packed in {own.parent} ({error.strerror}). "
                "Free some space, or set TMPDIR to a folder with room."
            ) from error
        root = Path(os.path.commonpath([folder, own]))
        _relocate(model.graph.initializer, folder.relative_to(root))
        _relocate([*parts.initializers.values()], own.relative_to(root))
        model.graph.initializer.extend(parts.initializers.values())
        model.graph.input.extend(declared(each.name, each.dtype, each.axes) for each in inputs)
        call = replace(signature.call, inputs=(*signature.call.inputs, *inputs))
        digests = tuple(adapter.digest for adapter in adapters)
        yield AdaptedGraph(
            model.SerializeToString(), root, replace(signature, call=call, adapters=digests)
        )


def _relocate(tensors: Sequence[onnx.TensorProto], folder: Path) -> None:
    for entry in (entry for tensor in tensors for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = (folder / entry.value).as_posix()
