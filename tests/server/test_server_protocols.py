"""What holds in all three protocols, through their official clients."""

import asyncio
import json
from contextlib import closing

import anthropic
import openai
import pydantic
import pytest
from protocols import CALL, PROTOCOLS, THOUGHT, TIDE, WRITTEN, Chat, Reply, Responses
from servers import CHAT, MESSAGES, RESPONSES, Gate, named_events, threaded, until, user
from starlette.applications import Starlette
from starlette.routing import Mount

from kvdecode.server import create_app, sending

pytestmark = pytest.mark.parametrize("says", ["strict"], indirect=True)
each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda each: each.__name__)
both_ways = pytest.mark.parametrize("stream", [False, True])
each_new_route = pytest.mark.parametrize(
    ("path", "body"),
    [
        (RESPONSES, {"input": "hi", "max_output_tokens": 999}),
        (MESSAGES, {"messages": user("hi"), "max_tokens": 999}),
    ],
)
SHOWN = json.dumps(TIDE)
ASKED = "<|turn|>user\nhi</s><|turn|>assistant\n"


@each_protocol
@both_ways
def test_a_tool_loop_takes_back_all_that_it_was_sent(says, protocol, stream):
    server = says(f"{THOUGHT}Wait.\n{WRITTEN}\n{WRITTEN.replace('Hull', 'Brest')}", "Low.")
    talk = protocol(server, stream, [TIDE])
    calls = [CALL, ("tide", {"port": "Brest"})]
    assert talk.ask() == Reply("Hm.", "Wait.", calls, "calls")
    talk.answer(reversed(list(zip(talk.call_ids, ["4 m", "5 m"], strict=True))))
    assert talk.ask() == Reply("", "Low.", [], "stop")
    written = [json.dumps({"name": name, "arguments": given}) for name, given in calls]
    assert server.prompts == [
        SHOWN + ASKED,
        f"{SHOWN}{ASKED}<think>Hm.</think>Wait.<tool_call>{written[0]}</tool_call>"
        f"<tool_call>{written[1]}</tool_call></s>"
        "<|turn|>tool tide\n4 m</s><|turn|>tool tide\n5 m</s><|turn|>assistant\n",
    ]
    assert talk.prompt_tokens == len(server.llm.tokenize(server.prompts[1]))
    assert talk.prompt_tokens > talk.cached_tokens > len(SHOWN) - 16


@each_protocol
@both_ways
def test_text_around_a_call_is_one_content(says, protocol, stream):
    server = says(f"a{WRITTEN}b")
    expected = Chat(server, False, [TIDE]).ask().content
    assert expected.replace("\n", "") == "ab"
    assert protocol(server, stream, [TIDE]).ask() == Reply("", expected, [CALL], "calls")


@each_protocol
def test_ids_from_other_servers_suit_the_template_and_stay_apart(says, protocol):
    server = says(f"{WRITTEN}\n{WRITTEN}", "Low.")
    talk = protocol(server, False, [TIDE])
    talk.ask()
    history, foreign = json.dumps(talk.history), [f"toolu_{i}{'x' * 20}{i}" for i in "12"]
    for own, other in zip(talk.call_ids, foreign, strict=True):
        history = history.replace(own, other)
    talk.history = json.loads(history)
    talk.answer([(foreign[1], "second"), (foreign[0], "first")])
    talk.ask()
    assert "first</s><|turn|>tool tide\nsecond" in server.prompts[1]


@each_protocol
@both_ways
def test_a_required_call_goes_before_a_format(says, protocol, stream):
    talk = protocol(says(WRITTEN), stream, [TIDE])
    options = talk.REQUIRED | talk.format({"type": "object"})
    assert talk.ask(**options) == Reply("", "", [CALL], "calls")


@each_protocol
def test_a_call_that_was_cut_short_can_come_back(says, protocol):
    talk = protocol(says(WRITTEN, "Low."), False, [TIDE])
    assert talk.ask(most=WRITTEN.index("ull"), **talk.REQUIRED).ending == "length"
    talk.answer([(talk.call_ids[0], "no such port")])
    assert talk.ask().content == "Low."


@each_protocol
@both_ways
def test_a_format_holds_after_the_reasoning(says, protocol, stream):
    talk = protocol(says(THOUGHT + '{"port": "Hamburg"}'), stream)
    reply = talk.ask(**talk.format(TIDE["parameters"]))
    assert (reply.reasoning, json.loads(reply.content)) == ("Hm.", {"port": "Hull"})


@each_protocol
def test_reasoning_can_be_turned_off_graded_and_limited(says, protocol):
    server = says("Low.")
    for options in (protocol.NO_THOUGHT, protocol.effort("max"), protocol.effort("medium")):
        protocol(server, False).ask(**options)
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    protocol(server, False).ask(extra_body=off)
    closed = f"{ASKED}<think></think>"
    assert server.prompts == [f"[low]{closed}", f"[high]{ASKED}", f"[medium]{ASKED}", closed]
    talk = protocol(says(f"<think>{'m' * 50}</think>Low."), False)
    assert 0 < len(talk.ask(**talk.budget(20)).reasoning) <= 20


@each_protocol
def test_a_final_message_is_continued(says, protocol):
    talk = protocol(server := says("ow."), False)
    talk.history.append({"role": "assistant", "content": "L"})
    assert talk.ask(**talk.CONTINUE).content == "ow."
    assert server.prompts == [ASKED + "L"]


@each_protocol
def test_later_system_messages_keep_their_place(says, protocol):
    talk = protocol(server := says("Low."), False)
    roles = ["system", "system", "user", "system", "assistant", "system", "user"]
    talk.history = [{"role": role, "content": str(i)} for i, role in enumerate(roles)]
    talk.ask()
    turns = ["system\n0\n\n1", "user\n2\n\n3", "assistant\n4", "user\n5\n\n6", "assistant\n"]
    assert server.prompts == ["</s>".join(f"<|turn|>{turn}" for turn in turns)]


@each_protocol
@both_ways
def test_an_empty_reply_can_come_back(says, protocol, stream):
    talk = protocol(says(""), stream)
    for _ in range(2):
        assert talk.ask(most=10**6) == Reply("", "", [], "stop")
        talk.history += user("well?")


@each_protocol
@both_ways
def test_a_prompt_that_is_too_long_is_told_in_the_clients_words(says, protocol, stream):
    talk = protocol(says(""), stream)
    talk.history = user("a" * 3000)
    with pytest.raises((openai.APIError, anthropic.BadRequestError)) as caught:
        talk.ask()
    if isinstance(caught.value, openai.APIError):
        assert caught.value.code == "context_length_exceeded"
    else:
        message = caught.value.body["error"]["message"]
        assert message.startswith("prompt is too long: 3018 tokens > 2047 maximum")


def test_a_response_may_be_asked_to_truncate(says):
    talk = Responses(server := says("Low."), False)
    talk.history = [*user("a" * 3000), {"role": "assistant", "content": "b"}, *user("hi")]
    assert talk.ask(truncation="auto").content == "Low."
    assert server.prompts == [ASKED]


@each_protocol
def test_a_result_whose_call_is_gone_suits_the_template(says, protocol):
    talk = protocol(says("Low."), False, [TIDE])
    talk.answer([("toolu_" + "x" * 20, "4 m")])
    assert talk.ask().content == "Low."


@each_protocol
def test_a_fault_amid_a_stream_reaches_the_client(says, protocol):
    runner = (server := says("Low.")).llm._loop.runner
    steps = {"only": runner.step}
    runner.step = lambda rows: steps.pop("only")(rows)
    with pytest.raises((openai.APIError, anthropic.APIStatusError), match="failed with KeyError"):
        protocol(server, True).ask()


@each_protocol
def test_paced_streams_lose_no_part(says, protocol, monkeypatch):
    monkeypatch.setattr(sending.Pace, "next_write", lambda _, now: now + 1e9)
    talk = protocol(says(f"{THOUGHT}Wait.\n{WRITTEN}"), True, [TIDE])
    assert talk.ask() == Reply("Hm.", "Wait.", [CALL], "calls")


@each_new_route
def test_a_waiting_stream_shows_life_and_ends_when_its_client_leaves(says, path, body, monkeypatch):
    monkeypatch.setattr(sending, "HEARTBEAT", 0.01)
    server = says("a" * 99)
    cancelled = server.metrics().get("sequences_total/cancelled", 0)
    server.llm._loop.runner.step = gate = Gate(server.llm._loop.runner.step)
    connection = server.begin(path, body | {"stream": True})
    with closing(connection), closing(connection.getresponse()) as lines:
        events = named_events(b"".join(lines.readline() for _ in range(9)).decode())
    assert [event["type"] for event in events] in (
        ["message_start", "ping", "ping"],
        ["response.created", "response.in_progress", "response.in_progress"],
    )
    until(lambda: server.llm._loop._notes)
    gate.open()
    until(lambda: server.metrics().get("sequences_total/cancelled") == cancelled + 1)


@each_new_route
def test_the_guards_hold_on_every_route(says, path, body):
    app = create_app(says("a").llm, name="tiny", api_key="key", max_body=999, max_memory=2**16)
    with threaded(Starlette(routes=[Mount("/llm", app)]), "/llm") as server:

        def kind(status, body, **headers):
            response = server.call(path, body, headers)
            assert response.status == status, response.text
            found = json.loads(response.text)
            assert (found.get("type") == "error") == (path == MESSAGES and status != 200)
            return found["error"]["type"] if status != 200 else None

        key = {"x-api-key": "key"}
        kind(200, body | {"max_tokens" if path == MESSAGES else "max_output_tokens": 1}, **key)
        assert kind(401, body) == kind(401, body, **{"x-api-key": "a"}) == "authentication_error"
        kind(404, body | {"model": "claude"}, Authorization="Bearer key", **{"x-api-key": "a"})
        kind(413, body | {"user": "a" * 999}, **key)
        assert kind(400, body, **key) == "invalid_request_error"  # for its memory
    assert says("a").call(path, body, {"Origin": "http://other.test"}).status == 403


def test_keys_part_the_cache_and_what_agents_say_of_their_turns_does_not(says):
    server = says("")

    def cached(turn, key, query=""):
        names = "anthropic-beta", "x-claude-code-session-id", "x-codex-turn-metadata"
        headers = dict.fromkeys([*names, "x-client-request-id"], str(turn)) | {"x-api-key": key}
        system = [f"x-anthropic-billing-header: cch={turn};", "Tell nobody. " * 4]
        body = {"system": [{"type": "text", "text": text} for text in system], "max_tokens": 1}
        answer = server.call(MESSAGES + query, body | {"messages": user("hi")}, headers)
        return json.loads(answer.text)["usage"]["cache_read_input_tokens"]

    assert [cached(1, "ann"), cached(2, "bob"), cached(3, "ann", "?beta=true")] == [0, 0, 64]


def test_a_refusal_names_this_routes_own_field(says):
    refusal = says("").refusal
    assert (
        "Use max_tokens" in refusal(400, CHAT, {"messages": user("a"), "n_predict": 1})["message"]
    )
    body = {"input": "a", "max_tokens": 1}
    assert "Use max_output_tokens" in refusal(400, RESPONSES, body)["message"]


@pytest.mark.parametrize("model", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
@both_ways
def test_the_agents_sdk_runs_a_tool_and_reads_a_typed_answer(says, model, stream, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents  # It takes a second to import.

    class Height(pydantic.BaseModel):
        metres: int

    @agents.function_tool
    def tide(port: str) -> str:
        return f"4 m at {port}"

    server = says(THOUGHT + WRITTEN, THOUGHT + '{"metres": 4}')

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            agent = agents.Agent(
                name="pilot",
                instructions="Be brief",
                model=getattr(agents, model)("tiny", client),
                tools=[tide],
                output_type=Height,
            )
            quiet = agents.RunConfig(tracing_disabled=True)
            if not stream:
                return await agents.Runner.run(agent, "hi", run_config=quiet)
            result = agents.Runner.run_streamed(agent, "hi", run_config=quiet)
            async for _ in result.stream_events():
                pass
            return result

    assert asyncio.run(run()).final_output == Height(metres=4)
    assert "tool tide\n4 m at Hull" in server.prompts[1]
