"""A built graph with adapters added. It reads the base's weights where they lie."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import onnx

from kvdecode.errors import ModelError
from kvdecode.files.atomic import remove_leftovers, scratch_beside
from kvdecode.graphs import cpu_adapters, gpu_adapters, sites
from kvdecode.graphs.manifest import WEIGHTS_FILE
from kvdecode.graphs.signature import Input, Signature
from kvdecode.graphs.writer import GraphParts, declared
from kvdecode.weights.low_rank import Unmerged

_SCRATCH = "kvdecode-adapters"
_PAGED = (
    Input(name="adapters", role="adapters", dtype="int32", axes=("new",)),
    Input(name="result_adapters", role="result_adapters", dtype="int32", axes=("any",)),
)
_SHARED = Input(name="adapters", role="adapters", dtype="int32", axes=("batch", 1))


class AdaptedGraph(NamedTuple):
    graph: bytes
    data_folder: Path
    signature: Signature
    tidy: Callable[[], None]
    """Call it once the session has gone. Windows keeps the adapters' file until then."""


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

    # ORT takes all data from below one folder, so on Windows both files must be on one drive.
    temporary = Path(tempfile.gettempdir()).resolve()
    home = temporary if temporary.drive == folder.drive else folder.parent
    with scratch_beside(home / _SCRATCH) as own:
        try:
            own.mkdir(0o700)
            with (own / WEIGHTS_FILE).open("wb") as file:
                parts = GraphParts(file)
                back_end.add(model.graph, parts, [(s, given.name) for s, given in chosen], adapters)
        except OSError as error:
            raise ModelError(
                f"The adapters cannot be packed in {own.parent} ({error.strerror}). "
                "Free some space, or set TMPDIR to a folder with room, which on Windows must be "
                "on the drive of the model cache."
            ) from error
        root = Path(os.path.commonpath([folder, own]))
        _relocate(model.graph.initializer, folder.relative_to(root))
        _relocate([*parts.initializers.values()], own.relative_to(root))
        model.graph.initializer.extend(parts.initializers.values())
        model.graph.input.extend(declared(each.name, each.dtype, each.axes) for each in inputs)
        call = replace(signature.call, inputs=(*signature.call.inputs, *inputs))
        digests = tuple(adapter.digest for adapter in adapters)
        signature = replace(signature, call=call, adapters=digests)
        yield AdaptedGraph(model.SerializeToString(), root, signature, partial(_tidy, home))


def _tidy(home: Path) -> None:
    with suppress(OSError):
        remove_leftovers(home, _SCRATCH)


def _relocate(tensors: Sequence[onnx.TensorProto], folder: Path) -> None:
    for entry in (entry for tensor in tensors for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = (folder / entry.value).as_posix()
