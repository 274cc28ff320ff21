"""One graph from a decoder that takes embeddings and the graph that makes them from ids."""

import os
from contextlib import suppress
from pathlib import Path

import onnx
from onnx import TensorProto, helper, version_converter

from kvdecode.errors import ModelError
from kvdecode.exports.files.onnx_file import dims_of, external_tensors, read_graph

_PREFIX = "kvdecode/embedding/"


def read_joined(path: Path, embedding: Path | None) -> tuple[onnx.ModelProto, Path]:
    """As `read_graph`, with the embedding's nodes in front if there is one."""
    model, folder = read_graph(path)
    if embedding is None:
        return model, folder
    front, front_folder = read_graph(embedding)
    common = Path(os.path.commonpath([folder, front_folder]))
    _rebase(model, folder.relative_to(common))
    _rebase(front, front_folder.relative_to(common))
    links = _links(front.graph, model.graph)
    if not links:
        raise ModelError(
            f"No output of {embedding} fits an input of {path.name}, so it belongs to another "
            "model. Replace it."
        )
    _match_opsets(front, model)
    _leave_out_features(front.graph)
    _prepend(front, model, links)
    return model, common


def _rebase(model: onnx.ModelProto, folder: Path) -> None:
    for tensor in external_tensors(model):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = (folder / entry.value).as_posix()


def _links(front: onnx.GraphProto, decoder: onnx.GraphProto) -> dict[str, str]:
    """For each input that the embedding fills, its output: of the same name, or else shape."""

    def fits(output: onnx.ValueInfoProto, given: onnx.ValueInfoProto) -> bool:
        ours, theirs = dims_of(output), dims_of(given)
        pairs = zip(ours[2:], theirs[2:], strict=False)
        return len(ours) == len(theirs) > 2 and all(a == b or not a or not b for a, b in pairs)

    inputs = {given.name: given for given in decoder.input}
    links = {o.name: o.name for o in front.output if o.name in inputs}
    for output in (output for output in front.output if output.name not in links):
        free = [g for g in decoder.input if g.name not in links and fits(output, g)]
        # Recurrent state can end in the same size, but has no open size for the tokens.
        free = [g for g in free if not dims_of(g)[1]] or free
        if len(free) == 1:
            links[free[0].name] = output.name
    return links


def _match_opsets(front: onnx.ModelProto, model: onnx.ModelProto) -> None:
    versions = {each.domain: each.version for each in model.opset_import}
    for each in front.opset_import:
        if each.domain not in versions:
            model.opset_import.append(each)
    model.ir_version = max(model.ir_version, front.ir_version)
    own = next((each.version for each in front.opset_import if not each.domain), 0)
    if versions.get("", own) != own:
        # Most operators mean the same in both, and ONNX Runtime refuses those that do not.
        with suppress(
            RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError
        ):
            converted = version_converter.convert_version(front, versions[""]).graph
            known = {tensor.name for tensor in front.graph.initializer}
            front.graph.initializer.extend(t for t in converted.initializer if t.name not in known)
            del front.graph.node[:]
            front.graph.node.extend(converted.node)


def _leave_out_features(front: onnx.GraphProto) -> None:
    """Text has no rows of image or audio features to put among its embeddings."""
    constants = {tensor.name for tensor in front.initializer}
    for given in list(front.input):
        kind, dims = given.type.tensor_type.elem_type, dims_of(given)
        if given.name in constants:
            front.input.remove(given)
        elif kind not in (TensorProto.INT32, TensorProto.INT64) and 0 in dims:
            front.initializer.append(TensorProto(name=given.name, data_type=kind, dims=dims))
            front.input.remove(given)


def _prepend(front: onnx.ModelProto, model: onnx.ModelProto, links: dict[str, str]) -> None:
    """An input that both have becomes one."""
    graph, inputs = model.graph, {given.name: given for given in model.graph.input}
    kinds = {output.name: output.type.tensor_type.elem_type for output in front.graph.output}
    _rename(front.graph, kept={"", *(given.name for given in front.graph.input)})
    nodes = list(front.graph.node)
    for name, output in links.items():
        kind = inputs[name].type.tensor_type.elem_type
        op, attributes = ("Identity", {}) if kind == kinds[output] else ("Cast", {"to": kind})
        nodes.append(helper.make_node(op, [_PREFIX + output], [name], **attributes))
        graph.input.remove(inputs[name])
    for place, node in enumerate(nodes):
        graph.node.insert(place, node)
    for place, given in enumerate(g for g in front.graph.input if g.name not in inputs):
        graph.input.insert(place, given)
    graph.initializer.extend(front.graph.initializer)
    known = {(each.domain, each.name) for each in model.functions}
    model.functions.extend(f for f in front.functions if (f.domain, f.name) not in known)


def _rename(graph: onnx.GraphProto, kept: set[str]) -> None:
    def renamed(name: str) -> str:
        return name if name in kept else _PREFIX + name

    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = renamed(value.name)
    for node in graph.node:
        node.name = node.name and _PREFIX + node.name
        node.input[:], node.output[:] = map(renamed, node.input), map(renamed, node.output)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, kept)
