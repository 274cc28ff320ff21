"""Senders that trickle, and crowds of connections."""

import http.client
import json
import select
import socket
from contextlib import ExitStack, closing

import pytest
from servers import COMPLETIONS, PATIENCE, answer, process, threaded, until

from kvdecode.server import create_app, exchange
from kvdecode.server.connections import Connection

SHORT = {"prompt": "a", "max_tokens": 2}
HEAD = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture
def server(alone, monkeypatch):
    monkeypatch.setattr(exchange, "REVIEW", 0.01)
    with threaded(create_app(alone), http=Connection, timeout_keep_alive=1000) as server:
        yield server


def connect(server, data=b""):
    link = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    link.sendall(data)
    return link


def has_news(link, seconds=0):
    return bool(select.select([link], [], [], seconds)[0])


def refusal(link):
    with closing(http.client.HTTPResponse(link)) as response:
        response.begin()
        return response.status, json.loads(response.read())["error"]["code"]


@pytest.mark.parametrize("used", [False, True], ids=["new", "kept"])
@pytest.mark.parametrize("start", [b"X: ", b"Content-Length: 99999\r\n\r\n"], ids=["head", "body"])
def test_a_sender_that_trickles_is_told(server, monkeypatch, start, used):
    with closing(server.begin("/health")) as connection:
        connection.getresponse().read()
        monkeypatch.setattr(exchange, "SENDER_PATIENCE", 0.2)
        with connection.sock if used else connect(server) as link:
            link.sendall(HEAD + start)
            until(lambda: has_news(link, 0.05) or link.sendall(b" "))
            assert refusal(link) == (408, "request_timeout")


def test_a_connection_that_says_nothing_or_trickles_a_refused_body_is_closed(server, monkeypatch):
    with connect(server, HEAD + b"Content-Length: 99999999\r\n\r\n") as refused:
        assert refusal(refused) == (413, "request_too_large")
        monkeypatch.setattr(exchange, "SENDER_PATIENCE", 0.05)
        refused.sendall(b" ")
        assert refused.recv(1) == b""
    with connect(server) as silent:
        assert refusal(silent) == (408, "request_timeout")


def test_a_steady_sender_may_take_any_time(server, monkeypatch):
    """The app's clock runs only when the test moves it."""

    class Clock:
        now = 1.0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(exchange, "time", clock := Clock())
    waits, end_wait = [], exchange.Client._end_wait
    monkeypatch.setattr(
        exchange.Client, "_end_wait", lambda *given: waits.append(end_wait(*given)) or waits[-1]
    )
    body = json.dumps(SHORT).encode().ljust(11_000)
    connection = server.begin(COMPLETIONS, body[:1000], {"Content-Length": len(body)})
    until(lambda: waits)
    for start in range(1000, len(body), 1000):
        server.json("/health")
        clock.now += 10
        connection.send(body[start : start + 1000])
        until(lambda: sum(waits) == clock.now - 1)
    assert answer(connection).status == 200


@pytest.mark.parametrize("data", [b"", HEAD, HEAD + b"Content-Length: 9\r\n\r\n"])
def test_a_crowd_of_silent_connections_makes_room(server, monkeypatch, data):
    monkeypatch.setattr(Connection, "limit", 8)
    with ExitStack() as stack:
        crowd = []
        for _ in range(20):
            crowd.append(stack.enter_context(connect(server, data)))
            server.json("/health")
        server.json(COMPLETIONS, SHORT)
        assert sum(not has_news(link) for link in crowd) <= 8
        assert refusal(crowd[0]) == (503, "too_many_connections")


def test_idle_connections_do_not_push_out_a_slow_sender(server, monkeypatch):
    monkeypatch.setattr(Connection, "limit", 8)
    slow = server.begin(COMPLETIONS, b'{"prompt"', {"Content-Length": 14})
    server.json("/health")
    with ExitStack() as stack:
        crowd = [stack.enter_context(connect(server)) for _ in range(20)]
        until(lambda: has_news(crowd[0]))
        slow.send(b':"a"}')
        assert answer(slow).status == 200


def test_the_command_limits_connections_and_memory(chatter, tmp_path):
    resource = pytest.importorskip("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        server = stack.enter_context(process(chatter, tmp_path / "log", "--max-memory", 2**20))
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, hard))
        crowd = [stack.enter_context(connect(server)) for _ in range(1100)]
        assert refusal(crowd[0]) == (503, "too_many_connections")
        server.json(COMPLETIONS, SHORT)
        assert server.refusal(400, COMPLETIONS, SHORT | {"n": 128})["code"] == "request_too_large"
    assert "ERROR" not in server.log.read_text()
