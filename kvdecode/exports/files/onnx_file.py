"""Read and check an ONNX file, and leave its weights where they lie."""

import math
import mmap
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TypeVar

import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]

from kvdecode import runtime
from kvdecode.errors import ModelError
from kvdecode.exports.files.protobuf import without_weights
from kvdecode.files import refuse_lfs_pointer

_OWN_FILE = "\0"
"""Stands for the graph's file, whose name may not be text. No real location is spelt so."""
_SMALL_TENSOR = 1024
_AGAIN = "Download or export the model again."
_BITS = {"FLOAT": 32, "DOUBLE": 64, "BOOL": 8}
_PRECISIONS = {"FLOAT": "fp32", "FLOAT16": "fp16", "BFLOAT16": "bf16"}
_FLOATS = [onnx.TensorProto.DataType.Value(name) for name in _PRECISIONS]
_NOT_WEIGHTS = ("BOOL", "INT32", "INT64")
_HOLDERS = {
    f"{k}Proto" for k in ("Graph", "Function", "Node", "Attribute", "SparseTensor", "Tensor")
}
_Part = TypeVar("_Part", onnx.NodeProto, onnx.TensorProto)


def read_graph(path: Path) -> tuple[onnx.ModelProto, Path]:
    """The model, and the folder that ORT must be given for its external data.

    ORT follows no links out of that folder, so the locations are rewritten to name real files.
    """
    model = _parse(path)
    tensors = list(external_tensors(model))
    locations = {_entries(tensor).get("location", "") for tensor in tensors}
    files = {location: _real_file(path, location) for location in sorted(locations)}
    folders = [file.parent for file in files.values()] or [path.parent.resolve()]
    folder = Path(os.path.commonpath(folders))
    for tensor in tensors:
        _relocate(tensor, path, files, folder)
    return model, folder


def data_files(path: Path) -> list[Path]:
    """The other files that the graph names, whether or not they exist yet."""
    locations = {_entries(t).get("location", "") for t in external_tensors(_parse(path))}
    return sorted({path.parent / _relative(path, name) for name in locations - {_OWN_FILE}})


def weight_precision(path: Path) -> str:
    """How most of the weights are stored, such as "int4". Embedding tables do not count."""
    counts: Counter[str] = Counter()
    model = _parse(path)
    nodes = list(_find(model, onnx.NodeProto))
    counted = {name for node in nodes if "Gather" in node.op_type for name in node.input[:1]}
    for node in nodes:
        if node.op_type in ("MatMulNBits", "MatMulBnb4"):
            sizes = {"bits": 4, "K": 0, "N": 0} | {a.name: a.i for a in node.attribute}
            counts[f"int{sizes['bits']}"] += sizes["K"] * sizes["N"]
            counted.update(node.input[1:])
    tensors = list(_find(model, onnx.TensorProto))
    if counts:  # then the other large tensors may be rotary tables
        factors = {name for n in nodes if n.op_type in ("MatMul", "Gemm") for name in n.input}
        tensors = [tensor for tensor in tensors if tensor.name in factors]
    for tensor in tensors:
        name = _type_name(tensor)
        # A tensor with four axes is a causal mask.
        if len(tensor.dims) in (2, 3) and tensor.name not in counted and name not in _NOT_WEIGHTS:
            counts[_PRECISIONS.get(name, name.lower().lstrip("u"))] += math.prod(tensor.dims)
    return max(counts, key=counts.__getitem__, default="fp32")


def takes_embeddings(path: Path) -> bool:
    """Whether the graph has an input with a row of floats for each token."""
    for given in _parse(path).graph.input:
        dims = dims_of(given)
        is_named = re.search("embed|hidden_states$", str(given.name), re.IGNORECASE)
        is_cache = re.search("past|cache|mask", str(given.name), re.IGNORECASE)
        is_float = given.type.tensor_type.elem_type in _FLOATS
        if is_float and (is_named or (len(dims) == 3 and dims[:2] == [0, 0] and not is_cache)):
            return True
    return False


def dims_of(value: onnx.ValueInfoProto) -> list[int]:
    """With 0 for a size that is open."""
    return [max(dim.dim_value, 0) for dim in value.type.tensor_type.shape.dim]


def _parse(path: Path) -> onnx.ModelProto:
    refuse_lfs_pointer(path)
    if path.stat().st_size == 0:
        raise ModelError(f"{path} is empty, as after a failed download. {_AGAIN}")
    with (
        runtime.MappedFiles([path]),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        head = data[:16]
        try:
            model = onnx.load_model_from_string(without_weights(data, _OWN_FILE))
        except (EOFError, ValueError, RecursionError, DecodeError) as error:
            if not head.startswith(b"\x08") or head[4:8] == b"ORTM":  # field 1 is ir_version
                raise _not_onnx(path, head) from error
            fault = "truncated" if isinstance(error, EOFError) else "damaged"
            raise ModelError(f"{path} is {fault} ({error}). {_AGAIN}") from error
    if model.ir_version < 1:
        raise _not_onnx(path, head)
    if not model.HasField("graph") or not model.opset_import:
        raise ModelError(f"{path} is truncated: it lacks its graph or its opsets. {_AGAIN}")
    return model


def _not_onnx(path: Path, head: bytes) -> ModelError:
    seems = f"it starts with {head!r}"
    if head.lstrip().startswith(b"<"):
        seems = "it is a web page, saved in place of the file"
    elif head.startswith(b"PK"):
        seems = "it is a zip archive, such as PyTorch saves"
    elif head.startswith(b"GGUF"):
        seems = "it is a GGUF file"
    elif head[4:8] == b"ORTM":
        seems = "it is in ONNX Runtime's own .ort format"
    return ModelError(f"{path} is not an ONNX model: {seems}. {_AGAIN}")


def _find(message: Message, kind: type[_Part]) -> Iterator[_Part]:
    """Every message of a kind, at any depth: in subgraphs, attributes and functions too."""
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name in _HOLDERS:
            for child in [value] if isinstance(value, Message) else value:
                if isinstance(child, kind):
                    yield child
                if not isinstance(child, onnx.TensorProto):
                    yield from _find(child, kind)


def external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return (t for t in _find(model, onnx.TensorProto) if t.data_location == t.EXTERNAL)


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _relative(graph: Path, location: str) -> str:
    """The location, if by its spelling it stays in the graph's folder on every system."""
    if isinstance(location, str) and location and "\0" not in location:
        windows = PureWindowsPath(location)
        if not windows.anchor and ".." not in windows.parts:
            return str(PurePosixPath(location))
    raise _outside(graph, repr(location))


def _real_file(graph: Path, location: str) -> Path:
    real_graph = graph.resolve()
    if location == _OWN_FILE:
        return real_graph
    name = _relative(graph, location)
    beside = [graph.parent / name, real_graph.parent / name]
    file = next((file for file in beside if os.path.lexists(file)), beside[0])
    real = Path(os.path.realpath(file))
    if not any(real.is_relative_to(root) for root in _roots(graph)):
        raise _outside(graph, f"{location!r}, a link to {real}")
    if not os.path.isfile(real):  # noqa: PTH113 (Path's raises on a name that is too long)
        raise ModelError(
            f"{file} is missing, and it holds the weights of {graph.name}. "
            "Copy it from the original model into the same folder, under that name."
        )
    refuse_lfs_pointer(file)
    return real


def _roots(graph: Path) -> Iterator[Path]:
    """Where the graph's data may really be: beside it, or in the hub cache that holds it."""
    for folder in (graph.parent.resolve(), graph.resolve().parent):
        yield folder
        for part in (folder, *folder.parents):
            if part.name in ("snapshots", "blobs") and part.parent.name.startswith("models--"):
                yield part.parent / "blobs"
                yield part.parent.parent / "blobs"  # the store that repositories share
        if folder.parent.name == "blobs" and len(folder.name) == 2:
            yield folder.parent


def _outside(graph: Path, where: str) -> ModelError:
    return ModelError(
        f"{graph} takes weights from {where}, which is outside the model's folder. "
        "If you trust the model, save it again with its data beside it."
    )


def _relocate(tensor: onnx.TensorProto, graph: Path, files: dict[str, Path], folder: Path) -> None:
    entries = _entries(tensor)
    location = entries["location"]
    file, shown = files[location], graph if location == _OWN_FILE else graph.parent / location
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0))
    except ValueError:
        offset = length = -1
    if min(offset, length, *tensor.dims) < 0:
        raise ModelError(f"{graph} is damaged: {tensor.name} has no valid extent. {_AGAIN}")
    length = length or _size(tensor)
    if offset + length > (size := file.stat().st_size):
        raise ModelError(
            f"{shown} is truncated: it has {size:,} bytes, and {tensor.name} ends at "
            f"{offset + length:,}. {_AGAIN}"
        )
    del tensor.external_data[:]
    name = file.relative_to(folder).as_posix()
    # Shape inference cannot read external data, and protobuf cannot hold a name that is not text.
    if length <= _SMALL_TENSOR or re.search("[\ud800-\udfff]", name):
        with file.open("rb") as data:
            data.seek(offset)
            tensor.raw_data = data.read(length)
        tensor.data_location = onnx.TensorProto.DEFAULT
    else:
        for key, value in {"location": name, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))


def _type_name(tensor: onnx.TensorProto) -> str:
    known = tensor.data_type in onnx.TensorProto.DataType.values()
    return str(onnx.TensorProto.DataType.Name(tensor.data_type)) if known else "UNDEFINED"


def _size(tensor: onnx.TensorProto) -> int:
    name = _type_name(tensor)
    bits = int(found[0]) if (found := re.search(r"\d+", name)) else _BITS.get(name, 0)
    return (math.prod(tensor.dims) * bits + 7) // 8
