"""What requests may hold, alone and together, and that they let go of it."""

import gc
import http.client
import json
import socket
import tracemalloc
import weakref
from contextlib import ExitStack, closing, contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st
from servers import CHAT, COMPLETIONS, Gate, answer, events, strict_json, threaded, until, user

from kvdecode import LLM
from kvdecode.engine.generation import Generation
from kvdecode.server import create_app, exchange, json_output
from kvdecode.server.limits import request_size
from kvdecode.server.limits.memory import Memory
from kvdecode.server.limits.thread_pool import FairThreadPool

MIB = 2**20
SHORT = {"prompt": "a", "max_tokens": 2}
SCORED = {"prompt": "a" * 1000, "max_tokens": 0, "echo": True, "logprobs": 20}
"""It takes 2 MiB, and its answer is half a megabyte."""
RAMBLING = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "logprobs": 20, "stream": True}


@pytest.fixture(scope="module")
def llm(chatter):
    with LLM(chatter, max_batch=8, threads=1) as llm:
        yield llm


@pytest.fixture
def serving(llm, monkeypatch):
    monkeypatch.setattr(exchange, "REVIEW", 0.01)

    @contextmanager
    def serving(**options):
        app = create_app(llm, **options)
        with threaded(app) as server:
            server.memory = made[-1]
            yield server
            until(lambda: server.memory.held == 0)

    made, start = [], Memory.__init__
    monkeypatch.setattr(Memory, "__init__", lambda it, *given: made.append(it) or start(it, *given))
    return serving


@pytest.fixture
def tasks(monkeypatch):
    """Those that are alive. The collector is off, because it may not come for gigabytes."""
    alive, start = weakref.WeakSet(), Generation.__init__
    monkeypatch.setattr(
        Generation,
        "__init__",
        lambda it, *given, **more: alive.add(it) or start(it, *given, **more),
    )
    gc.disable()
    yield alive
    gc.enable()


def stall(server, body):
    """A client that reads nothing, once its answer is ready."""
    before = server.metrics().get("sequences_total/length", 0)
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    connection.sock.connect(("127.0.0.1", server.port))
    connection.request("POST", COMPLETIONS, json.dumps(body))
    until(lambda: server.metrics().get("sequences_total/length", 0) > before)
    return connection


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {"messages": user("hi"), "logprobs": True, "top_logprobs": 20}, "max_tokens"),
        (COMPLETIONS, RAMBLING | {"max_tokens": 2000}, "max_tokens"),
        (COMPLETIONS, RAMBLING | {"max_tokens": None, "n": 1, "prompt": ["a"] * 128}, "max_tokens"),
        (COMPLETIONS, SCORED | {"prompt": "a" * 2048}, "prompt"),
    ],
)
def test_a_request_that_could_take_too_much_is_refused_before_any_step(server, path, body, param):
    steps = server.metrics()["steps_total"]
    error = server.refusal(400, path, {"n": 128} | body)
    assert (error["code"], error["param"]) == ("request_too_large", param)
    assert server.metrics()["steps_total"] == steps


def test_the_refusal_names_the_most_that_fits(serving):
    with serving(max_memory=MIB) as server:
        message = server.refusal(400, COMPLETIONS, RAMBLING)["message"]
        most = int(message.split("max_tokens to ")[1].split()[0])
        server.refusal(400, COMPLETIONS, RAMBLING | {"max_tokens": most + 1})
        server.json(COMPLETIONS, RAMBLING | {"max_tokens": most, "stream": False})


def test_without_max_tokens_a_request_ends_where_its_memory_does(serving, monkeypatch):
    monkeypatch.setattr(request_size, "_AMPLE", 100)
    body = {"messages": user("hi"), "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    with serving(max_memory=MIB) as server:
        choices = server.json(CHAT, body | {"n": 2})["choices"]
        server.refusal(400, CHAT, body | {"n": 2, "min_tokens": 200})
    for choice in choices:
        assert choice["finish_reason"] == "length"
        assert 100 <= len(choice["logprobs"]["content"]) < 200


@pytest.mark.parametrize(
    "body",
    [
        SCORED | {"n": 4},
        SCORED | {"n": 8, "logprobs": 1},
        RAMBLING | {"n": 4, "max_tokens": 500},
        RAMBLING | {"n": 8, "max_tokens": 500, "logprobs": 0},
    ],
)
def test_a_stalled_request_takes_no_more_than_is_counted(llm, serving, body):
    with serving() as server:
        answer(server.begin(COMPLETIONS, body | {"n": 1}))
        tracemalloc.start()
        try:
            with closing(stall(server, body)):
                until(lambda: not llm.stats().running)
                taken = tracemalloc.get_traced_memory()[0]
                until(lambda: server.memory.held > taken - MIB / 2)  # less the buffers of a write
                assert server.memory.held < 3 * taken
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("body", [SCORED, RAMBLING], ids=["whole", "stream"])
def test_stalled_readers_give_way_and_are_freed(serving, tasks, body):
    with serving(max_memory=6 * MIB) as server, ExitStack() as stack:
        stalled = [stack.enter_context(closing(stall(server, body))) for _ in range(5)]
        until(lambda: len(tasks) == 2)
        server.json(COMPLETIONS, SHORT)
        assert server.metrics()["refused_requests_total"] == 3
        if body.get("stream"):
            *chunks, last = events(answer(stalled[0]).text)
            assert (bool(chunks), last["error"]["code"]) == (True, "memory_full")
        else:
            with pytest.raises(http.client.IncompleteRead):
                answer(stalled[0])
        assert answer(stalled[-1]).text.count("bytes:") > 1000
    until(lambda: not tasks)


def test_a_request_that_outgrows_what_is_left_is_told(llm, serving, monkeypatch):
    gate, body = Gate(llm._loop.runner.step), RAMBLING | {"stream": False}
    monkeypatch.setattr(llm._loop.runner, "step", gate)
    with serving(max_memory=5 * MIB) as server:
        growing = [server.begin(COMPLETIONS, body) for _ in range(3)]
        until(lambda: llm.stats().running + llm.stats().waiting == 3)
        gate.allow(900)
        until(lambda: server.metrics()["refused_requests_total"])
        gate.open()
        assert sorted(answer(connection).status for connection in growing) == [200, 200, 429]


def test_a_reader_that_never_reads_is_dropped(serving, tasks, monkeypatch):
    monkeypatch.setattr(exchange, "READER_PATIENCE", 0.05)
    with serving() as server, closing(stall(server, SCORED)):
        until(lambda: not tasks and not server.memory.held)


def test_stalled_senders_give_way(serving):
    with serving(max_memory=4 * MIB) as server, ExitStack() as stack:
        stalled = [
            stack.enter_context(closing(server.begin(CHAT, b" " * 2**18, {"Content-Length": MIB})))
            for _ in range(10)
        ]
        until(lambda: server.metrics()["refused_requests_total"] == 7)
        server.json(COMPLETIONS, SHORT)
        for connection in stalled:
            connection.send(b" " * 2**18)
        until(lambda: server.metrics()["refused_requests_total"] == 9)
        assert server.memory.held <= 4 * MIB


def test_a_request_that_is_alone_may_have_a_body_of_any_size(serving):
    with serving(max_memory=MIB) as server:
        server.json("/detokenize", b'{"tokens": []}'.ljust(2 * MIB))


@pytest.mark.parametrize(
    "body",
    [
        SHORT | {"n": 128, "max_tokens": 2000, "logprobs": 20},
        {"prompt": ["a", "a" * 3000]},
        {"prompt": "a", "choices": ["b"], "bad_words": "b", "stream": True},
    ],
)
def test_a_request_that_fails_is_freed(serving, tasks, body):
    with serving() as server:
        assert "invalid_request_error" in server.call(COMPLETIONS, body).text
        until(lambda: not tasks)


def test_the_body_of_a_client_that_left_does_not_wait_for_a_thread(llm, serving, monkeypatch):
    queued, run = weakref.WeakSet(), FairThreadPool.run
    monkeypatch.setattr(FairThreadPool, "run", lambda *given: queued.add(given[-1]) or run(*given))
    with serving() as server:
        monkeypatch.setattr(llm._prompts, "encode", gate := Gate(lambda *_, **__: [5]))
        held = [server.begin(COMPLETIONS, {"prompt": "a" * 300_000}) for _ in range(4)]
        until(lambda: len(queued) == 4)
        for connection in held:
            connection.close()
        until(lambda: len(queued) == 1)
        gate.open()


def test_a_long_answer_is_whole(server, alone):
    expected = alone.generate("a" * 1000, max_tokens=0, prompt_logprobs=20).prompt_logprobs
    whole = server.call(COMPLETIONS, SCORED | {"n": 2})
    streamed = events(server.call(COMPLETIONS, SCORED | {"stream": True}).text)
    for choice in strict_json(whole.text)["choices"] + streamed[0]["choices"]:
        assert choice["logprobs"]["token_logprobs"][1:] == [entry.logprob for entry in expected]
    assert server.call(COMPLETIONS, SHORT).getheader("Content-Length")


@given(st.lists(st.none() | st.text(), max_size=100), st.text(max_size=3), st.integers(0, 20_000))
def test_pieces_add_up_to_the_json(items, text, repeats):
    value = {"text": text * repeats, "empty": {}}
    written = "".join(json_output.pieces(value | {"inner": {text: iter(items)}}))
    assert json.loads(written) == value | {"inner": {text: items}}
