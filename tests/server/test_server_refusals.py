"""Bad requests and the limits, against the server's process."""

import json

import openai
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis.checks import not_a_server_error
from servers import CHAT, COMPLETIONS, MESSAGES, RESPONSES, events, named_events, strict_json, user

HI = {"messages": user("hi"), "max_tokens": 1}
MIB = 2**20


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def tool(name="f", **fields):
    return {"type": "function", "function": {"name": name} | fields}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user\nsystem", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": user([{"type": "image_url"}])}, "messages[0].content[0].type"),
        ({"temperature": "1"}, "temperature"),
        ({"temperature": 2.5}, "temperature"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_completion_tokens": 2}, "max_tokens"),
        ({"n": 0}, "n"),
        ({"stop": ""}, "stop"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"top_logprobs": 1}, "top_logprobs"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"template_args": {"eos_token": "a"}}, "template_args"),
        ({"tools": [tool('a"b')]}, "tools[0].function.name"),
        ({"tools": [tool(paramters={"type": "object"})]}, "tools[0].function.paramters"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"chat_template_kwargs": {"eos_token": "a"}}, "chat_template_kwargs"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
    ],
)
def test_a_wrong_value_is_named(server, fields, param):
    error = server.refusal(400, CHAT, HI | fields)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)


@pytest.mark.parametrize(
    ("path", "field"),
    [
        (CHAT, {"typical_p": 0}),
        (CHAT, {"web_search_options": {}}),
        (CHAT, {"guided_json": {"type": "object"}}),
        (CHAT, {"stop_sequences": ["a"]}),
        (CHAT, {"add_generation_prompt": False}),
        (CHAT, {"topP": 0.5}),
        (COMPLETIONS, {"reasoning_effort": "low"}),
        (CHAT, {"modalities": ["text", "audio"]}),
        (CHAT, {"functions": [{"name": "f"}]}),
        (CHAT, {"temprature": 1}),
        (CHAT, {"echo": True}),
        (COMPLETIONS, {"suffix": "end"}),
        (COMPLETIONS, {"best_of": 2}),
    ],
)
def test_what_would_change_the_result_is_never_ignored(server, path, field):
    error = server.refusal(400, path, (HI if path == CHAT else {"prompt": "a"}) | field)
    assert (error["code"], [error["param"]]) == ("unsupported_parameter", list(field))


def test_an_unknown_overflow_is_a_wrong_value(server):
    error = server.refusal(400, COMPLETIONS, {"prompt": "a", "overflow": "wrap"})
    assert error["param"] == "overflow"
    assert "'stop' or 'shift'" in error["message"]


def test_what_cannot_change_the_result_is_accepted(server):
    idle = {"user": "u", "store": False, "modalities": ["text"], "audio": None, "seed": None}
    idle |= {"never_heard_of": 1, "typical_p": 1.0, "speed": "fast", "mirostat": 0, "top_k": -1}
    idle["messages"] = [
        {"role": "user", "id": 7, "content": [{"type": "text", "text": "hi", "id": 1}]}
    ]
    assert server.json(CHAT, HI | idle)["choices"] == server.json(CHAT, HI)["choices"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"prompt": "a"',
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "a", "json_schema": {"maximum": 1e999}}',
        b'{"prompt": "a", "seed": ' + b"9" * 9999 + b"}",
        b'{"prompt": []}',
        b'{"prompt": [311]}',
        b'{"prompt": "a", "logit_bias": {"311": 1}}',
        b'{"prompt": "a", "min_tokens": 17}',
        b"[" * 100_000,
    ],
    ids=lambda body: ascii(body[:50]),
)
def test_a_malformed_body(server, body):
    assert server.refusal(400, COMPLETIONS, body)["type"] == "invalid_request_error"


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long(client, stream):
    with pytest.raises(openai.BadRequestError, match="capacity of 2048") as caught:
        client.chat.completions.create(model="tiny", messages=user("a" * 2048), stream=stream)
    assert caught.value.code == "context_length_exceeded"
    assert "This model's maximum context length is 2047 tokens" in caught.value.message


def test_unknown_routes_and_methods(server):
    server.refusal(404, "/v1/embeddings", {})
    server.refusal(405, CHAT)


@pytest.mark.parametrize(
    ("limit", "fields"),
    [
        (128, lambda size: {"n": size}),
        (32, lambda size: {"stop": ["a"] * size}),
        (1024, lambda size: {"stop": "a" * size}),
        (1024, lambda size: {"bad_words": ["a"] * size}),
        (128, lambda size: {"bad_words": "a" * size}),
        (128, lambda size: {"no_repeat_ngram_size": size}),
        (1024, lambda size: {"cache_salt": "a" * size}),
        (256, lambda size: {"stop_token_ids": [5] * size}),
        (20, lambda size: {"logprobs": True, "top_logprobs": size}),
        (64, lambda size: {"metadata": nested(size - 1)}),
        (50_000, lambda size: {"user": "\\", "metadata": [[]] * (size - 4)}),
        (128, lambda size: {"tools": [tool(f"f{i}") for i in range(size)], "tool_choice": "none"}),
        (2**17, lambda size: {"json_schema": {"title": "a" * (size - len('{"title":""}'))}}),
    ],
)
def test_each_limit_is_exact(server, limit, fields):
    server.json(CHAT, HI | fields(limit))
    assert str(limit) in server.refusal(400, CHAT, HI | fields(limit + 1))["message"]


@pytest.mark.parametrize(
    ("path", "body", "limit"),
    [
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, 128),
        (COMPLETIONS, {"prompt": "a", "regex": "a" * 2**17}, 2**17),
        (CHAT, HI | {"tools": [tool(description="a" * 2**17)]}, 2**17),
        (CHAT, HI | {"bad_words": ["a" * 128] * 1024}, 2**17),
        (CHAT, {"messages": user("") * 4097}, 4096),
    ],
)
def test_limits_on_totals(server, path, body, limit):
    assert str(limit) in server.refusal(400, path, body)["message"]


def test_brackets_in_a_text_are_not_counted_as_arrays(server):
    text = '\\"[{' * 50_001
    ids = server.json("/tokenize", {"prompt": text})["tokens"]
    assert server.json("/detokenize", {"tokens": ids}) == {"prompt": text}


def test_a_huge_text_is_tokenized_but_not_a_huge_conversation(server, alone):
    text = "The cat sat.</s>" * 70_000
    assert server.json("/tokenize", {"prompt": text})["tokens"] == alone.tokenize(text)
    assert str(MIB) in server.refusal(413, "/tokenize", {"messages": user(text)})["message"]


def test_settings_that_rule_out_every_token_are_the_clients_fault(server, alone):
    body = {"prompt": "a", "choices": ["b"], "stop_token_ids": alone.tokenize("b"), "min_tokens": 1}
    assert "No token can be drawn" in server.refusal(400, COMPLETIONS, body)["message"]


def test_the_limit_on_a_body(server):
    body = b'{"tokens": []}'.ljust(4 * MIB)
    assert server.json("/detokenize", body) == {"prompt": ""}
    assert server.refusal(413, "/detokenize", body + b" ")["code"] == "request_too_large"
    server.refusal(413, "/detokenize", iter([body, b" "]))  # in chunks, of no declared length
    server.refusal(413, CHAT, b"", {"Content-Length": 2**40})  # without waiting for it


def test_schemathesis_finds_no_fault(server):
    """Each body also runs with a small max_tokens, or it would go on until the context is full."""
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    generated = set()

    least = {
        CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
        COMPLETIONS: {"prompt": "a", "max_tokens": 2},
        RESPONSES: {"input": "a", "max_output_tokens": 2},
        MESSAGES: {"messages": user("a"), "max_tokens": 2},
        f"{MESSAGES}/count_tokens": {"messages": user("a")},
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [5]},
    }

    def check(case):
        if isinstance(case.body, dict):
            case.body.pop("model", None)
            case.body.pop("max_completion_tokens", None)
            case.body |= {name: 2 for name in least[case.path] if name.startswith("max_")}
        send(case)
        # One bad field hides what the others would do, so each also goes alone in a good body.
        for name, value in case.body.items() if isinstance(case.body, dict) else ():
            case.body = least[case.path] | {name: value}
            send(case)

    def send(case):
        response = case.call_and_validate(checks=[not_a_server_error])
        kind = response.headers["content-type"][0]
        if "event-stream" in kind:
            read = events if case.path in (CHAT, COMPLETIONS) else named_events
            for event in read(response.text):
                assert event.get("error", {}).get("type") not in ("server_error", "api_error")
        elif "json" in kind:
            strict_json(response.text)
        if response.status_code == 200:
            generated.add(case.path)

    for result in schema.get_all_operations():
        for mode in schemathesis.GenerationMode:
            operation = result.ok()
            if operation.method == "post":
                cases = operation.as_strategy(generation_mode=mode)
                count = 5 if operation.path.startswith((RESPONSES, MESSAGES)) else 20
                quick = settings(max_examples=count, suppress_health_check=list(HealthCheck))
                quick(given(cases)(check))()
    assert generated == set(least)
