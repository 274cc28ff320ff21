"""A graph that is read without its weights gives what ORT gives for the whole model."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnx_files import linear, model_of, split, write

from kvdecode import ModelError, runtime
from kvdecode.exports.files.onnx_file import data_files, read_graph

X = {"x": np.random.default_rng(1).standard_normal((3, 64), np.float32)}


def assert_runs_like(path, whole, feeds):
    model, folder = read_graph(path)
    session = runtime.Session(model.SerializeToString(), 1, folder)
    plain = onnxruntime.InferenceSession(whole, providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(feeds, ["y"]), plain.run(["y"], feeds), atol=1e-5)
    return model


def nested(dtype, padding=0):
    """Big tensors as an initializer, in a branch and in a Constant, beside a small one."""
    a, b, c = np.random.default_rng(2).uniform(-9, 9, (3, 512, 300)).astype(dtype)
    kind = helper.np_dtype_to_tensor_dtype(a.dtype)
    branch = model_of([helper.make_node("Add", ["a", "b"], ["y"])], {"b": b}, {}, kind).graph
    branch.node[0].output[0] = branch.output[0].name = "inner"
    nodes = [
        helper.make_node("If", ["flag"], ["sum"], then_branch=branch, else_branch=branch),
        helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(c)),
        helper.make_node("Mul", ["sum", "c"], ["product"]),
        helper.make_node("Reshape", ["product", "shape"], ["y"]),
    ]
    model = model_of(nodes, {"a": a, "shape": np.array([-1, 4])}, {"flag": TensorProto.BOOL}, kind)
    model.producer_name = "p" * padding
    return model


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64])
@pytest.mark.parametrize("padding", range(4))
def test_inline_weights_stay_on_disk_at_any_alignment(tmp_path, dtype, padding):
    whole = nested(dtype, padding).SerializeToString()
    path = write(tmp_path, {"model.onnx": whole}) / "model.onnx"
    assert assert_runs_like(path, whole, {"flag": np.array(True)}).ByteSize() < 2000
    assert data_files(path) == []


def test_external_data_in_branches_and_attributes(tmp_path):
    model = nested(np.float32)
    whole, path = model.SerializeToString(), tmp_path / "model.onnx"
    options = {"location": "all.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=True, **options)
    assert data_files(path) == [tmp_path / "all.bin"]
    assert_runs_like(path, whole, {"flag": np.array(False)})


@pytest.mark.parametrize("name", ["модель 模型", os.fsdecode(b"caf\xe9")])
def test_any_name(tmp_path, name):
    whole = linear(width=512).SerializeToString()
    graph, data = split(linear(), "веса/1.bin")
    folder = write(tmp_path / name, {f"{name}.onnx": whole, "two.onnx": graph, "веса/1.bin": data})
    assert_runs_like(folder / f"{name}.onnx", whole, {"x": np.tile(X["x"], 8)})
    assert_runs_like(folder / "two.onnx", linear().SerializeToString(), X)


@pytest.mark.parametrize("graph_store", ["models--a--b/blobs", "blobs/0a"])
@pytest.mark.parametrize("data_store", ["models--a--b/blobs", "blobs/1b"])
def test_links_into_the_hub_cache(tmp_path, graph_store, data_store):
    graph, data = split(linear(), "model.onnx_data")
    write(tmp_path, {f"{graph_store}/0a": graph, f"{data_store}/1b": data})
    snapshot = tmp_path / "models--a--b/snapshots/abc/onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(f"../../../../{graph_store}/0a")
    (snapshot / "model.onnx_data").symlink_to(f"../../../../{data_store}/1b")
    assert_runs_like(snapshot / "model.onnx", linear().SerializeToString(), X)


def test_a_link_to_the_graph_alone(tmp_path):
    graph, data = split(linear(), "data")
    write(tmp_path, {"real/model.onnx": graph, "real/data": data})
    (tmp_path / "link.onnx").symlink_to("real/model.onnx")
    assert_runs_like(tmp_path / "link.onnx", linear().SerializeToString(), X)


@pytest.mark.parametrize("location", ["../other", "a/../../other", "{}/other", "link", "up/other"])
def test_data_outside_the_folder_is_refused(tmp_path, location):
    graph, data = split(linear(), location.format(tmp_path))
    write(tmp_path, {"model/model.onnx": graph, "other": data})
    (tmp_path / "model/link").symlink_to("../other")
    (tmp_path / "model/up").symlink_to("..")
    with pytest.raises(ModelError, match="outside the model's folder"):
        read_graph(tmp_path / "model/model.onnx")


@given(st.data())
def test_damage_gives_a_model_error_or_a_model(tmp_path_factory, data):
    graph, weights = split(linear(), "data")
    damaged = bytearray(graph)
    for _ in range(data.draw(st.integers(1, 3))):
        damaged[data.draw(st.integers(0, len(graph) - 1))] = data.draw(st.integers(0, 255))
    folder = tmp_path_factory.getbasetemp() / "damaged"
    path = write(folder, {"model.onnx": damaged, "data": weights}) / "model.onnx"
    try:
        read_graph(path)
    except ModelError as error:
        assert str(folder) in str(error)
