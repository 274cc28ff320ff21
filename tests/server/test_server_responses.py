"""What is particular to /v1/responses."""

import json
from itertools import groupby

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from protocols import THOUGHT, TIDE, WRITTEN
from servers import RESPONSES, named_events, user

pytestmark = pytest.mark.parametrize("says", ["strict"], indirect=True)
TOOL = {"type": "function"} | TIDE
EVENTS = pydantic.TypeAdapter(list[ResponseStreamEvent])


def streamed(server, body):
    events = named_events(server.call(RESPONSES, body | {"stream": True}).text)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def kinds(events):
    return [kind.removeprefix("response.") for kind, _ in groupby(e["type"] for e in events)]


def test_events_come_in_order_and_in_the_clients_shapes(says):
    server = says(f"{THOUGHT}Wait.\n{WRITTEN}")
    body = {"input": "hi", "tools": [TOOL], "instructions": "Be brief", "metadata": {"a": "b"}}
    whole = Response.model_validate(server.json(RESPONSES, body))
    assert (whole.instructions, whole.metadata) == ("Be brief", {"a": "b"})
    assert whole.usage.output_tokens > whole.usage.output_tokens_details.reasoning_tokens > 0
    EVENTS.validate_python(events := streamed(server, body))

    def item(text, has_part=True):
        inner = [f"{text}.delta", f"{text}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    items = [*item("reasoning_text"), *item("output_text"), *item("function_call_arguments", False)]
    assert kinds(events) == ["created", "in_progress", *items, "completed"]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]


def test_a_response_that_is_cut_short_is_incomplete(says):
    EVENTS.validate_python(events := streamed(says("Low."), {"input": "a", "max_output_tokens": 2}))
    response = events[-1]["response"]
    assert (kinds(events)[-1], response["output"][0]["status"]) == ("incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_stream_reports_an_overflow_where_codex_looks(says):
    events = streamed(says(""), {"input": "a" * 3000})
    assert kinds(events) == ["created", "error", "failed"]
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"


def test_a_request_as_codex_sends_it(says):
    patch = '*** Begin Patch\n+"é"\n'
    calls = [
        {"name": "apply_patch", "arguments": {"input": patch}},
        {"name": "mcp__sea__tide", "arguments": {"port": "Hull"}},
    ]
    written = [json.dumps(call, ensure_ascii=False) for call in calls]
    server = says("\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in written), "Done.")
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: patch"}
    body = {
        "instructions": "You code.",
        "input": [
            {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
            for role, text in [("developer", "Be safe."), ("user", "In /src."), ("user", "Fix it.")]
        ],
        "tools": [
            {"type": "custom", "name": "apply_patch", "format": grammar},
            {"type": "namespace", "name": "mcp__sea", "description": "Seas.", "tools": [TOOL]},
        ],
        "tool_choice": "auto",
        "reasoning": None,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"x-codex-turn-metadata": "{}"},
        "text": {"verbosity": "low"},
    }
    EVENTS.validate_python(events := streamed(server, body))
    custom, function = output = events[-1]["response"]["output"]
    assert (custom["type"], custom["input"]) == ("custom_tool_call", patch)
    assert (function["namespace"], function["name"]) == ("mcp__sea", "tide")
    results = [
        {"type": f"{c['type']}_output", "call_id": c["call_id"], "output": "ok"} for c in output
    ]
    server.json(RESPONSES, body | {"input": body["input"] + output + results})
    tools, *turns = server.prompts[1].split("<|turn|>")
    assert "start: patch" in tools and "Seas." in tools
    assert turns == [
        "system\nYou code.\n\nBe safe.</s>",
        "user\nIn /src.\n\nFix it.</s>",
        "assistant\n" + "".join(f"<tool_call>{text}</tool_call>" for text in written) + "</s>",
        "tool apply_patch\nok</s>",
        "tool mcp__sea__tide\nok</s>",
        "assistant\n",
    ]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "tide"},
        {"type": "allowed_tools", "mode": "required", "tools": [TOOL]},
    ],
)
def test_a_choice_rules_out_the_other_tools(says, choice):
    tools = [TOOL | {"name": "time"}, TOOL]
    server = says(WRITTEN.replace("tide", "time"))
    (call,) = server.json(RESPONSES, {"input": "a", "tools": tools, "tool_choice": choice})[
        "output"
    ]
    assert call["name"] == "tide"


@pytest.mark.parametrize(
    ("fields", "param", "cure"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        ({"conversation": "conv_1"}, "conversation", "whole"),
        ({"background": True}, "background", "Remove"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "Use input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type", "store to false"),
        ({"input": user([{"type": "input_image"}])}, "input[0].content[0].type", "Only text"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", 'web_search = "disabled"'),
        ({"tools": [{"type": "file_search"}]}, "tools[0].type", "'function'"),
        ({"tool_choice": {"type": "mcp"}}, "tool_choice.type", "'function'"),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_a_cure(says, fields, param, cure):
    error = says("").refusal(400, RESPONSES, {"input": "a", "stream": True} | fields)
    assert (error["code"], error["param"]) == ("unsupported_parameter", param)
    assert cure in error["message"]
