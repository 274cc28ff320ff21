import threading
from http.server import ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from mock_hub import FILES, FIRST, Handler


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
