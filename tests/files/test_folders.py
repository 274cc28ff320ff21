"""Reading small files, and models in local folders."""

import json
import os
import subprocess
import sys

import pytest
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from hypothesis import given, settings
from hypothesis import strategies as st

from kvdecode.errors import ModelError
from kvdecode.files import locate, read_json, read_text, refuse_lfs_pointer

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_unicode_encoding(tmp_path, encoding, mark):
    path = tmp_path / "config.json"
    path.write_bytes((mark + '{"é":\r\n"😀"}').encode(encoding))
    assert read_text(path) == '{"é":\n"😀"}'
    assert read_json(path) == {"é": "😀"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "is missing"),
        (POINTER, "git lfs pull"),
        (b'{\n"a": 1,\n"b" 2}', "line 3"),
        (b"", "line 1"),
        (b"[1]", "JSON object"),
        (b'{"a": "\xe9"}', "not valid UTF-8"),
        pytest.param(b"[" * 1_000_000, "JSON", id="deep"),
        pytest.param(b"1" * 10_000, "JSON", id="long"),
    ],
)
def test_bad_json_names_the_file_and_the_cause(tmp_path, content, cause):
    path = tmp_path / "config.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ModelError, match=cause) as caught:
        read_json(path)
    assert str(path) in str(caught.value)


def test_a_folder_is_not_a_readable_file(tmp_path):
    with pytest.raises(ModelError, match="cannot be read"):
        refuse_lfs_pointer(tmp_path)


def test_folder_lists_and_serves_its_files(tmp_path):
    for name in ["model.safetensors", "onnx/model.onnx", ".git/HEAD"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    source = locate(tmp_path)
    assert source.files() == ["model.safetensors", "onnx/model.onnx"]
    assert source.folder == source.checkpoint() == source.text_folder() == tmp_path


def test_a_folders_version_follows_only_the_content_of_the_files_that_matter(tmp_path, monkeypatch):
    weights = tmp_path / "model.safetensors"
    weights.write_text("a")
    origins = [locate(tmp_path).origin()]
    for name in ("README.md", "optimizer.safetensors"):
        (tmp_path / name).write_text("notes")
    os.utime(weights, ns=(1, 1))
    monkeypatch.chdir(tmp_path)
    assert locate(".").origin() == origins[0]
    weights.write_text("b")
    os.utime(weights, ns=(1, 1))
    origins.append(locate(".").origin())
    for name in ("chat_template.jinja", "vocab.json"):
        (tmp_path / name).write_text("")
        origins.append(locate(".").origin())
    assert len(set(origins)) == 4


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "no model.safetensors"),
        ({"pytorch_model.bin": b""}, "pickled.*save_pretrained"),
        ({"sub/model.safetensors": b""}, "top level"),
        ({"model.safetensors": POINTER}, "git lfs pull"),
        ({INDEX: b"{}"}, "weight_map"),
        ({INDEX: b'{"weight_map": {"w": "a.safetensors"}}'}, "a.safetensors is missing"),
    ],
)
def test_unusable_checkpoints(tmp_path, files, cause):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        locate(tmp_path).checkpoint()


@pytest.mark.parametrize("shard", ["../a.safetensors", "{}/a.safetensors", "a.bin", ["a"]])
def test_shards_stay_in_the_folder(tmp_path, shard):
    (tmp_path / "a.safetensors").write_text("x")
    (tmp_path / "model").mkdir()
    name = shard.format(tmp_path) if isinstance(shard, str) else shard
    (tmp_path / "model" / INDEX).write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(ModelError, match="own folder"):
        locate(tmp_path / "model").checkpoint()


@pytest.mark.parametrize(
    ("model", "revision", "cause"),
    [
        ("", None, "does not name"),
        (None, None, "does not name"),
        ("./absent", None, "does not exist"),
        ("a/b/c", None, "does not exist"),
        ("model.onnx", None, "does not exist"),
        ("two words", None, "valid hub id"),
        ("a\0b", None, "valid hub id"),
        ("https://example.org/a/b", None, "valid hub id"),
        ("file", None, "is a file"),
        (".", "main", "no revision"),
        ("a/b", "../../x", "valid revision"),
        ("a/b", "", "valid revision"),
    ],
)
def test_bad_names(tmp_path, monkeypatch, model, revision, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(ModelError, match=cause):
        locate(model, revision)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.text("qZ9_-./ é", max_size=7))
def test_hub_ids_are_those_of_the_hub_client(name):
    try:
        accepted = locate(name).folder is None
    except ModelError:
        accepted = False
    try:
        validate_repo_id(name)
    except HFValidationError:
        assert not accepted
    else:
        assert accepted


def test_locating_a_folder_imports_nothing_heavy():
    code = (
        "import sys, kvdecode.files as hub; hub.locate('.').origin();"
        "assert not {'huggingface_hub', 'filelock'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
