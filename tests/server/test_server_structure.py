"""Structured output and tool calls, through the official client."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest
from servers import CHAT, user


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "São Paulo"]
    hourly: bool


class Clock(pydantic.BaseModel):
    hours: Literal[12, 24]


MODELS = {"Weather": Weather, "Clock": Clock}
STRICT = [openai.pydantic_function_tool(model) for model in MODELS.values()]
TOOLS = [tool | {"function": tool["function"] | {"strict": False}} for tool in STRICT]
CALLS = [("Weather", '{"city": "São Paulo", "hourly": true}'), ("Clock", '{"hours": 12}')]
WRITTEN = "\n".join(
    f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
    for name, arguments in CALLS
)


def ask(client, stream, **options):
    """The choices. The client itself puts a stream's pieces together."""
    options = {"model": "tiny", "messages": user("hi"), "max_tokens": 400} | options
    if not stream:
        return client.chat.completions.create(**options).choices
    with client.chat.completions.stream(**options) as answer:
        return answer.get_final_completion().choices


def calls_of(choice):
    return [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]


def test_the_client_parses_a_response_format(client):
    answer = client.chat.completions.parse(
        model="tiny", messages=user("hi"), response_format=Weather, n=16, seed=0, temperature=2
    )
    assert {choice.message.parsed.city for choice in answer.choices} == {"Oslo", "São Paulo"}


def test_json_object(client, alone):
    closing = dict.fromkeys(alone.tokenize('"}'), 8)
    options = {"response_format": {"type": "json_object"}, "logit_bias": closing}
    for choice in ask(client, False, n=4, seed=0, **options):
        assert isinstance(json.loads(choice.message.content), dict)


@pytest.mark.parametrize(
    ("field", "pattern"),
    [
        ({"regex": "[a-c]{3}-[0-9]"}, "[a-c]{3}-[0-9]"),
        ({"choices": ["yes", "a.b"]}, r"yes|a\.b"),
        ({"grammar": 'start: "x" ("1" | "2")'}, "x[12]"),
        ({"json_schema": {"type": "boolean"}}, "true|false"),
    ],
)
def test_our_own_constraints(client, field, pattern):
    for choice in ask(client, True, n=4, seed=0, extra_body=field):
        assert re.fullmatch(pattern, choice.message.content)
        assert choice.finish_reason == "stop"


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "text"}}}},
        {"response_format": {"type": "json_object"}, "regex": "a"},
        {"regex": "("},
        {"choices": []},
        {"tool_choice": "required"},
        {"tools": TOOLS * 2},
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}},
        {"tools": TOOLS, "tool_choice": "required", "regex": "a"},
    ],
)
def test_a_constraint_that_cannot_hold_is_refused_before_the_stream(server, fields):
    server.refusal(400, CHAT, {"messages": user("hi"), "stream": True} | fields)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", [None, "Clock"])
def test_a_random_model_is_made_to_call(client, stream, name):
    wanted = {"type": "function", "function": {"name": name}} if name else "required"
    options = {"tools": STRICT, "tool_choice": wanted, "parallel_tool_calls": False}
    names = set()
    for choice in ask(client, stream, n=12, seed=0, temperature=2, **options):
        ((called, arguments),) = calls_of(choice)
        MODELS[called].model_validate_json(arguments, strict=True)
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
        names.add(called)
    assert names == ({name} if name else set(MODELS))


@pytest.mark.parametrize("stream", [False, True])
def test_strict_tools_hold_where_the_model_may_choose(says, stream):
    """The model tries for 99 hours. The client's `parse` takes only strict tools."""
    wrong = "So.\n" + WRITTEN.split("</tool_call>\n")[1].replace("12", "99")
    (loose,) = ask(says(wrong).client(), stream, tools=TOOLS)
    assert calls_of(loose) == [("Clock", '{"hours": 99}')]
    (choice,) = ask(says(wrong).client(), stream, tools=STRICT)
    ((name, arguments),) = calls_of(choice)
    assert (choice.message.content, name) == ("So.", "Clock")
    Clock.model_validate_json(arguments)
    parse = says(WRITTEN).client().chat.completions.parse
    (choice,) = parse(model="tiny", messages=user("hi"), tools=STRICT).choices
    assert choice.message.tool_calls[1].function.parsed_arguments == Clock(hours=12)


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_format_beside_tools_allows_either(says, stream):
    options = {"tools": STRICT, "response_format": {"type": "json_object"}}
    assert calls_of(ask(says(WRITTEN).client(), stream, **options)[0]) == CALLS
    (choice,) = ask(says('{"a": 1}').client(), stream, **options)
    assert (choice.message.content, calls_of(choice)) == ('{"a": 1}', [])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("says", ["llama"], indirect=True)
@pytest.mark.parametrize("wanted", ["auto", "required"])
def test_calls_as_llama_3_writes_them(says, stream, wanted):
    written = '{{"name": "{}", "parameters": {}}}'.format(*CALLS[0])
    for text in (written, f"<|python_tag|>{written}"):
        (choice,) = ask(says(text).client(), stream, tools=TOOLS, tool_choice=wanted)
        assert (calls_of(choice), choice.finish_reason) == (CALLS[:1], "tool_calls")
        assert not choice.message.content


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("says", ["toolless"], indirect=True)
def test_calls_where_the_template_takes_no_tools(says, stream):
    for wanted in ("auto", "required"):
        (choice,) = ask(says(WRITTEN).client(), stream, tools=TOOLS, tool_choice=wanted)
        assert (calls_of(choice), choice.finish_reason) == (CALLS, "tool_calls")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Rain"}
    messages = [*user("hi"), choice.message, result]
    (choice,) = ask(says("It rains.").client(), stream, messages=messages, tools=TOOLS)
    assert (choice.message.content, choice.finish_reason) == ("It rains.", "stop")


def test_enforced_arguments_stream_in_pieces(client):
    named = {"type": "function", "function": {"name": "Weather"}}
    chunks = client.chat.completions.create(
        model="tiny", messages=user("hi"), tools=TOOLS, tool_choice=named, stream=True
    )
    first, *rest = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert (first.type, first.function.name, len(first.id)) == ("function", "Weather", 9)
    assert {(call.index, call.id, call.function.name) for call in rest} == {(0, None, None)}
    assert len(rest) > 10


@pytest.mark.parametrize("stream", [False, True])
def test_calls_that_the_model_chooses(says, stream):
    def answer(text, **options):
        (choice,) = ask(says(text).client(), stream, tools=TOOLS, **options)
        return choice.message.content, calls_of(choice), choice.finish_reason

    assert answer(f"Wait.\n{WRITTEN}") == ("Wait.", CALLS, "tool_calls")
    assert answer(WRITTEN, parallel_tool_calls=False)[1:] == (CALLS[:1], "tool_calls")
    assert answer(WRITTEN, tool_choice="none") == (WRITTEN, [], "stop")
    assert answer("a <tool> b") == ("a <tool> b", [], "stop")


def test_a_call_and_its_result_go_back_through_the_template(says, server):
    (choice,) = ask(says(WRITTEN).client(), False, tools=TOOLS)
    first, second = choice.message.tool_calls
    assert first.id != second.id
    result = {"role": "tool", "tool_call_id": first.id, "content": "Rain"}
    body = {"messages": [*user("hi"), choice.message.model_dump(), result], "tools": TOOLS}
    ids = server.json("/tokenize", body)["tokens"]
    prompt = server.json("/detokenize", {"tokens": ids})["prompt"]
    assert prompt.startswith('{"name": "Weather", "parameters": {')
    assert prompt.endswith('{"hours": 12}}</tool_call></s><|turn|>tool\nRain</s><|turn|>assistant')
