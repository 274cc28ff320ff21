"""Which ONNX file of a folder is run, and which defaults go with it."""

import json

import numpy as np
import pytest
from onnx import helper
from onnx_files import linear, model_of, write

from kvdecode import ModelError, RequestError
from kvdecode.exports.files.choice import find_export
from kvdecode.files import locate
from kvdecode.text import read_generation_config

WEB = {
    "onnx/model.onnx": "fp32",
    "onnx/model_bnb4.onnx": "int4",
    "onnx/model_fp16.onnx": "fp16",
    "onnx/model_int8.onnx": "int8",
    "onnx/model_q4.onnx": "int4",
    "onnx/model_q4f16.onnx": "int4",
    "onnx/model_uint8.onnx": "int8",
}
MOBILE = "cpu_and_mobile/cpu-int4-rtn-block-32"
GENAI = {
    f"{MOBILE}/phi3.onnx": "int4",
    f"{MOBILE}-acc-level-4/phi3.onnx": "int4",
    "cuda/cuda-fp16/phi3.onnx": "fp16",
    "cuda/cuda-int4-rtn-block-32/phi3.onnx": "int4",
    "directml/directml-int4-awq-block-128/model.onnx": "int4",
}
SPLIT = {"decoder_model.onnx": "fp32", "decoder_with_past_model.onnx": "fp32"}


def lay_out(folder, graphs):
    return write(folder, {name: linear(kind).SerializeToString() for name, kind in graphs.items()})


def find(path, precision="auto", device="auto", variant=None):
    return find_export(locate(path), precision, device, variant)


@pytest.mark.parametrize(
    ("graphs", "asked", "chosen"),
    [
        (WEB, {}, "onnx/model.onnx"),
        (WEB, {"precision": "fp32"}, "onnx/model.onnx"),
        (WEB, {"precision": "fp16"}, "onnx/model_fp16.onnx"),
        (WEB, {"precision": "int8"}, "onnx/model_int8.onnx"),
        (WEB, {"precision": "int4"}, "onnx/model_q4.onnx"),
        (WEB, {"device": "cuda:1"}, "onnx/model_fp16.onnx"),
        (WEB, {"variant": "q4f16"}, "onnx/model_q4f16.onnx"),
        (WEB, {"variant": "model_uint8.onnx"}, "onnx/model_uint8.onnx"),
        (WEB, {"variant": "./onnx/", "precision": "int4"}, "onnx/model_q4.onnx"),
        (GENAI, {}, f"{MOBILE}-acc-level-4/phi3.onnx"),
        (GENAI, {"variant": MOBILE}, f"{MOBILE}/phi3.onnx"),
        (GENAI, {"variant": "cuda-fp16"}, "cuda/cuda-fp16/phi3.onnx"),
        (GENAI, {"device": "cuda", "precision": "int4"}, "cuda/cuda-int4-rtn-block-32/phi3.onnx"),
        ({**SPLIT, "decoder_model_merged.onnx": "fp32"}, {}, "decoder_model_merged.onnx"),
        ({"embed_tokens.onnx": "fp32", "text_q4.onnx": "int4"}, {}, "text_q4.onnx"),
        ({"model.onnx": "int4"}, {"precision": "int4"}, "model.onnx"),
        ({"mine.onnx": "fp32", "._mine.onnx": "fp32"}, {}, "mine.onnx"),
    ],
)
def test_choice(tmp_path, graphs, asked, chosen):
    export = find(lay_out(tmp_path, graphs), **asked)
    assert (export.graph, export.start_graph) == (tmp_path / chosen, None)
    assert (export.text_folders[0], export.text_folders[-1]) == (export.graph.parent, tmp_path)


@pytest.mark.parametrize(
    ("graphs", "asked", "message"),
    [
        (WEB, {"precision": "bf16"}, "no bf16 export.*onnx/model.onnx, onnx/model_bnb4.onnx"),
        (WEB, {"variant": "q3"}, "no variant 'q3'.*onnx/model_q4.onnx"),
        (WEB, {"variant": "../model.onnx"}, "no variant"),
        (WEB, {"variant": "q4", "precision": "int8"}, "int4 weights.*not int8"),
        (GENAI, {"precision": "fp16"}, "no fp16 export for cpu.*cuda/cuda-fp16"),
        ({"model.onnx": "int4"}, {"precision": "fp32"}, "int4 weights, not fp32"),
        ({"model_fp16.onnx": "fp32"}, {"precision": "fp16"}, "fp32 weights, not fp16"),
        ({"a.onnx": "fp32", "b.onnx": "fp32"}, {}, "several.*a.onnx, b.onnx"),
        ({**SPLIT, "encoder_model.onnx": "fp32"}, {}, "encoder-decoder.*encoder_model.onnx"),
        ({}, {"variant": "q4"}, "no ONNX files"),
    ],
)
def test_refusal(tmp_path, graphs, asked, message):
    with pytest.raises(ModelError, match=message):
        find(lay_out(tmp_path, graphs), **asked)


@pytest.mark.parametrize("asked", [{"precision": "q4"}, {"variant": ""}, {"variant": 4}])
def test_bad_arguments(tmp_path, asked):
    with pytest.raises(RequestError, match=next(iter(asked))):
        find(tmp_path, **asked)


def test_a_big_embedding_does_not_hide_the_precision(tmp_path):
    model = linear("int4")
    table = {"table": np.ones((999, 64), np.float32)}
    model.graph.MergeFrom(
        model_of([helper.make_node("Gather", ["table", "i"], ["x"])], table).graph
    )
    assert find(write(tmp_path, {"model.onnx": model.SerializeToString()}), "int4")


def test_a_replaced_file_is_judged_again(tmp_path):
    assert find(lay_out(tmp_path, {"model.onnx": "fp16"}), "fp16")
    with pytest.raises(ModelError, match="int8 weights"):
        find(lay_out(tmp_path, {"model.onnx": "int8"}), "fp16")


@pytest.mark.parametrize("given", ["", *SPLIT])
def test_either_file_of_two_finds_the_other(tmp_path, given):
    export = find(lay_out(tmp_path, SPLIT) / given)
    assert [export.start_graph.name, export.graph.name] == list(SPLIT)


@pytest.mark.parametrize("weights", ["model.safetensors", "kvdecode.json"])
def test_a_checkpoint_wins_unless_a_graph_is_named(tmp_path, weights):
    write(lay_out(tmp_path, WEB), {weights: b"{}"})
    assert find(tmp_path, "int4") is None
    named = find(tmp_path / "onnx/model_q4.onnx")
    assert named == find(tmp_path, variant="q4")
    assert named.text_folders == (tmp_path / "onnx", tmp_path)
    with pytest.raises(RequestError, match="one file"):
        find(named.graph, variant="q4")


@pytest.mark.parametrize("beside", [{}, {"model.safetensors": b""}])
def test_an_export_is_never_built(tmp_path, beside):
    write(lay_out(tmp_path, {"model.onnx": "fp32"}), beside)
    with pytest.raises(ModelError, match="needs no build"):
        locate(tmp_path / "model.onnx").checkpoint()


def test_genai_config_names_the_decoder(tmp_path):
    lay_out(tmp_path, {"model.onnx": "fp32", "text.onnx": "fp32"})
    write(tmp_path, {"genai_config.json": b'{"model": {"decoder": {"filename": "text.onnx"}}}'})
    assert find(tmp_path).graph.name == "text.onnx"


@pytest.mark.parametrize(("place", "top_k"), [(".", 7), ("cpu", 5), ("elsewhere", 7)])
def test_defaults_come_from_the_nearest_folder(tmp_path, place, top_k):
    genai = {"model": {"bos_token_id": 1, "eos_token_id": [2, 3]}, "search": {"top_k": 7}}
    generation = {"eos_token_id": 3, "top_k": 5}
    files = {"cpu/genai_config.json": genai, f"{place}/generation_config.json": generation}
    files["config.json"] = {"eos_token_id": 4}
    write(tmp_path, {name: json.dumps(value).encode() for name, value in files.items()})
    config = read_generation_config([tmp_path / "cpu", tmp_path], None)
    assert (config.bos_id, config.eos_ids, config.sampling) == (1, {2, 3, 4}, {"top_k": top_k})
