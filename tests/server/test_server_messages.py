"""What is particular to /v1/messages."""

from itertools import groupby

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from protocols import THOUGHT, TIDE, WRITTEN
from servers import MESSAGES, named_events, user

pytestmark = pytest.mark.parametrize("says", ["strict"], indirect=True)
TOOLS = [{"name": "tide", "input_schema": TIDE["parameters"]}]
HI = {"model": "claude", "messages": user("hi"), "max_tokens": 400}


def test_events_come_in_order_and_in_the_clients_shapes(says):
    server, body = says(f"{THOUGHT}Wait.\n{WRITTEN}"), HI | {"tools": TOOLS}
    whole = Message.model_validate(server.json(MESSAGES, body))
    assert whole.usage.output_tokens > whole.usage.output_tokens_details.thinking_tokens > 0
    events = named_events(server.call(MESSAGES, body | {"stream": True}).text)
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    kinds = [(e.get("index"), e.get("delta", {}).get("type", e["type"])) for e in events]
    start, stop = "content_block_start", "content_block_stop"
    assert [kind for kind, _ in groupby(kinds)] == [
        (None, "message_start"),
        *[(0, kind) for kind in (start, "thinking_delta", "signature_delta", stop)],
        *[(1, kind) for kind in (start, "text_delta", stop)],
        *[(2, kind) for kind in (start, "input_json_delta", stop)],
        (None, "message_delta"),
        (None, "message_stop"),
    ]
    first, last = events[0]["message"]["usage"], events[-2]["usage"]
    assert first["cache_read_input_tokens"] == last["cache_read_input_tokens"] > 0


@pytest.mark.parametrize(
    ("stops", "text", "met"),
    [(["z", "two"], "one ", "two"), (["wo", " two"], "one", " two"), (["\n"], "one two.", None)],
)
def test_the_stop_sequence_that_was_met_is_named(says, stops, text, met):
    with says("one two.").anthropic() as client:
        with client.messages.stream(**HI, stop_sequences=stops) as events:
            streamed = events.get_final_message()
        for answer in (streamed, client.messages.create(**HI, stop_sequences=stops)):
            assert (answer.content[0].text, answer.stop_sequence) == (text, met)
            assert answer.stop_reason == ("stop_sequence" if met else "end_turn")


def test_the_end_of_the_context_is_not_max_tokens(says):
    body = HI | {"messages": user("a" * 2020)}
    assert says("b" * 99).json(MESSAGES, body)["stop_reason"] == "model_context_window_exceeded"


def test_a_request_as_claude_code_sends_it_and_its_count(says):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    texts = ["x-anthropic-billing-header: cc_version=2; cch=f;", "You code.", "Be brief."]
    use = {"type": "tool_use", "id": "toolu_01", "name": "tide", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu_01", "is_error": True}
    request = {
        "model": "claude",
        "system": [{"type": "text", "text": text} | cached for text in texts],
        "messages": [
            *user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"} | cached]),
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, use]},
            *user([result | {"content": [{"type": "text", "text": "no port"}]}]),
            {"role": "system", "content": "Little is left."},
        ],
        "tools": [TOOLS[0] | {"eager_input_streaming": True} | cached],
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "betas": ["context-management-2025-06-27"],
    }
    with (server := says("Low.")).anthropic() as client:
        answer = client.beta.messages.create(**request, max_tokens=64000, metadata={"user_id": "u"})
        count = client.beta.messages.count_tokens(**request).input_tokens
        assert [model.max_input_tokens for model in client.models.list()] == [2048]
    assert count == answer.usage.input_tokens + answer.usage.cache_read_input_tokens
    assert server.prompts[0].split("<|turn|>")[1:] == [
        "system\nYou code.\n\nBe brief.</s>",
        "user\na\n\nb</s>",
        'assistant\n<tool_call>{"name": "tide", "arguments": {}}</tool_call></s>',
        "tool tide\nError: no port\n\nLittle is left.</s>",
        "assistant\n",
    ]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": user([{"type": "image", "source": {}}])}, r"content\[0\].type.*Only text"),
        ({"messages": user([{"type": "thinking", "thinking": "a"}])}, "only the assistant"),
        ({"messages": [{"role": "assistant", "content": ""}]}, "is empty"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "runs no tools"),
        ({"tool_choice": {"type": "tool"}, "tools": TOOLS}, "needs a name"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_2026"),
        ({"stop": ["a"]}, "Use stop_sequences"),
    ],
)
def test_refusals(says, fields, words):
    with says("").anthropic() as client, pytest.raises(anthropic.BadRequestError, match=words):
        client.messages.create(**HI, extra_body=fields)
