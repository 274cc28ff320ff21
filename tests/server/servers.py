"""The server as users run it, and one in this process whose every step a test can hold back."""

import http.client
import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import anthropic
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
COMMAND = [sys.executable, "-m", "kvdecode", "serve"]
PATIENCE = 120
"""Seconds after which a test gives up. Nothing is timed."""


def user(content):
    return [{"role": "user", "content": content}]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def events(text):
    """The values of a whole event stream."""
    *found, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [strict_json(event.removeprefix("data: ")) for event in found]


def named_events(text):
    """The same, where each event has its type as a name."""
    *found, rest = text.split("\n\n")
    pairs = [re.fullmatch(r"event: (.*)\ndata: (.*)", event).groups() for event in found]
    values = [strict_json(data) for _, data in pairs]
    assert (rest, [name for name, _ in pairs]) == ("", [value["type"] for value in values])
    return values


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"JSON cannot hold {constant}")

    return json.loads(text, parse_constant=refuse)


class Server:
    def __init__(self, port, prefix=""):
        self.port = port
        self.prefix = prefix
        self.url = f"http://127.0.0.1:{port}{prefix}"

    def client(self, api_key="none"):
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=PATIENCE
        )

    def anthropic(self, api_key="none"):
        return anthropic.Anthropic(
            base_url=self.url, api_key=api_key, max_retries=0, timeout=PATIENCE
        )

    def begin(self, path, body=None, headers=(), method=None):
        """Send a request, and read nothing."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        raw = json.dumps(body) if isinstance(body, dict) else body
        method = method or ("GET" if body is None else "POST")
        connection.request(method, self.prefix + path, raw, dict(headers))
        return connection

    def call(self, *request, **options):
        return answer(self.begin(*request, **options))

    def json(self, path, body=None):
        response = self.call(path, body)
        assert response.status == 200, response.text
        return strict_json(response.text)

    def refusal(self, status, *request, **options):
        """The error of a request that must fail."""
        response = self.call(*request, **options)
        assert response.status == status, response.text
        (error,) = strict_json(response.text).values()
        assert list(error) == ["message", "type", "param", "code"]
        return error

    def metrics(self):
        families = text_string_to_metric_families(self.call("/metrics").text)
        return {
            "/".join([sample.name.removeprefix("kvdecode_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }


def answer(connection):
    with closing(connection):
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


@contextmanager
def process(model, log, *options, env=None):
    """`kvdecode serve`, with both of its outputs in the file `log`."""
    command = [*COMMAND, model, "--port", 0, "--threads", 1, *options]
    with log.open("w") as output:
        child = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=env)

    def announced():
        assert child.poll() is None, log.read_text()
        return re.search(r"Serving on http://127\.0\.0\.1:(\d+)\n", log.read_text())

    try:
        server = Server(int(until(announced)[1]))
        server.process, server.log = child, log
        yield server
    finally:
        child.kill()
        child.wait()


@contextmanager
def threaded(app, prefix="", **options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # Its connections inherit this, so that a client that does not read soon fills it.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            app, lifespan="off", log_config=None, timeout_graceful_shutdown=1, **options
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Server(listener.getsockname()[1], prefix)
        finally:
            server.should_exit = True
            thread.join()


class Gate:
    """Stands in for a function, whose calls then wait for leave."""

    def __init__(self, function):
        self.arrived = 0
        self._function = function
        self._leave = threading.Semaphore(0)

    def __call__(self, *arguments, **options):
        self.arrived += 1
        assert self._leave.acquire(timeout=PATIENCE)
        return self._function(*arguments, **options)

    def allow(self, calls):
        self._leave.release(calls)

    def open(self):
        self.allow(100_000)
