"""Exports on the hub: one variant is fetched, and only once."""

import subprocess
import sys

import pytest
from mock_hub import FIRST, REPO
from onnx_files import linear, split

from kvdecode import ModelError
from kvdecode.exports.files.choice import find_export
from kvdecode.exports.files.onnx_file import read_graph
from kvdecode.files import locate


@pytest.fixture(autouse=True)
def _variants(server, tmp_path, monkeypatch):
    monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / "cache"))
    files = {"config.json": b"{}", "tokenizer.json": b"{}", "README.md": b"", "x/config.json": b""}
    for name, precision in [("model", "fp32"), ("model_q4", "int4"), ("model_int8", "int8")]:
        graph, data = split(linear(precision), f"{name}.weights")
        files |= {f"onnx/{name}.onnx": graph, f"onnx/{name}.weights": data}
    server.commits[FIRST] = files | {"onnx/genai_config.json": b"{}"}


def find(precision="auto", variant=None):
    return find_export(locate(REPO), precision, "auto", variant)


def downloaded(tmp_path):
    paths = tmp_path.glob("HF_HUB_CACHE/*/snapshots/**/*")
    return sorted(path.name for path in paths if path.is_file())


@pytest.mark.parametrize("asked", [{"precision": "int4"}, {"variant": "q4"}])
def test_only_the_chosen_variant_is_fetched(tmp_path, asked):
    export = find(**asked)
    text = ["config.json", "genai_config.json", "tokenizer.json"]
    assert downloaded(tmp_path) == sorted([*text, "model_q4.onnx", "model_q4.weights"])
    assert (export.text_folders[1] / "tokenizer.json").exists()
    model, folder = read_graph(export.graph)
    data = folder / model.graph.initializer[0].external_data[0].value
    assert not data.is_symlink()
    assert data.read_bytes() == linear("int4").graph.initializer[0].raw_data


@pytest.mark.parametrize("asked", [{"precision": "fp16"}, {"precision": "int8", "variant": "q4"}])
def test_another_precision_is_refused_before_any_download(tmp_path, asked):
    with pytest.raises(ModelError, match=f"no {asked['precision']} export.*onnx/model_q4.onnx"):
        find(**asked)
    assert downloaded(tmp_path) == []


def test_data_that_the_repository_lacks(server):
    del server.commits[FIRST]["onnx/model.weights"]
    with pytest.raises(ModelError, match=r"has no onnx/model\.weights"):
        find()


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_second_choice_reads_no_graph(server, checkpoint):
    if checkpoint:
        server.commits[FIRST]["model.safetensors"] = b""
    first = find("int4")
    assert (first is None) == checkpoint
    code = (
        "import sys; from kvdecode import files;"
        "from kvdecode.exports.files.choice import find_export;"
        f"print(find_export(files.locate({REPO!r}), 'int4', 'auto', None));"
        "print({'onnx'} & set(sys.modules))"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert run.stdout.splitlines() == [str(first), "set()"]


def test_deleted_files_are_fetched_again():
    data = find().graph.with_suffix(".weights")
    data.resolve().unlink()
    find()
    assert data.exists()


def test_without_the_hub_only_the_cache_is_searched(disconnect):
    cached = find("int4")
    reason = disconnect()
    assert find(variant="q4") == cached
    with pytest.raises(ModelError, match=f"no int8 export.*Only the hub cache.*{reason}"):
        find("int8")


def test_a_choice_from_the_cache_alone_is_not_remembered(server):
    find("int4")
    server.down = True
    assert find().graph.name == "model_q4.onnx"
    server.down = False
    assert find().graph.name == "model.onnx"


def test_an_unwritable_cache_only_forgets(tmp_path):
    (tmp_path / "cache").touch()
    assert find("int4").graph.exists()


def test_a_separate_embedding_is_fetched_with_its_data(server, tmp_path):
    decoder = linear()
    decoder.graph.input[0].name = "inputs_embeds"
    files = {"onnx/decoder_model_merged.onnx": decoder.SerializeToString()}
    for name in ("embed_tokens", "embed_tokens_q4", "vision_encoder"):
        graph, data = split(linear(), f"{name}.weights")
        files |= {f"onnx/{name}.onnx": graph, f"onnx/{name}.weights": data}
    server.commits[FIRST] = files
    assert find().embedding.is_file()
    wanted = ["decoder_model_merged.onnx", "embed_tokens.onnx", "embed_tokens.weights"]
    assert downloaded(tmp_path) == wanted
