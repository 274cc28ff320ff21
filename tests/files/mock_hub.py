"""A small hub, to serve on loopback."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler

REPO, FIRST, SECOND = "org/model", "a" * 40, "b" * 40
TEXT = {"config.json": b'{"version": 1}', "tokenizer.json": b"{}"}
FILES = {**TEXT, "model.safetensors": b"weights", "onnx/model.onnx": b"1", "model.bin": b"2"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.headers)
        if hub.down:
            return None
        if hub.faults and hub.faults[0][0] in self.path:
            return self.answer(hub.faults.pop(0)[1], {})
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
