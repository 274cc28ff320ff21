"""The prefix cache shows no client anything of another's prompt."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from servers import CHAT, COMPLETIONS, events, strict_json, user
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.routing import Mount
from starlette.testclient import TestClient

from kvdecode import LLM
from kvdecode.server import create_app
from kvdecode.server.credentials import Credentials, cache_scope

SECRET = "The diagnosis is asthma. " * 4
CALLERS = [
    {},
    {"salt": "ann"},
    {"salt": "bob"},
    {"salt": "None"},
    {"salt": "Bearer ann"},
    {"Authorization": "Bearer ann"},
    {"Authorization": "Bearer bob"},
    {"Authorization": "Bearer ann", "salt": "x"},
    {"Authorization": "Bearer annx"},
    {"Authorization": "Bearer ann", "Cookie": "id=ann"},
    {"Authorization": "Bearer ann", "Cookie": "id=bob"},
    {"Proxy-Authorization": "Basic ann"},
    {"X-Api-Key": "ann"},
    {"X-Api-Key": "bob"},
    {"Api-Key": "ann"},
    {"apikey": "ann"},
    {"X-Auth-Token": "ann"},
    {"X-Forwarded-User": "ann"},
    {"X-AccessToken": "ann"},
    {"X-SSL-Client-DN": "ann"},
    {"X-Never-Heard-Of": "ann"},
    {"query": "?api_key=ann"},
    {"query": "?sessionid=ann"},
]


def cached(server, path, body, salt=None, query="", **headers):
    response = server.call(path + query, body | {"max_tokens": 1, "cache_salt": salt}, headers)
    answer = events(response.text)[-1] if body.get("stream") else strict_json(response.text)
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": user(SECRET), "n": 3, "seed": 1}),
        (COMPLETIONS, {"prompt": f"1{SECRET}", "n": 3}),
        (COMPLETIONS, {"prompt": [f"2{SECRET}", f"3{SECRET}"]}),
        (CHAT, {"messages": user(f"4{SECRET}"), "stream": True}),
    ],
)
def test_each_caller_hits_only_its_own_prompts(server, path, body):
    body = body | {"stream_options": {"include_usage": True}}
    assert [cached(server, path, body, **caller) for caller in CALLERS] == [0] * len(CALLERS)
    assert min(cached(server, path, body, **caller) for caller in CALLERS) >= 96
    assert "ann" not in server.log.read_text()


def test_what_changes_with_each_request_costs_no_hits(server):
    def ask(turn, cookies):
        names = "Idempotency-Key", "X-Request-Id", "User-Agent", "X-Stainless-Retry-Count"
        passing = dict.fromkeys(
            [*names, "X-Amzn-Trace-Id", "traceparent", "X-Forwarded-For"], str(turn)
        )
        return cached(server, COMPLETIONS, {"prompt": f"5{SECRET}"}, Cookie=cookies, **passing)

    assert [ask(0, "a=1; b=2"), ask(1, "AWSALB=1; b=2; a=1")] == [0, 96]


def test_requests_share_nothing_with_the_host_program_or_its_other_apps(chatter):
    def ask(client):
        answer = client.post(COMPLETIONS, json={"prompt": SECRET, "max_tokens": 1}).json()
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    with LLM(chatter, threads=1) as llm:
        one, other = TestClient(create_app(llm)), TestClient(create_app(llm))
        llm.generate(SECRET, max_tokens=1)
        assert [ask(one), ask(other), ask(one)] == [0, 0, 96]


def test_tenants_in_the_path_share_nothing(chatter):
    def ask(tenant):
        answer = client.post(f"/{tenant}{COMPLETIONS}", json={"prompt": SECRET, "max_tokens": 1})
        return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    with LLM(chatter, threads=1) as llm:
        client = TestClient(Starlette(routes=[Mount("/{tenant}", create_app(llm))]))
        assert [ask("ann"), ask("bob"), ask("ann")] == [0, 0, 96]


WORDS = st.text("a'\\, ]", max_size=3)
PAIRS = st.tuples(st.lists(WORDS, max_size=2), st.none() | WORDS)


@given(PAIRS, PAIRS)
@example((["a"], "a"), (["aa"], ""))
@example((["a", ","], None), ([",", "a"], None))
def test_no_two_pairs_of_credentials_and_salt_have_one_scope(one, other):
    credentials = Credentials()

    def scope(keys, salt):
        headers = [(b"x-api-key", key.encode()) for key in keys]
        request = Request({"type": "http", "headers": headers, "query_string": b""})
        return cache_scope(credentials.identify(request), salt)

    assert (scope(*one) == scope(*other)) == (one == other)
