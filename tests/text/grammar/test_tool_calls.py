"""The parsers, and the grammars that make a model write what they read."""

import json
from dataclasses import replace
from itertools import pairwise

import jsonschema
import pytest
from guided_models import record, text
from hypothesis import given, settings
from hypothesis import strategies as st

from kvdecode import LLM, RequestError, SamplingParams
from kvdecode.text.replies.dialect import Dialect
from kvdecode.text.replies.formats import HERMES, LLAMA, QWEN_XML, THINK
from kvdecode.text.replies.parser import ReplyParser

PARSERS = {"hermes": HERMES, "llama": LLAMA}
PARAMETERS = {
    "weather": {"properties": {"city": text()}, "required": ["city"]},
    "weather_é": record(days={"$ref": "#/$defs/n"}) | {"$defs": {"n": {"enum": [1, 2]}}},
    "now": None,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": parameters}}
    for name, parameters in PARAMETERS.items()
]
STRICT = [tool["function"] | {"strict": True} for tool in TOOLS]
QUESTION = [{"role": "user", "content": "the cat"}]

FRAGMENTS = ["<tool_call>", "</tool_call>", "<|python_tag|>", '{"name": "now"', '"name"', '"other"']
FRAGMENTS += [', "arguments": ', ', "parameters": ', '{"a": 1}', "NaN", *'{}"\\<;, \n:é']
FRAGMENTS += ['<tool_call>{"name": "now", "arguments": {"a": "}"}}', '{"name": "now"}']
CALL = '<tool_call>\n{"name": "now", "arguments": {"a": ["\\"}", {}]}}\n</tool_call>'
damaged = st.builds(
    lambda call, at, gone, new: call[:at] + new + call[at + gone :],
    st.sampled_from([CALL, CALL[12:-13]]),
    st.integers(0, len(CALL)),
    st.integers(0, 3),
    st.text(max_size=2),
)
noise = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4), max_size=12).map("".join)
outputs = st.lists(noise | damaged, max_size=3).map("".join)
values = st.recursive(st.integers() | st.text() | noise, lambda inner: st.lists(inner, max_size=2))
objects = st.dictionaries(noise, values, max_size=2)


def new_parser(format, names, enforced=False):
    return ReplyParser(THINK, [format], {name: {} for name in names}, enforced=enforced)


def parse(format, pieces, names=PARAMETERS, enforced=False):
    """The content, and each call's name and arguments."""
    parser, content, calls = new_parser(PARSERS[format], names, enforced), "", []
    for event in [event for piece in pieces for event in parser.feed(piece)] + parser.finish():
        if isinstance(event, str):
            content += event
        elif event.name is not None:
            assert event.index == len(calls)
            calls.append([event.name, event.arguments])
        else:
            calls[event.index][1] += event.arguments
    return content, calls


@settings(max_examples=400)
@given(st.sampled_from([*PARSERS]), outputs, st.lists(st.integers(0, 120)), st.booleans())
def test_any_chunking_gives_the_same(format, whole, cuts, enforced):
    cuts = [0, *sorted(cuts), len(whole) + 120]
    expected = parse(format, [whole], enforced=enforced)
    for pieces in (whole, [whole[start:end] for start, end in pairwise(cuts)]):
        assert parse(format, pieces, enforced=enforced) == expected


@settings(max_examples=300)
@given(st.sampled_from([*PARSERS]), outputs)
def test_a_text_is_kept_whole_unless_it_has_a_valid_call(format, whole):
    content, calls = parse(format, [whole])
    assert calls or content == whole
    assert all(name == "now" and isinstance(json.loads(given), dict) for name, given in calls)
    assert parse(format, [whole], names=[]) == (whole, [])


@given(st.lists(objects, min_size=1, max_size=3), st.sampled_from([None, 1]), st.booleans())
def test_written_calls_are_read_back(arguments, indent, enforced):
    def written(key):
        return [json.dumps({"name": "now", key: one}, indent=indent) for one in arguments]

    hermes = "".join(f"\n<tool_call>\n{call}\n</tool_call>" for call in written("arguments"))
    llama = "<|python_tag|>" + "; ".join(written("parameters"))
    for format, whole in (("hermes", hermes), ("llama", llama)):
        content, calls = parse(format, f"Let me <see>.{whole} Done.", enforced=enforced)
        assert content == "Let me <see>. Done."
        assert [json.loads(given) for _, given in calls] == arguments


@pytest.mark.parametrize(
    "call",
    [
        '{"name": "other", "arguments": {}}',
        '{"name": "now", "arguments": {"a": }}',
        '{"name": "now", "arguments": {"a": NaN}}',
        '{"name": "now", "arguments": [1]}',
        '{"name": "now", "arguments": "text"}',
        '{"name": "now", "arguments": {"a": "cut sho',
        '{"name": "now", "arguments": {}',
        '{"name": "now", "age": 3}',
        "{'name': 'now'}",
    ],
)
def test_a_malformed_call_is_content(call):
    assert parse("llama", call) == (call, [])
    tagged = f" <tool_call>\n{call}\n</tool_call>\n"
    assert parse("hermes", tagged) == (tagged, [])


@pytest.mark.parametrize(
    "call",
    [
        '{"arguments": {"a": 1}, "name": "now"}',
        '{"type": "function", "name": "now", "parameters": {"a": 1}}',
        r'{"name": "now", "arguments": "{\"a\": 1}"}',
    ],
)
def test_other_ways_to_write_a_call(call):
    expected = ("", [["now", '{"a": 1}']])
    assert parse("llama", call) == parse("hermes", f"<tool_call>{call}") == expected


def test_what_is_certain_is_not_held_back():
    assert "".join(new_parser(HERMES, ["now"]).feed("One < two <tool")) == "One < two"
    assert "".join(new_parser(LLAMA, ["now"]).feed('See {"name": "now"')) == 'See {"name": "now"'
    events = new_parser(HERMES, ["now"], True).feed('<tool_call>{"name": "now", "arguments": {"a')
    assert events == [(0, "now", ""), (0, None, '{"a')]


def test_the_format_follows_the_template_that_takes_tools():
    assert Dialect({"default": "", "tool_use": "{{ tools }}<tool_call>"}, ()).calls is HERMES
    assert Dialect({"default": "{{ tools }}<tool_call>\n<function="}, ()).calls is QWEN_XML
    assert Dialect({"default": "{{ tools }}<tool_call><arg_key>"}, ()).calls is None
    assert Dialect({"default": "{{ message['tools'] }}{{ message.tools }}"}, ()).calls is HERMES


def replies(llm, count=30, tools=TOOLS, **settings):
    each = [SamplingParams(temperature=5, seed=seed, max_tokens=400) for seed in range(count)]
    return llm.generate_batch([QUESTION] * count, each, tools=tools, **settings)


def names_called(format, done):
    content, calls = parse(format, [done.text])
    assert (content, done.finish_reason) == ("", "stop")
    assert parse(format, done.text, enforced=True) == (content, calls)
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), PARAMETERS[name] or {"const": {}})
    return [name for name, _ in calls]


@pytest.mark.parametrize("format", PARSERS)
@pytest.mark.parametrize(
    ("style", "tags"),
    [("bytes", "added"), ("bytes", "special"), ("legacy", "special"), ("metaspace", "plain")],
)
def test_a_call_is_enforced(llm_of, format, style, tags):
    llm = llm_of(style, format, tags)
    bias = {2: 1, llm.tokenize("_")[-1]: 6}  # One name goes on with a token that is seldom drawn.
    required = replies(llm, 50, tool_choice="required", logit_bias=bias)
    called = [names_called(format, done) for done in required]
    assert {name for names in called for name in names} == {*PARAMETERS}
    assert min(map(len, called)) == 1
    assert (max(map(len, called)) > 1) == (format == "hermes")
    if format == "hermes" and tags != "plain":
        assert all(done.token_ids[0] == llm.tokenize("<tool_call>")[-1] for done in required)
    for done in replies(llm, 8, tool_choice="required", parallel_tool_calls=False):
        assert len(names_called(format, done)) == 1
    for done in replies(llm, 8, tool_choice={"type": "function", "function": {"name": "weather"}}):
        assert names_called(format, done) == ["weather"]


@pytest.mark.parametrize("format", PARSERS)
def test_a_schema_beside_tools_allows_either(llm_of, format):
    schema, answers = record(note=text()), 0
    llm = llm_of("bytes", format, "special")
    for done in replies(
        llm, tools=STRICT, tool_choice="auto", json_schema=schema, logit_bias={2: 9}
    ):
        if done.text.startswith('{"note'):
            jsonschema.validate(json.loads(done.text), schema)
            answers += 1
        else:
            assert names_called(format, done)
    assert 0 < answers < 30


@pytest.mark.parametrize("format", PARSERS)
@pytest.mark.parametrize("tags", ["added", "special"])
def test_strict_tools_leave_prose_free_and_calls_valid(llm_of, format, tags):
    llm, tag = llm_of("bytes", format, tags), PARSERS[format].tag
    bias = {llm.tokenize(tag)[0]: 18, 2: 18, llm.tokenize("{")[0]: 10}
    kinds = set()
    for done in replies(llm, tools=STRICT, tool_choice="auto", logit_bias=bias):
        prose, _, rest = done.text.partition(tag)
        if format == "llama" and prose.lstrip().startswith("{"):
            prose, rest = "", done.text
        assert not rest or names_called(format, replace(done, text=tag + rest))
        kinds.add((bool(prose), bool(rest)))
    assert kinds >= {(True, False), (True, True)}


@pytest.mark.parametrize("format", PARSERS)
@pytest.mark.parametrize("tags", ["plain", "special"])
def test_a_tag_that_is_spelt_out_opens_a_strict_call_too(llm_of, format, tags):
    llm, opening = llm_of("bytes", format, tags), "So " + PARSERS[format].tag
    start = llm.generate(QUESTION, tools=STRICT, max_tokens=1).prompt_tokens
    script = [llm.tokenize(letter)[0] for letter in opening]

    def dictate(ids, logits):
        logits[script[len(ids) - start :][:1] or [2]] += 99

    for done in replies(llm, 3, STRICT, tool_choice="auto", logits_processor=dictate):
        assert done.text.startswith(opening)
        assert names_called(format, replace(done, text=done.text[3:]))


def test_only_an_enforced_schema_must_be_supported(llm):
    tools = [*STRICT, {"name": "loose", "parameters": {"if": {}}}]
    assert llm.generate(QUESTION, tools=tools, tool_choice="auto", max_tokens=1).token_ids


def test_a_special_tag_shows_only_when_calls_are_wanted(llm_of):
    llm = llm_of("bytes", "llama", "special")
    params = SamplingParams(max_tokens=1, logit_bias={llm.tokenize("<|python_tag|>")[0]: 99})
    for choice, shown in (("auto", "<|python_tag|>"), ("none", ""), (None, "")):
        assert llm.generate(QUESTION, params, tools=TOOLS, tool_choice=choice).text == shown


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": None}, "needs tools"),
        ({"tools": [{"type": "web_search"}]}, "Tool 0"),
        ({"tools": TOOLS * 2}, "Two tools"),
        ({"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "tools/f/parameters must"),
        ({"tools": [{"name": "f", "parameters": {"if": {}}}]}, "tools/f/parameters has"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": {"function": {"name": "other"}}}, "not among"),
        ({"parallel_tool_calls": "no"}, "True or False"),
        ({"regex": "a"}, "regex cannot hold"),
        ({"tool_choice": "auto", "regex": "a"}, "cannot be combined"),
    ],
)
def test_a_bad_choice(llm, settings, message):
    with pytest.raises(RequestError, match=message):
        llm.generate(QUESTION, **{"tools": TOOLS, "tool_choice": "required"} | settings)


@pytest.mark.parametrize("template", ["none", "foreign"])
def test_a_call_is_enforced_whatever_the_template(folder_of, template):
    with LLM(folder_of("bytes", template, "plain"), threads=1, device="cpu") as llm:
        named = {"type": "function", "function": {"name": "now"}}
        for done in replies(llm, 3, TOOLS[2:], tool_choice=named):
            assert names_called("hermes", done) == ["now"]


def test_a_free_choice_in_a_format_that_cannot_be_read(llm_of):
    with pytest.raises(RequestError, match="format of its own"):
        replies(llm_of("bytes", "foreign"), tool_choice="auto")
