"""Whatever a graph or a step holds, the core answers with an error, never a crash."""

import json
import shutil
from itertools import product

import numpy as np
import onnx
import pytest
from checkpoints import tiny
from onnx import helper, numpy_helper

from kvdecode import ModelError, RequestError
from kvdecode.files import locate
from kvdecode.graphs import prepare
from kvdecode.runtime import UNSOUND, Options, Row, open_built

GRAPH = "kv-fp32.onnx"
OTHER_STAGES = ["mix", "convolve", "scan", "route", "experts"]
ROW = Row([5, 6, 7], 0, [0], 1)


@pytest.fixture
def entry(llama, tmp_path):
    return shutil.copytree(prepare(locate(llama[0]), "fp32"), tmp_path / "entry")


def load(entry):
    return open_built(entry, Options(max_length=64, max_batch=1, kv_memory=4 * 16384, threads=2))


def run_damaged(entry, stage, name, value):
    """Replace or remove a field of the first stage of a kind. An array becomes a constant."""
    model = onnx.load(entry / GRAPH, load_external_data=False)
    (node,) = model.graph.node
    fields = {each.name: each for each in node.attribute}
    prefix = next((key[:-4] for key, each in fields.items() if each.s == stage.encode()), "")
    if prefix + name in fields:
        node.attribute.remove(fields[prefix + name])
    if isinstance(value, np.ndarray):
        model.graph.initializer.append(numpy_helper.from_array(value, "damage"))
        value = len(node.input)
        node.input.append("damage")
    if value is not None:
        node.attribute.append(helper.make_attribute(prefix + name, value))
    (entry / GRAPH).write_bytes(model.SerializeToString())
    load(entry).native.step([ROW])


def test_the_undamaged_graph_runs(entry):
    run_damaged(entry, "project", "unread", 1)


@pytest.mark.parametrize(
    ("stage", "name", "value", "message"),
    [
        ("node", "count", 0, "no stages"),
        ("node", "count", 3, None),
        ("node", "count", 1 << 62, "unknown kind"),
        ("embed", "kind", "x" * 500, "unknown kind"),
        ("embed", "bits", 3, "no kernel for its format"),
        ("embed", "bits", 16, "has shape"),
        ("embed", "passes", 2, "passes is 2"),
        ("embed", "inputs", 1 << 24, "has shape"),
        ("embed", "outputs", 0, "outputs is 0"),
        ("embed", "outputs", None, "outputs"),
        ("embed", "residual", -1, "residual is -1"),
        ("project", "input", -99, "input is -99"),
        ("project", "input", 9999, "input is missing"),
        ("project", "inputs", 73, "has shape"),
        ("project", "inputs", 1 << 62, "inputs is"),
        ("project", "inputs", "wide", None),
        ("project", "outputs", 119, "has shape"),
        ("project", "outputs", -16, "outputs is -16"),
        ("project", "gated", 1, "has shape"),
        ("project", "gated", 2, "gated is 2"),
        ("project", "norm", b"\xff", "unknown norm"),
        ("project", "activation", "tanh", "unknown activation"),
        ("project", "epsilon", None, "epsilon"),
        ("attend", "heads", 5, "multiple of kv_heads"),
        ("attend", "heads", 8, "has shape"),
        ("attend", "kv_heads", 0, "kv_heads is 0"),
        ("attend", "head_size", 513, "head_size is 513"),
        ("attend", "scale", None, "scale"),
        ("attend", "present", 2, "not the same buffer"),
        ("attend", "present", 9, None),
        ("embed", "ids", np.int32([0, 1, 311]), "row 311 is outside"),
        ("embed", "residual", np.zeros((2, 72), "f"), "has shape"),
        ("rotary", "frequencies", np.zeros((1, 7), "f"), "wider than a head"),
        ("rotary", "first_ids", np.int32([]), "no frequencies"),
        ("rotary", "first_ids", np.int32([0, 9]), "has shape"),
        ("project", "post_norm", np.zeros(119, "f"), "has shape"),
        ("project", "bias", np.zeros(120, "f"), "has shape"),
        ("project", "residual", np.zeros((3, 120), "f8"), "another type"),
        ("pick", "rows", np.int32([3]), "no row 3"),
        ("pick", "rows", np.int32([-1]), "no row -1"),
        ("attend", "key_norm", np.zeros(11, "f"), "has shape"),
        ("attend", "past", np.zeros((4, 2, 2, 512), "f"), "not the same buffer"),
        ("attend", "row_starts", np.int32([0, 4]), "do not add up"),
        ("attend", "row_starts", np.int32([-1, 3]), "do not add up"),
        ("attend", "past_lengths", np.int32([-1]), "does not fit"),
        ("attend", "past_lengths", np.int32([2**31 - 1]), "does not fit"),
        ("attend", "page_table", np.zeros((1, 0), "i"), "does not fit"),
        ("attend", "angles", np.zeros((2, 2, 6), "f"), "has shape"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_bad_field_is_named(entry, stage, name, value, message):
    with pytest.raises(ModelError, match=message):
        run_damaged(entry, stage, name, value)


def pairs(**names):
    return [(stage, name) for stage, given in names.items() for name in given.split()]


NEEDED = pairs(
    embed="ids weights",
    rotary="ids first_ids frequencies",
    project="input weights norm_weight",
    pick="input rows",
    attend="qkv past row_starts past_lengths page_table",
)
OPTIONAL = pairs(
    embed="residual",
    project="bias norm_bias post_norm residual",
    attend="angles query_norm key_norm",
)


@pytest.mark.parametrize(("stage", "name"), NEEDED)
def test_a_missing_operand_is_an_error(entry, stage, name):
    with pytest.raises(ModelError, match=f"{name} is missing"):
        run_damaged(entry, stage, name, None)


@pytest.mark.parametrize(("stage", "name"), NEEDED + OPTIONAL)
@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8"])
def test_a_scalar_in_place_of_any_operand_is_an_error(entry, stage, name, dtype):
    with pytest.raises(ModelError, match=name):
        run_damaged(entry, stage, name, np.zeros((), dtype))


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "granitemoehybrid", "qwen3_next"])
def test_no_number_in_the_other_stages_crashes(tmp_path, family):
    tiny(family, tmp_path / "model")
    entry = shutil.copytree(prepare(locate(tmp_path / "model"), "fp32"), tmp_path / "entry")
    model = onnx.load(entry / GRAPH, load_external_data=False)
    fields = model.graph.node[0].attribute
    kinds = {each.s: each.name[:-4] for each in fields if each.name.endswith(".kind")}
    prefixes = tuple(kinds.get(kind.encode(), "-") for kind in OTHER_STAGES)
    numbers = [each for each in fields if each.name.startswith(prefixes) and each.type == each.INT]
    refused = 0
    for field, change in product(numbers, [-1, 1, 1 << 20]):
        field.i += change
        (entry / GRAPH).write_bytes(model.SerializeToString())
        field.i -= change
        try:
            runner = open_built(entry, Options(max_length=64, kv_memory=1 << 20, threads=1))
            runner.native.step([ROW._replace(saves=[(3, 0)] if runner.limits.slots else [])])
        except ModelError:
            refused += 1
    assert refused > 2 * len(numbers)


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
    "change",
    [
        lambda signature: signature.update(width=310),
        lambda signature: signature.update(width=312),
        lambda signature: signature["caches"].pop(),
        lambda signature: signature["caches"][0].update(shape=[1, 2, 2, 17]),
        lambda signature: signature["call"]["inputs"].pop(),
        lambda signature: signature["call"]["inputs"][0].update(role="mask"),
    ],
)
def test_a_manifest_that_disagrees_with_its_graph_is_an_error(entry, change):
    path = entry / "manifest.json"
    change((manifest := json.loads(path.read_text()))["graphs"]["fp32"])
    path.write_text(json.dumps(manifest))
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
        (([5], 0, [1], 1, None, 0, [], 0), RequestError),
        (([5], 0, [1], 1, None, 0, [], -1, [(1, 0)]), RequestError),
        (([5] * 70, 0, [1, 2, 3], 70, None, 0), RequestError),
    ],
)
def test_a_bad_row_is_an_error_and_the_runner_goes_on(entry, row, error):
    runner = load(entry)
    assert runner.native.step([ROW]) != [UNSOUND]
    expected = runner.logits[0].copy()
    with pytest.raises(error):
        runner.native.step([ROW, Row(*row)])
    runner.native.step([ROW])
    np.testing.assert_array_equal(runner.logits[0], expected)


@pytest.mark.parametrize(("cache", "page"), [(2, 0), (0, 4), (0, -1)])
def test_a_page_outside_the_cache_is_an_error(entry, cache, page):
    with pytest.raises(RequestError, match="no page"):
        load(entry).native.page(cache, page)
