"""No client is another's problem. The model is in this process, so its steps can be held."""

import json
import socket
from contextlib import closing

import pytest
from fastapi import FastAPI
from servers import CHAT, COMPLETIONS, Gate, answer, events, threaded, until, user

from kvdecode import LLM, AsyncLLM, RequestError
from kvdecode.engine.async_driver import AsyncDriver
from kvdecode.server import create_app
from kvdecode.server.limits.thread_pool import FairThreadPool
from kvdecode.server.sending import Pace
from kvdecode.text import Tokenizer
from kvdecode.text.grammar.compiler import Compiler
from kvdecode.text.tokenizer_json import TokenizerJson

LONG = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}
SHORT = LONG | {"max_tokens": 5}


@pytest.fixture
def llm(chatter):
    with LLM(chatter, max_batch=2, threads=1) as llm:
        yield llm


@pytest.fixture
def server(llm):
    """Mounted in another application, where no lifespan runs."""
    outer = FastAPI()
    outer.mount("/llm", create_app(llm, max_queue=1))
    with threaded(outer, "/llm") as server:
        yield server


@pytest.fixture
def steps(llm, server):
    llm._loop.runner.step = gate = Gate(llm._loop.runner.step)
    yield gate
    gate.open()


def sequences(llm):
    stats = llm.stats()
    return stats.running + stats.waiting


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ahead", [0, 2], ids=["running", "queued"])
def test_a_client_that_leaves_is_gone_after_one_step(llm, server, steps, stream, ahead):
    others = [server.begin(COMPLETIONS, SHORT) for _ in range(ahead)]
    until(lambda: sequences(llm) == ahead)
    leaving = server.begin(COMPLETIONS, LONG | {"stream": stream})
    until(lambda: sequences(llm) == ahead + 1)
    steps.allow(2)
    until(lambda: steps.arrived == 3)
    leaving.close()
    until(lambda: llm._loop._notes)
    steps.allow(1)
    until(lambda: sequences(llm) == ahead)
    steps.open()
    assert [answer(other).status for other in others] == [200] * ahead
    until(lambda: server.metrics().get("sequences_total/cancelled") == 1)
    assert (llm.stats().generated_tokens, llm.stats().pages_used) == (10 if ahead else 3, 0)


def test_concurrent_streams_hold_back_neither_their_first_token_nor_their_end(
    llm, server, steps, alone, monkeypatch
):
    monkeypatch.setattr(Pace, "SECONDS_A_STREAM", 1e9)
    monkeypatch.setattr(Pace, "LONGEST", 1e9)
    body = SHORT | {"stream": True, "logprobs": 0}
    connections = [server.begin(COMPLETIONS, body) for _ in range(2)]
    responses = [connection.getresponse() for connection in connections]
    steps.allow(2)  # The second may have come too late for the first step.
    firsts = [response.readline() for response in responses]
    steps.open()
    expected = alone.generate(**SHORT, logprobs=0)
    for first, response in zip(firsts, responses, strict=True):
        choices = [event["choices"][0] for event in events((first + response.read()).decode())]
        scores = [choice["logprobs"]["token_logprobs"] for choice in choices]
        assert sum(scores, []) == [entry.logprob for entry in expected.logprobs]  # noqa: RUF017
        assert "".join(choice["text"] for choice in choices) == expected.text
        assert len(choices) < 5
    assert len(events(server.call(COMPLETIONS, body).text)) == 5  # It is alone again.


def test_tokens_that_were_held_back_do_not_wait_for_another_step(server, steps, monkeypatch):
    monkeypatch.setattr(Pace, "next_write", lambda _, now: now + 0.05)
    with closing(server.begin(COMPLETIONS, LONG | {"stream": True, "logprobs": 0})) as connection:
        lines = connection.getresponse()
        for _ in range(3):
            steps.allow(1)
            assert (lines.readline()[:7], lines.readline()) == (b"data: {", b"\n")


def test_a_full_queue_refuses_until_there_is_room(llm, server, steps):
    admitted = server.begin(COMPLETIONS, SHORT | {"n": 2})
    until(lambda: sequences(llm) == 2)
    server.refusal(429, COMPLETIONS, SHORT | {"n": 2})
    last = server.begin(COMPLETIONS, SHORT)
    until(lambda: sequences(llm) == 3)
    response = server.call(COMPLETIONS, SHORT | {"stream": True})
    assert (response.status, response.getheader("Retry-After")) == (429, "1")
    assert server.metrics()["refused_requests_total"] == 2
    server.json("/health")
    server.json("/tokenize", {"prompt": "a"})
    steps.open()
    assert (answer(admitted).status, answer(last).status) == (200, 200)
    server.json(COMPLETIONS, SHORT | {"n": 5})


@pytest.mark.parametrize("body", [{"n": 128}, {"prompt": ["a"] * 128}], ids=["n", "prompts"])
def test_a_request_with_many_choices_starves_nobody(llm, server, steps, body):
    with closing(server.begin(COMPLETIONS, LONG | body)):
        until(lambda: steps.arrived and sequences(llm) == 128)
        small = server.begin(COMPLETIONS, SHORT)
        until(lambda: sequences(llm) == 129)
        steps.allow(10)
        assert answer(small).status == 200


def test_a_slow_template_leaves_threads_to_other_callers_and_routes(llm, server, monkeypatch):
    with threaded(create_app(llm)) as roomy:
        gate, chat = Gate(Tokenizer.encode_chat), {"messages": user("hi"), "max_tokens": 1}
        with monkeypatch.context() as patch:
            patch.setattr(Tokenizer, "encode_chat", lambda *given, **more: gate(*given, **more))
            held = [roomy.begin(CHAT, chat) for _ in range(12)]
            until(lambda: gate.arrived == 4)
            roomy.json(COMPLETIONS, SHORT)
        assert roomy.call(CHAT, chat, {"X-Api-Key": "other"}).status == 200
        gate.open()
        assert [answer(connection).status for connection in held] == [200] * 12


def test_a_client_that_does_not_read_stalls_nobody_and_loses_nothing(llm, server, alone):
    body = LONG | {"max_tokens": 1000, "logprobs": 20, "stream": True}  # nearly a megabyte
    slow = server.begin(COMPLETIONS, body)
    slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    until(lambda: server.metrics().get("sequences_total/length"))
    server.json(COMPLETIONS, SHORT | {"n": 3})
    text = "".join(event["choices"][0]["text"] for event in events(answer(slow).text))
    assert text == alone.generate("a", max_tokens=1000, ignore_eos=True).text


@pytest.mark.parametrize(
    ("owner", "method", "body"),
    [(TokenizerJson, "encode", {"prompt": "a" * 300_000}), (Compiler, "compile", {"regex": "("})],
    ids=["prompt", "grammar"],
)
def test_slow_preparation_blocks_no_other_request(server, monkeypatch, owner, method, body):
    gate = Gate(getattr(owner, method))
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, lambda *arguments, **options: gate(*arguments, **options))
        held = server.begin(COMPLETIONS, SHORT | body)
        until(lambda: gate.arrived)
    chunks = events(server.call(COMPLETIONS, SHORT | {"stream": True}).text)
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    gate.open()
    assert answer(held).status == 400


def test_huge_prompts_take_turns_and_count_towards_the_queue(llm, server, monkeypatch):
    admitted, run = [], FairThreadPool.run
    monkeypatch.setattr(FairThreadPool, "run", lambda *given: admitted.append(1) or run(*given))
    llm._prompts.encode = gate = Gate(lambda *_, **__: [5])
    huge = {"prompt": "a" * 300_000}
    held = [server.begin("/tokenize", huge) for _ in range(3)]
    until(lambda: len(admitted) == 3)  # Asking the server could take the place of the third.
    server.refusal(429, "/detokenize", {"tokens": []})
    server.refusal(429, COMPLETIONS, huge)
    assert gate.arrived <= 1
    for connection in held:
        connection.close()
    until(lambda: server.call("/detokenize", {"tokens": []}).status == 200)
    gate.open()


def test_a_client_that_leaves_amid_its_body_is_no_error(server, caplog):
    with closing(server.begin(CHAT, b"{", {"Content-Length": 10})):
        server.json("/health")
    server.json(COMPLETIONS, SHORT)
    assert not caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_fault_reaches_its_client_and_its_text_stays_out_of_the_log(llm, server, caplog, stream):
    def fail(rows):
        raise KeyError(rows[0][0])

    llm._loop.runner.step = fail
    response = server.call(COMPLETIONS, {"prompt": [123, 234], "stream": stream})
    (body,) = events(response.text) if stream else [json.loads(response.text)]
    assert (response.status, body["error"]["type"]) == (200 if stream else 500, "server_error")
    assert "KeyError" in caplog.text
    assert "123, 234" not in caplog.text
    del llm._loop.runner.step
    until(lambda: not sequences(llm))
    server.json(COMPLETIONS, SHORT)


def test_an_impossible_token_has_a_finite_logprob(llm, server):
    runner = llm._loop.runner

    def step(rows, run=runner.step):
        tokens = run(rows)
        runner.logits[0, 7] = float("-inf")
        return tokens

    runner.step = step
    body = {"prompt": [5, 7], "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = server.json(COMPLETIONS, body)["choices"]
    assert choice["logprobs"]["token_logprobs"] == [None, -9999]


def test_an_app_without_a_name_answers_to_any_until_its_model_is_closed(llm, server):
    body = {"model": "any", "messages": user("hi"), "max_tokens": 1}
    assert server.json(CHAT, body)["model"] == "kvdecode"
    llm.close()
    assert server.refusal(503, CHAT, body)["code"] == "model_closed"
    server.refusal(503, "/health")


def test_a_model_that_closes_just_after_it_admitted_a_request(llm, server, monkeypatch):
    outboxes, running = [], AsyncDriver.running

    def too_late(driver, *arguments):
        outboxes.append(driver._outbox)
        llm.close()
        return running(driver, *arguments)

    monkeypatch.setattr(AsyncDriver, "running", too_late)
    assert server.refusal(503, COMPLETIONS, SHORT)["code"] == "model_closed"
    assert not outboxes[0]  # A delta of no request would end the thread that answers the others.


def test_a_model_without_a_tokenizer_answers_ids_with_ids(llama):
    with LLM(llama[0], threads=1) as llm, threaded(create_app(llm)) as server:
        body, expected = {"prompt": [5, 6]}, llm.generate([5, 6], max_tokens=16).token_ids
        assert server.json(COMPLETIONS, body)["choices"][0]["token_ids"] == expected
        chunks = events(server.call(COMPLETIONS, body | {"stream": True}).text)
        assert [token for c in chunks for token in c["choices"][0]["token_ids"]] == expected
        assert "tokenizer=" in server.refusal(400, COMPLETIONS, SHORT)["message"]


@pytest.mark.parametrize(
    "mistake",
    [{"api_key": ""}, {"cors_origins": "*"}, {"cors_origins": ["a.test/"]}, {"max_queue": -1}],
)
def test_mistaken_arguments_are_refused(alone, mistake):
    with pytest.raises(RequestError):
        create_app(alone, **mistake)


@pytest.mark.parametrize("wrap", [create_app, AsyncLLM])
def test_a_name_in_place_of_a_model(wrap):
    with pytest.raises(RequestError, match=r"Pass LLM\(model\)"):
        wrap("gpt2")
