"""Whatever a graph or a step holds, the core answers with an error, never a crash."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from kvdecode import ModelError, RequestError
from kvdecode.files import locate
from kvdecode.graphs import prepare
from kvdecode.runtime import UNSOUND, Options, PagedRunner

GRAPH = "cpu-kv-fp32.onnx"
ROW = ([5, 6, 7], 0, [0], 1, None, 0)


@pytest.fixture
def entry(llama, tmp_path):
    return shutil.copytree(prepare(locate(llama[0]), "fp32"), tmp_path / "entry")


def load(entry):
    return PagedRunner(entry, Options(max_length=64, max_batch=1, kv_memory=4 * 16384, threads=2))


def run_damaged(entry, op, damage):
    model = onnx.load(entry / GRAPH, load_external_data=False)
    damage(model.graph, next(node for node in model.graph.node if node.op_type == op))
    (entry / GRAPH).write_bytes(model.SerializeToString())
    load(entry).native.step([ROW])


def test_the_undamaged_graph_runs(entry):
    run_damaged(entry, "Linear", lambda graph, node: None)


@pytest.mark.parametrize(
    ("op", "name", "value", "message"),
    [
        ("Embed", "format", "int3", "unknown format 'int3'"),
        ("Embed", "format", "x" * 500, None),
        ("Embed", "format", "fp16", "has shape"),
        ("Embed", "inputs", 1 << 24, "has shape"),
        ("Embed", "outputs", 0, "outputs is 0"),
        ("Embed", "outputs", None, "outputs"),
        ("Linear", "inputs", 73, "has shape"),
        ("Linear", "inputs", 1 << 62, "inputs is"),
        ("Linear", "inputs", "wide", None),
        ("Linear", "outputs", 121, "has shape"),
        ("Linear", "outputs", -16, "outputs is -16"),
        ("Linear", "gated", 1, "has shape"),
        ("Linear", "gated", 2, "gated is 2"),
        ("Linear", "norm", b"\xff", "unknown norm"),
        ("Linear", "activation", "tanh", "unknown activation"),
        ("Linear", "epsilon", None, "epsilon"),
        ("PagedAttention", "heads", 5, "multiple of kv_heads"),
        ("PagedAttention", "heads", 8, "has shape"),
        ("PagedAttention", "kv_heads", 0, "kv_heads is 0"),
        ("PagedAttention", "head_size", 513, "head_size is 513"),
        ("PagedAttention", "scale", None, "scale"),
        ("Layer", "attention.heads", 8, "do not fit each other"),
        ("Layer", "parallel", 2, "parallel is 2"),
        ("Layer", "up.outputs", 108, "do not fit each other"),
        ("Layer", "down.outputs", 71, "do not fit each other"),
        ("Layer", "output.format", "int8", "has shape"),
        ("Layer", "qkv.epsilon", None, "qkv.epsilon"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_bad_attribute_is_named(entry, op, name, value, message):
    def damage(graph, node):
        node.attribute.remove(next(each for each in node.attribute if each.name == name))
        if value is not None:
            node.attribute.append(helper.make_attribute(name, value))

    with pytest.raises(ModelError, match=message):
        run_damaged(entry, op, damage)


NEEDED = {"Embed": [0, 1], "Rotary": [0, 1], "Linear": [0, 1, 3], "PagedAttention": range(5)}
NEEDED["Layer"] = [*range(5), 8, 10, 12, 16, 18, 20]
NEEDED_INPUTS = [(op, index) for op, indices in NEEDED.items() for index in indices]


@pytest.mark.parametrize(("op", "index"), NEEDED_INPUTS)
@pytest.mark.parametrize("how", ["unnamed", "cut off"])
def test_a_missing_input_is_an_error(entry, op, index, how):
    def damage(graph, node):
        node.input[index] = ""
        if how == "cut off":
            del node.input[index:]

    with pytest.raises(ModelError):
        run_damaged(entry, op, damage)


def constant_input(index, values):
    def damage(graph, node):
        graph.initializer.append(numpy_helper.from_array(values, "damage"))
        node.input[index] = "damage"

    return damage


@pytest.mark.parametrize(
    ("op", "index"), [*NEEDED_INPUTS, ("Embed", 2), ("Linear", 2), ("Linear", 4), ("Linear", 5)]
)
@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8"])
def test_a_scalar_in_place_of_any_input_is_an_error(entry, op, index, dtype):
    with pytest.raises(ModelError):
        run_damaged(entry, op, constant_input(index, np.zeros((), dtype)))


@pytest.mark.parametrize(
    ("op", "index", "values", "message"),
    [
        ("Embed", 0, np.int32([0, 1, 311]), "row 311 is outside"),
        ("Embed", 2, np.zeros((2, 72), "f"), "has shape"),
        ("Rotary", 1, np.zeros(7, "f"), "wider than a head"),
        ("Linear", 6, np.zeros(119, "f"), "has shape"),
        ("Layer", 24, np.zeros(71, "f"), "has shape"),
        ("PagedAttention", 7, np.zeros(11, "f"), "has shape"),
        ("Linear", 2, np.zeros(120, "f"), "has shape"),
        ("Linear", 5, np.zeros((3, 120), "f8"), None),
        ("PagedAttention", 1, np.zeros((4, 2, 2, 512), "f"), "not the same buffer"),
        ("PagedAttention", 2, np.int32([0, 4]), "do not add up"),
        ("PagedAttention", 2, np.int32([-1, 3]), "do not add up"),
        ("PagedAttention", 3, np.int32([-1]), "does not fit"),
        ("PagedAttention", 3, np.int32([2**31 - 1]), "does not fit"),
        ("PagedAttention", 4, np.zeros((1, 0), "i"), "does not fit"),
        ("PagedAttention", 5, np.zeros((2, 2, 6), "f"), "has shape"),
    ],
)
def test_a_bad_tensor_is_an_error(entry, op, index, values, message):
    with pytest.raises(ModelError, match=message):
        run_damaged(entry, op, constant_input(index, values))


@pytest.mark.parametrize("name", [GRAPH, "weights.bin"])
@pytest.mark.parametrize("kept", [None, 0, 0.5])
def test_a_missing_or_cut_file_says_what_to_do(entry, name, kept):
    data = (entry / name).read_bytes()
    (entry / name).unlink()
    if kept is not None:
        (entry / name).write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(ModelError, match=f"Delete {entry}"):
        load(entry)


@pytest.mark.parametrize(
    "change", [{"vocab_size": 310}, {"vocab_size": 312}, {"layers": 1}, {"head_size": 17}], ids=str
)
def test_a_manifest_that_disagrees_with_its_graph_is_an_error(entry, change):
    path = entry / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ModelError):
        load(entry).native.step([ROW])


@pytest.mark.parametrize(
    ("row", "error"),
    [
        (([5], 0, [4], 1, None, 0), ModelError),
        (([5], 0, [-1], 1, None, 0), ModelError),
        (([5], 0, [], 1, None, 0), ModelError),
        (([5, 6], 31, [1], 1, None, 0), ModelError),
        (([5], 2**31 - 2, [1], 1, None, 0), ModelError),
        (([311], 0, [1], 1, None, 0), ModelError),
        (([-1], 0, [1], 1, None, 0), ModelError),
        (([], 0, [1], 0, None, 0), RequestError),
        (([5], -1, [1], 1, None, 0), RequestError),
        (([5], 2**32, [1], 1, None, 0), RequestError),
        (([5], 0, [1], 1, None, -1), RequestError),
        (([5], 9, [1], 1, None, 2**31 - 9), RequestError),
        (([5], 0, [1], 2, None, 0), RequestError),
        (([5], 0, [1], -1, None, 0), RequestError),
        (([5] * 70, 0, [1, 2, 3], 70, None, 0), RequestError),
    ],
)
def test_a_bad_row_is_an_error_and_the_runner_goes_on(entry, row, error):
    runner = load(entry)
    assert runner.native.step([ROW]) != [UNSOUND]
    expected = runner.logits[0].copy()
    with pytest.raises(error):
        runner.native.step([ROW, row])
    runner.native.step([ROW])
    np.testing.assert_array_equal(runner.logits[0], expected)


@pytest.mark.parametrize(("cache", "page"), [(2, 0), (0, 4), (0, -1)])
def test_a_page_outside_the_cache_is_an_error(entry, cache, page):
    with pytest.raises(RequestError, match="no page"):
        load(entry).native.page(cache, page)
