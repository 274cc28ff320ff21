"""Hub repositories, against a small hub on loopback and against the real one."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from kvdecode.errors import ModelError
from kvdecode.hub import TEXT_FILES, locate, read_json

REPO, FIRST, SECOND = "org/model", "a" * 40, "b" * 40
TEXT = {"config.json": b'{"version": 1}', "tokenizer.json": b"{}"}
FILES = {**TEXT, "model.safetensors": b"weights", "onnx/model.onnx": b"1", "model.bin": b"2"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.headers)
        if hub.down:
            return None
        listing = self.path.startswith(f"/api/models/{REPO}/revision/")
        if not listing and not self.path.startswith(f"/{REPO}/resolve/"):
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        rest = self.path.partition("/revision/" if listing else "/resolve/")[2]
        revision, _, name = rest.partition("?")[0].partition("/")
        commit = hub.main if revision == "main" else revision
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if listing:
            info = {"id": REPO, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            return self.answer(200, {}, json.dumps(info).encode())
        if hub.gate and self.headers["Authorization"] != "Bearer hf_test":
            return self.answer(*hub.gate)
        etag = hashlib.sha256(files[name]).hexdigest()
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": etag}, files[name])

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.commits, hub.main = {FIRST: dict(FILES)}, FIRST
        hub.requests, hub.gate, hub.down = [], None, False
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        for name in ["HF_TOKEN", "HF_HUB_OFFLINE"]:
            monkeypatch.delenv(name, raising=False)
        for name in ["HF_HUB_CACHE", "HF_TOKEN_PATH"]:
            monkeypatch.setenv(name, str(tmp_path / name))
            monkeypatch.setattr(constants, name, str(tmp_path / name))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture(params=["HF_HUB_OFFLINE is set", "cannot be reached"])
def disconnect(request, server, monkeypatch):
    """A function that cuts the hub off in one of two ways, and returns the words for it."""

    def cut():
        server.down = True
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", "OFFLINE" in request.param)
        return request.param

    return cut


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_keys_need_no_network_and_tell_sources_apart(server, monkeypatch):
    keys = {locate(REPO).key(), locate(REPO, "main").key(), locate(REPO, "v2").key()}
    monkeypatch.delenv("HF_ENDPOINT")
    assert len(keys | {locate(REPO).key()}) == 3
    assert not server.requests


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
    locate(REPO).text_folder()
    source = locate(REPO)
    getattr(source, first_call)()
    server.commits[SECOND], server.main = {**FILES, "config.json": b'{"version": 2}'}, SECOND
    assert read_json(source.checkpoint() / "config.json") == {"version": 1}
    assert read_json(locate(REPO).checkpoint() / "config.json") == {"version": 2}


@pytest.mark.parametrize("revision", [None, FIRST])
def test_cached_text_needs_no_request(server, revision):
    folder = locate(REPO, revision).text_folder()
    assert contents(folder) == TEXT
    server.requests.clear()
    assert locate(REPO, revision).text_folder() == folder
    assert not server.requests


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
        "import resource, kvdecode.hub as hub;"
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
    snapshot = f"{constants.HF_HUB_CACHE}/models--org--model/snapshots/{FIRST}"
    Path(snapshot).mkdir(parents=True)
    for name in TEXT_FILES:
        Path(snapshot, name).touch()
    locate(REPO, FIRST).text_folder()
    assert constants.HF_HUB_DISABLE_TELEMETRY is off


@pytest.mark.hub
def test_real_hub():
    source = locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    folder = source.checkpoint()
    assert read_json(folder / "config.json")["model_type"] == "llama"
    assert (folder / "model.safetensors").stat().st_size > 250_000_000
    assert locate(source.name).text_folder() == folder
