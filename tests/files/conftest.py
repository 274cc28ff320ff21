import threading
import warnings
from http.server import ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from mock_hub import FILES, FIRST, Handler


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.commits, hub.main = {FIRST: dict(FILES)}, FIRST
        hub.requests, hub.faults, hub.gate, hub.down = [], [], None, False
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("kvdecode.files.hub._PATIENT", (15, 0.2))
        monkeypatch.setattr("kvdecode.files.hub._HASTY", (15, 0.2))
        monkeypatch.setattr("kvdecode.files.hub_errors.FIRST_PAUSE", 0.001)
        for name in ["HF_TOKEN", "HF_HUB_OFFLINE"]:
            monkeypatch.delenv(name, raising=False)
        for name in ["HF_HUB_CACHE", "HF_TOKEN_PATH"]:
            monkeypatch.setenv(name, str(tmp_path / name))
            monkeypatch.setattr(constants, name, str(tmp_path / name))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        warnings.filterwarnings("ignore", "Using org/model as cached")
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
