"""Hub repositories, against a small hub on loopback and against the real one."""

import json
import os
import subprocess
import sys

import pytest
from huggingface_hub import constants, hf_hub_download
from mock_hub import FILES, FIRST, REPO, SECOND, TEXT

from kvdecode.errors import ModelError
from kvdecode.files import locate, read_json


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_checkpoint_fetches_only_what_it_needs(server, capfd):
    assert locate(REPO).files() == sorted(FILES)
    assert contents(locate(REPO).checkpoint()) == {**TEXT, "model.safetensors": b"weights"}
    assert capfd.readouterr().out == ""


def test_sharded_checkpoint_skips_a_consolidated_copy(server):
    index = {"weight_map": {"x": "a.safetensors", "y": "b.safetensors", "z": "a.safetensors"}}
    wanted = {**TEXT, "a.safetensors": b"a", "b.safetensors": b"b"}
    wanted["model.safetensors.index.json"] = json.dumps(index).encode()
    server.commits[FIRST] = {**wanted, "consolidated.safetensors": b"ab"}
    assert contents(locate(REPO).checkpoint()) == wanted


@pytest.mark.parametrize("first_call", ["files", "text_folder"])
def test_one_source_keeps_to_one_commit(server, first_call):
    source = locate(REPO)
    getattr(source, first_call)()
    server.commits[SECOND], server.main = {**FILES, "config.json": b'{"version": 2}'}, SECOND
    assert read_json(source.checkpoint() / "config.json") == {"version": 1}
    assert read_json(locate(REPO).checkpoint() / "config.json") == {"version": 2}


def test_a_cache_half_filled_by_another_client_is_completed(server):
    hf_hub_download(REPO, "config.json", endpoint=server.url)
    assert contents(locate(REPO).text_folder()) == TEXT


def test_cached_checkpoint_works_without_the_hub(disconnect):
    folder = locate(REPO).checkpoint()
    disconnect()
    assert locate(REPO).checkpoint() == folder
    assert locate(REPO).files() == sorted([*TEXT, "model.safetensors"])


def test_nothing_cached_and_no_hub(disconnect):
    with pytest.raises(ModelError, match=disconnect()):
        locate(REPO).checkpoint()


@pytest.mark.parametrize("missing", ["safetensors", "tokenizer.json"])
def test_partly_cached_and_no_hub(disconnect, missing):
    locate(REPO).fetch(name for name in FILES if missing not in name)
    with pytest.raises(ModelError, match=f"cache has no {missing}.*{disconnect()}"):
        locate(REPO).checkpoint()


def test_missing_repository_revision_and_file(server):
    with pytest.raises(ModelError, match="spelling"):
        locate("org/other").checkpoint()
    with pytest.raises(ModelError, match="no revision 'v9'"):
        locate(REPO, "v9").checkpoint()
    with pytest.raises(ModelError, match=r"has no absent\.json"):
        locate(REPO).fetch(["absent.json"])


@pytest.mark.parametrize(
    "gate", [(401, {"X-Error-Code": "GatedRepo"}), (403, {"X-Error-Code": "GatedRepo"}), (403, {})]
)
def test_gated_model_needs_the_token(server, monkeypatch, gate):
    server.gate = gate
    with pytest.raises(ModelError, match=f"{gate[0]}.*accept its licence.*HF_TOKEN"):
        locate(REPO).checkpoint()
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    assert "model.safetensors" in contents(locate(REPO).checkpoint())


def test_unwritable_hub_cache(server, tmp_path):
    (tmp_path / "HF_HUB_CACHE").touch()
    with pytest.raises(ModelError, match="set HF_HUB_CACHE"):
        locate(REPO).checkpoint()


def test_no_room_to_download(server):
    server.commits[FIRST]["model.safetensors"] = bytes(200_000)
    code = (
        "import resource, kvdecode.files as hub;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000));"
        f"hub.locate({REPO!r}).checkpoint()"
    )
    run = subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True)
    assert "ModelError" in run.stderr.splitlines()[-1]
    assert "Free some space" in run.stderr.splitlines()[-1]
    assert contents(locate(REPO).checkpoint())["model.safetensors"] == bytes(200_000)


@pytest.mark.parametrize(("chosen", "off"), [(None, True), ("0", False)])
def test_telemetry_is_off_unless_chosen(monkeypatch, server, chosen, off):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", chosen or "")
    if chosen is None:
        del os.environ["HF_HUB_DISABLE_TELEMETRY"]
    locate(REPO)
    assert constants.HF_HUB_DISABLE_TELEMETRY is off


@pytest.mark.hub
def test_real_hub():
    source = locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    folder = source.checkpoint()
    assert read_json(folder / "config.json")["model_type"] == "llama"
    assert (folder / "model.safetensors").stat().st_size > 250_000_000
    assert locate(source.name).text_folder() == folder
