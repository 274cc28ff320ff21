"""Chats that outgrow the context. What is fed is read back, and compared with plain prompts."""

import json
import re
import shutil
from itertools import pairwise

import pytest
import safetensors
from small_engines import cold, small

from kvdecode import PromptTooLongError, RequestError

TEMPLATE = """\
{%- for tool in tools or [] %}T{{ tool.function.name }};{% endfor %}
{%- for m in messages %}
{%- if m.role == "user" and loop.previtem is defined and loop.previtem.role == "user" %}
{{- raise_exception("roles must alternate") }}{% endif %}
{{- m.role[0] | upper }}{{ m.content }}{{ m.tool_calls or '' }};{% endfor %}
{%- if add_generation_prompt %}A{% endif %}"""
TOOLS = [{"type": "function", "function": {"name": "now"}}]
SYSTEM = {"role": "system", "content": "be brief"}
HEAD = "Tnow;Sbe brief;"


@pytest.fixture(scope="module")
def model(talker, tmp_path_factory):
    path = shutil.copytree(talker, tmp_path_factory.mktemp("long") / "model")
    (path / "chat_template.jinja").write_text(TEMPLATE)
    return path


@pytest.fixture
def llm(model):
    return small(model, 32, max_length=256)


def user(text):
    return {"role": "user", "content": str(text)}


def call_and_result(number):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "now", "arguments": {}}}]}
    return [call, {"role": "tool", "content": f"{number} 000"}]


def saying_x(llm, count=3):
    [x] = llm.tokenize("x")[-1:]
    return {"overflow": "shift", "max_tokens": count, "logit_bias": {x: 100}}


def fed(llm, messages):
    seen = []
    settings = saying_x(llm) | {"logits_processor": lambda ids, _: seen.append(ids)}
    done = llm.generate(messages, tools=TOOLS, **settings)
    return llm.detokenize(seen[0]), done


def test_an_agents_reasoning_counts_where_its_turn_is_cut(model, tmp_path):
    path = shutil.copytree(model, tmp_path / "model")
    (path / "chat_template.jinja").write_text(TEMPLATE.replace("m.tool_calls or ''", "m.thinking"))
    llm, messages = small(path, 64, max_length=512), [SYSTEM, user("go")]
    for number in range(12):
        thought = {"role": "assistant", "reasoning_content": "x" * 50}
        messages += [thought, {"role": "tool", "content": str(number)}]
    assert 200 < fed(llm, messages)[1].prompt_tokens < 512


def test_a_client_that_sends_it_all_keeps_whole_turns_and_mostly_its_prefix(llm):
    messages, texts = [SYSTEM], []
    for number in range(60):
        messages += [user(number), *(call_and_result(number) if number % 3 == 0 else ())]
        text, done = fed(llm, messages)
        assert text.startswith(HEAD + "U")
        first = messages.index(user(re.search(r"U(\d+)", text)[1]))
        assert text == llm.detokenize(llm.tokenize([SYSTEM, *messages[first:]], tools=TOOLS))
        assert done.prompt_tokens > min(len(llm.tokenize(messages, tools=TOOLS)) - 1, 64)
        texts.append(text)
        messages.append({"role": "assistant", "content": done.text})
    cuts = sum(not later.startswith(text) for text, later in pairwise(texts))
    assert 3 <= cuts <= len(llm.tokenize(messages)) // (256 // 3)
    with pytest.raises(PromptTooLongError):
        llm.generate(messages)


def test_an_agent_keeps_its_task_and_its_latest_calls(llm):
    messages = [SYSTEM, user("old"), {"role": "assistant", "content": "ok"}, user("task")]
    for number in range(60):
        messages += call_and_result(number)
    text, _ = fed(llm, messages)
    assert re.fullmatch(HEAD + r"Utask;(A\[[^;]+;T\d+ 000;)+A\[[^;]+;T59 000;A", text)


def test_huge_old_turns_go_but_the_last_must_fit(llm):
    reply, huge = {"role": "assistant", "content": "ok"}, user("the cat " * 10**4)
    assert fed(llm, [SYSTEM, huge, reply, user(1)])[0] == HEAD + "U1;A"
    for last in (huge, user("1" * 300)):
        with pytest.raises(PromptTooLongError):
            fed(llm, [SYSTEM, user(1), reply, last])
    with pytest.raises(RequestError, match="needs a role"):
        fed(llm, [huge, {}, user(1)])


def test_a_context_goes_on_and_can_be_saved_forked_and_rewound(llm, model, tmp_path):
    context, before = llm.context(), llm.stats().computed_tokens
    context.append([SYSTEM, user(0)], tools=TOOLS)
    for number in range(1, 80):
        context.generate(**saying_x(llm))
        context.append([user(number)])
        assert re.fullmatch(HEAD + rf"(U\d+;Axxx;)+U{number};A", llm.detokenize(context.token_ids))
    assert llm.stats().computed_tokens - before < 80 * 30
    assert (context.logits() == cold(model).logits(context.token_ids)[-1]).all()

    context.save(tmp_path / "chat")
    with safetensors.safe_open(tmp_path / "chat", "numpy") as file:
        assert file.metadata()["version"] == "3"
        assert len(json.loads(file.metadata()["conversation"])["messages"]) < 60
    for each in (llm.restore(tmp_path / "chat"), context.fork()):
        each.append("xxx")
        with pytest.raises(PromptTooLongError):
            each.append([user("1" * 150)], overflow="stop")
        each.append([user("1" * 150)])
        text = llm.detokenize(each.token_ids)
        assert text.endswith(f"U79;Axxx;U{'1' * 150};A")
        kept = text[: text.index("U79;Axxx") + len("U79;Axx")]
        each.rewind(next(n for n in range(256) if llm.detokenize(each.token_ids[:n]) == kept))
        each.append([user("why")])
        assert llm.detokenize(each.token_ids) == kept + ";Uwhy;A"


def test_a_reply_that_fills_the_context_spares_the_system_message(llm):
    system = {"role": "system", "content": "0123456789" * 10}
    head = f"S{system['content']};"
    context = llm.context()
    context.append([system, user(1)])
    for _ in range(2):
        assert context.generate(**saying_x(llm, 300)).text == "x" * 300
        assert llm.detokenize(context.token_ids).startswith(head)
    rewound = context.fork()
    rewound.rewind(len(context.token_ids) - 1)
    for each in (context, rewound):
        each.append([user(2)])
        assert llm.detokenize(each.token_ids) == head + "U2;A"

    context = llm.context()
    context.append([system, user(1)])
    settings = {"overflow": "shift", "max_tokens": 200, "ignore_eos": True}
    assert llm.generate([system, user(1)], **settings).text == context.generate(**settings).text
