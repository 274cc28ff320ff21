"""Repairs, and what is remembered between loads."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from made_exports import Interface, edit, export

from kvdecode import LLM, ModelError, runtime
from kvdecode.loading import load

PROMPT = [5, 9, 2, 71, 30, 8]


@pytest.fixture
def made(tmp_path):
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    return path, export(Interface(), path)


@pytest.fixture
def counts(monkeypatch):
    counted = {"loads": 0, "runs": 0}

    class Counting(runtime.Session):
        def __init__(self, graph, *arguments, **keywords):
            counted["loads"] += len(graph) > 1000  # smaller ones only test ORT's versions
            super().__init__(graph, *arguments, **keywords)

        def run(self, *arguments):
            counted["runs"] += 1
            return super().run(*arguments)

    monkeypatch.setattr(runtime, "Session", Counting)
    return counted


def assert_works(path, model):
    with LLM(path, rewrite=False) as llm:
        np.testing.assert_allclose(llm.logits(PROMPT), model.reference(PROMPT), atol=2e-4)


def test_probes_once_and_leaves_the_files_alone(made, counts):
    path, model = made
    before = path.read_bytes()
    first = load(path, runtime.Options(), rewrite=False)
    runs = counts["runs"]
    assert counts["loads"] == 1 and runs > 0
    second = load(path, runtime.Options(), rewrite=False)
    assert counts == {"loads": 2, "runs": runs}
    assert (second.signature, second.notes) == (first.signature, first.notes)
    assert_works(path, model)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


def test_a_changed_file_is_probed_again(made):
    path, model = made
    assert_works(path, model)
    assert_works(path, export(Interface(mask="blocked4", rotary=True), path))


def test_an_unwritable_cache_means_probing_again(made, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / "file" / "cache"))
    assert_works(*made)


def test_a_length_beyond_32_bits_is_recalled(made):
    made[0].with_name("config.json").write_text(f'{{"max_position_embeddings": {2**31}}}')
    model = export(Interface(rotary=True), made[0])
    for _ in range(2):
        with LLM(made[0], rewrite=False, max_length=32) as llm:
            np.testing.assert_allclose(llm.logits(PROMPT), model.reference(PROMPT), atol=2e-4)


def test_fingerprint_follows_content_not_path(made, tmp_path):
    def fingerprint(path):
        return load(path, runtime.Options(), rewrite=False).runner.fingerprint

    copied = shutil.copy(made[0], tmp_path / "other.onnx")
    assert fingerprint(copied) == fingerprint(made[0])
    export(Interface(rotary=True), copied)
    assert fingerprint(copied) != fingerprint(made[0])


@pytest.mark.parametrize(("tokens", "cache"), [("bs", "bhtd"), ("sb", "tbhd"), ("s", "htd")])
def test_head_is_sliced(tokens, cache, made):
    export(Interface(tokens=tokens, cache=cache, mask=None), made[0])
    roles = [
        given.role
        for given in load(made[0], runtime.Options(), rewrite=False).signature.call.inputs
    ]
    assert "first_result" in roles


def test_stale_shapes_are_dropped(made):
    def declare(model):
        value = next(node.output[0] for node in model.graph.node if node.op_type == "Softmax")
        stale = onnx.helper.make_tensor_value_info(value, onnx.TensorProto.FLOAT, [2, 3, 3, 8])
        model.graph.value_info.append(stale)
        model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 7

    edit(made[0], declare)
    assert_works(*made)


def test_conflicting_input_sizes_are_dropped(made):
    def misdeclare(model):
        for value in model.graph.input:
            if value.name.startswith("past"):
                value.type.tensor_type.shape.dim[3].dim_value = 10

    edit(made[0], misdeclare)
    with pytest.raises(Exception, match="ShapeInferenceError"):
        onnxruntime.InferenceSession(made[0], providers=["CPUExecutionProvider"])
    assert_works(*made)


def test_a_conflict_among_weights_names_the_node(made):
    def damage(model):
        next(t for t in model.graph.initializer if list(t.dims) == [36, 108]).dims.reverse()

    edit(made[0], damage)
    with pytest.raises(ModelError, match=r"model\.onnx.*qkv\.0/MatMul.*download"):
        LLM(made[0], rewrite=False)
