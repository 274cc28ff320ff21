from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text_models import SPECIALS, STYLES, ours, reference, variant
from transformers import PreTrainedTokenizerFast

from kvdecode.errors import ModelError, RequestError
from kvdecode.text import Tokenizer

CHAT_STYLES = [*STYLES, pytest.param("smollm", marks=pytest.mark.hub)]
HARMLESS = st.lists(st.sampled_from(["the", " ", "\n", "é😀", "<", "|>", "]", "<think>"]))
RICH = """{{ bos_token }}{{ strftime_now('%%') }}{{ note }}
{% if tools %}{{ tools | tojson(indent=1) }}{% endif %}
{% for m in messages %}
    {% if m.role == 'skip' %}{% continue %}{% endif %}
[INST]{{ m.role }} {{ m.name }}{{ m.reasoning_content }}
    {% generation %}{% if m.content is string %}{{ m.content }}{% else %}
{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endif %}{% endgeneration %}
    {% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{{ m.tool_calls }}{% endif %}
{{ eos_token }}{% endfor %}"""


def user(content):
    return [{"role": "user", "content": content}]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def expected_ids(tokenizer, messages, prompt=True, **arguments):
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=prompt, return_dict=False, **arguments
    )


def specials(ids):
    return [i for i in ids if i < len(SPECIALS)]


def everywhere(text):
    messages = [
        {"role": "skip", "content": ""},
        {"role": text, "name": text, "content": text, "tool_calls": None, "reasoning": text},
        {"role": "user", "content": parts(text[:2] + " ", text[2:3], text[3:])},
        {"role": "assistant", "content": None, "tool_calls": [{text: {"é": [text, 1.5]}}]},
    ]
    return messages, [{"name": text, text: None}], {"note": text}


@pytest.mark.parametrize("style", CHAT_STYLES)
@settings(derandomize=True, deadline=None, max_examples=40)
@given(texts=st.lists(HARMLESS.map("".join), min_size=1, max_size=3), prompt=st.booleans())
def test_ids_match_transformers(style, texts, prompt):
    roles = ["user", "assistant", "user"]
    messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)]
    ids = ours(style).encode_chat(messages, add_generation_prompt=prompt)
    assert ids == expected_ids(reference(style), messages, prompt)


@pytest.mark.parametrize("style", STYLES[:-1])
@pytest.mark.parametrize("special", SPECIALS)
def test_special_text_stays_text_wherever_it_is(tmp_path, style, special):
    tokenizer = variant(tmp_path, style, chat_template=RICH)
    theirs = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    messages, tools, arguments = everywhere("<the>")
    harmless = tokenizer.encode_chat(messages, tools=tools, template_args=arguments)
    assert harmless == expected_ids(theirs, messages, tools=tools, **arguments)

    messages, tools, arguments = everywhere(special)
    ids = tokenizer.encode_chat(messages, tools=tools, template_args=arguments)
    assert specials(ids) == specials(harmless)
    assert tokenizer.decode(ids) == tokenizer.decode(harmless).replace("<the>", special)


@pytest.mark.parametrize("style", CHAT_STYLES)
def test_shielding_one_message_changes_no_other(style):
    rest = [{"role": "assistant", "content": "the cat"}, *user("a  mat")]
    eos, tokenizer = reference(style).eos_token, ours(style)
    system = [{"role": "system", "content": "the"}]
    harmless = expected_ids(reference(style), system + rest)
    ids = tokenizer.encode_chat([{"role": "system", "content": f"the {eos} dog"}, *rest])
    assert ids[ids.index(tokenizer.eos_id) :] == harmless[harmless.index(tokenizer.eos_id) :]
    assert ids[:3] == harmless[:3]
    assert f"the {eos} dog" in tokenizer.decode(ids)


def test_a_role_cannot_finish_the_templates_token(tmp_path):
    tokenizer = variant(tmp_path, chat_template="<|{{ messages[0].role }}|>")
    assert tokenizer.encode_chat([{"role": "user", "content": ""}]) == [3]
    assert not specials(tokenizer.encode_chat([{"role": "user|>a<|user", "content": ""}]))


def test_text_that_normalizes_to_a_special_token():
    ids = ours("unigram").encode_chat(user("a\uff1c/s\uff1e"))
    assert specials(ids) == specials(ours("unigram").encode_chat(user("a")))


@pytest.mark.parametrize(
    "body", ["'a' + m.content", "m.content | trim", "m.content if m.content is string else ''"]
)
def test_parts_are_joined_for_templates_that_expect_a_string(tmp_path, body):
    tokenizer = variant(tmp_path, chat_template="{% set m = messages[0] %}{{ " + body + " }}")
    for texts in (["the <", "/s> cat"], []):
        joined = tokenizer.encode_chat(user("".join(texts)))
        assert tokenizer.encode_chat(user(parts(*texts))) == joined


def test_a_template_without_tools_gets_them_as_text(tmp_path):
    template = "{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}"
    tokenizer = variant(tmp_path, chat_template=template)
    calls = [
        {"function": {"name": "f", "arguments": {"é": 1}}},
        {"name": "g", "arguments": '{"a": 2}'},
    ]
    messages = [
        {"role": "system", "content": "Be brief"},
        *user(parts("Go", " on")),
        {"role": "assistant", "content": "So.", "tool_calls": calls},
        {"role": "tool", "content": "one"},
        {"role": "tool", "content": parts("two")},
        *user("And?"),
    ]
    given = deepcopy(messages)
    history = (
        'Go on(assistant)So.\n<tool_call>\n{"name": "f", "arguments": {"é": 1}}\n</tool_call>\n'
        '<tool_call>\n{"name": "g", "arguments": {"a": 2}}\n</tool_call>(user)'
        "The function returned: one\nThe function returned: two\nAnd?"
    )
    assert tokenizer.decode(tokenizer.encode_chat(messages)) == "(system)Be brief(user)" + history
    text = tokenizer.decode(tokenizer.encode_chat(messages, tools=[{"name": "f"}, {"name": "g"}]))
    assert text.startswith("(system)Be brief(user)These functions")
    assert '\n{"name": "f"}\n{"name": "g"}\n' in text
    assert text.endswith(history)
    assert messages == given


def test_choice_of_template(tmp_path):
    named = [{"name": "default", "template": "cat"}, {"name": "tool_use", "template": "dog"}]
    tokenizer = variant(tmp_path, chat_template=named)
    assert tokenizer.decode(tokenizer.encode_chat(user(""))) == "cat"
    assert tokenizer.decode(tokenizer.encode_chat(user(""), tools=[{}])) == "dog"
    (tmp_path / "chat_template.jinja").write_text("mat\n")
    assert tokenizer.decode(Tokenizer.load(tmp_path).encode_chat(user(""))) == "mat"


@pytest.mark.parametrize(
    ("template", "error", "reason"),
    [
        (None, RequestError, "no chat template"),
        ([{"name": "rag", "template": "a"}], RequestError, "rag"),
        ("{{ raise_exception('Bad: ' + messages[0].content) }}", RequestError, "Bad: <s>"),
        ("{{ messages[0].name + 'a' }}", RequestError, "name"),
        ("{% for %}", ModelError, "not valid Jinja"),
        ("{{ messages.__class__.__mro__ }}", ModelError, "unsafe"),
    ],
)
def test_template_errors(tmp_path, template, error, reason):
    with pytest.raises(error, match=reason):
        variant(tmp_path, chat_template=template).encode_chat(user("<s>"))


@pytest.mark.parametrize(
    ("messages", "arguments", "reason"),
    [
        ([], {}, "one or more"),
        (["hello"], {}, r"messages\[0\] is a str"),
        ([{"content": "a"}], {}, "role"),
        ([{"role": "user"}], {}, "content"),
        (user(3), {}, "content"),
        (user([{"type": "image_url"}]), {}, "Only text"),
        (user("\udc00"), {}, "surrogate"),
        (user("a"), {"tools": [print]}, "tools"),
        (user("a"), {"tools": [{"name": print}]}, r"tools\[0\]"),
        ([{"role": "assistant", "tool_calls": ["f"]}], {}, "tool_calls'. must be a list of dicts"),
        (user("a"), {"template_args": {"messages": []}}, "cannot set messages"),
        (user("a"), {"template_args": {"when": object()}}, "when"),
    ],
)
def test_malformed_requests(messages, arguments, reason):
    with pytest.raises(RequestError, match=reason):
        ours("bytes").encode_chat(messages, **arguments)
